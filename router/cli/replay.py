"""Send a trace to a live OpenAI endpoint, and measure it."""

import sys
from argparse import Namespace

from worker.protocol.errors import SetupError

from ..config.flag_parser import Parser
from ..config.flag_types import number
from . import studies
from .admin_client import printable

NOTABLE_LAG_S = 0.1


def configure(parser: Parser) -> None:
    parser.flag("--url", "a router or a worker", "http://127.0.0.1:30000")
    parser.flag("--model", "the name to ask for (default: the only one that the endpoint lists)")
    parser.flag("--api-key", "sent as a bearer token", metavar="KEY")
    studies.add_study_flags(parser)
    parser.switch("--fresh-prompts", "use words that no earlier run has left in a cache")
    parser.switch("--token-ids", "send token ids in place of text")
    parser.switch("--chat", "send each prompt as one message to /v1/chat/completions")
    parser.switch("--allow-eos", "leave out `ignore_eos`, for an endpoint that refuses it")
    parser.flag("--timeout-s", "the longest that one request may take", 600.0, type=number(0.001), metavar="SECONDS")


def run(args: Namespace) -> int:
    import secrets

    import uvloop

    from worker.net.http import allow_many_sockets, stop_event

    from ..tools.simulator.prompts import Prompts
    from ..tools.simulator.replay import Endpoint, Replay
    from ..tools.simulator.results import Study, distinct_tokens, pooled_hit_rate

    if args.chat and args.token_ids:
        raise SetupError("a chat message cannot hold token ids: drop --chat or --token-ids")
    api_key = studies.checked_api_key(args)
    url = studies.base_url(args.url)
    endpoint = Endpoint(url, args.model, api_key, args.chat, args.token_ids, not args.allow_eos, args.timeout_s)
    studies.check_report_path(args)
    trace = studies.load_trace(args)
    prompt_seed = secrets.randbits(48) if args.fresh_prompts else args.seed
    replay = Replay(trace, Prompts(trace.block_size, prompt_seed), endpoint, args.speed)
    allow_many_sockets()  # requests are sent on schedule, so each one that waits holds a socket

    async def play() -> bool:
        stop = stop_event()
        with studies.progress("replay", len(trace.requests)) as advance:
            await replay.run(stop, advance)
        return stop.is_set()

    interrupted = uvloop.run(play())
    result = replay.result()
    unlimited = pooled_hit_rate(trace, distinct_tokens(trace))
    document = result.document() | {
        "unlimited_hit_rate": unlimited,
        "requests": len(trace.requests),
        "send_lag_max_s": replay.lag_s,
        "simulated": False,
    }
    remarks = [f"An unlimited cache that started empty would hit {unlimited:.1%}."]
    if replay.lag_s > NOTABLE_LAG_S:
        remarks.append(f"This client sent requests up to {replay.lag_s:.2f} s late, which the times include.")
    for cause, message in replay.first_errors.items():
        print(f"warmroute replay: the first {cause}: {printable(message)}", file=sys.stderr)
    study = Study(studies.trace_name(args), trace, studies.describe_play(args, trace), {url: result}, None)
    studies.show(args, study, document, remarks)
    if interrupted:
        return 130
    return 0 if result.served else 1
