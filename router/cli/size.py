"""Find the fewest workers that meet a latency target, by simulation."""

from argparse import Namespace
from typing import TYPE_CHECKING, Any

from worker.protocol.errors import SetupError

from ..config.flag_parser import Parser
from ..config.flag_types import number, whole
from ..config.policy_names import DEFAULT_POLICY, spelled
from . import scenarios, studies

if TYPE_CHECKING:
    from ..tools.simulator.calibration import Calibration
    from ..tools.simulator.sizing import Sizing

CALIBRATED = ("prefill_tokens_per_s", "decode_tokens_per_s", "attention_cost", "context_cost")


def configure(parser: Parser) -> None:
    studies.add_study_flags(parser)
    target = "the target: nine first tokens in ten come within this time"
    parser.flag("--ttft-p90-s", target, type=number(1e-6), metavar="SECONDS")
    parser.flag("--max-workers", "the most to try", 128, type=whole(1, scenarios.MAX_WORKERS), metavar="N")
    parser.flag("--policy", "a built-in policy, or yours as MODULE:CLASS", DEFAULT_POLICY, type=spelled)
    parser.flag("--calibrate", "measure the timings on this engine, which should be idle", metavar="URL")
    parser.flag("--model", "for --calibrate: the name to ask for (default: the only one that the engine lists)")
    parser.flag("--api-key", "for --calibrate: sent as a bearer token", metavar="KEY")
    scenarios.add_flags(parser)


def run(args: Namespace) -> int:
    from msgspec.structs import asdict, replace

    from ..tools.simulator.report import render_sizing
    from ..tools.simulator.simulation import Simulation, user_policies
    from ..tools.simulator.sizing import floor_p90_s, search

    if args.ttft_p90_s is None:
        raise SetupError("give the target, as in --ttft-p90-s 2")
    scenario = scenarios.read_scenario(args)
    studies.check_report_path(args)
    user_policies(args.policy)  # so that a mistake shows before the trace is read
    trace = studies.load_trace(args)
    scenarios.check_fit(replace(scenario, workers=1), trace)
    longest_tokens = max(request.prompt_tokens for request in trace.requests)
    calibration = _calibrate(args, longest_tokens) if args.calibrate else None
    if calibration:
        args = Namespace(**vars(args) | {name: getattr(calibration, name) for name in CALIBRATED})
        scenario = scenarios.read_scenario(args)

    def simulate(workers: int) -> dict[str, Any]:
        sized = replace(scenario, workers=workers)
        scenarios.check_fit(sized, trace)
        with studies.progress(f"{workers} worker(s)", len(trace.requests)) as advance:
            return Simulation(trace, sized, args.policy).run(advance).result().document()

    sizing = search(simulate, args.ttft_p90_s, args.max_workers)
    floor_s = floor_p90_s(trace, scenario.timing)
    document = {
        "workers": sizing.workers,
        "target_ttft_p90_s": sizing.target_s,
        "floor_ttft_p90_s": floor_s,
        "tried": [
            {"workers": count, "met": sizing.meets(count)} | sizing.tried[count] for count in sorted(sizing.tried)
        ],
        "calibration": asdict(calibration) if calibration else None,
        "requests": len(trace.requests),
        "simulated": True,
    }
    remarks = [*_timing_remarks(args, calibration, longest_tokens), _answer(sizing, floor_s)]
    name = studies.trace_name(args)
    setting = f"{studies.describe_play(args, trace)}; {args.policy} on {scenarios.describe(args, scenario)}"
    lines = [f"Simulated: {name}, {setting}", "", *studies.aligned(sizing.table()), "", *remarks]
    studies.publish(args, document, lines, lambda: render_sizing(name, setting, sizing, remarks))
    return 0 if sizing.workers else 1


def _calibrate(args: Namespace, longest_tokens: int) -> "Calibration":
    import asyncio

    from ..tools.simulator.calibration import calibrate
    from ..tools.simulator.replay import Endpoint

    if args.prefill_tokens_per_s or args.decode_tokens_per_s or args.attention_cost != 1 or args.context_cost != 1:
        raise SetupError(f"--calibrate measures {', '.join(map(_flag, CALIBRATED))}: drop it, or those")
    endpoint = Endpoint(studies.base_url(args.calibrate), args.model, studies.checked_api_key(args))
    return asyncio.run(calibrate(endpoint, longest_tokens))


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _timing_remarks(args: Namespace, calibration: "Calibration | None", longest_tokens: int) -> list[str]:
    if calibration is None:
        if args.prefill_tokens_per_s or args.decode_tokens_per_s:
            return []
        return ["The timings are estimates for an 8B model on an H100. --calibrate URL measures your own engine."]
    flags = " ".join(f"{_flag(name)} {getattr(calibration, name):g}" for name in CALIBRATED)
    remarks = [f"The engine measured as {flags}", "The size of its cache is not measured: give it as --cache-tokens."]
    if calibration.longest_prompt_tokens < longest_tokens:
        remarks.append(
            f"The longest prompt measured had {calibration.longest_prompt_tokens:,} tokens, and the trace's longest "
            f"has {longest_tokens:,}. Times beyond the first are extrapolated."
        )
    return remarks


def _answer(sizing: "Sizing", floor_s: float) -> str:
    target = f"a p90 time to first token of {sizing.target_s:g} s"
    if sizing.workers:
        reached_s = sizing.tried[sizing.workers]["ttft_p90_s"]
        return f"The fewest workers that meet {target}: {sizing.workers}, which reach {reached_s:.3f} s."
    most = max(sizing.tried)
    failures = sizing.tried[most]["failures"]
    if "too_large_for_cache" in failures:
        advice = f"{failures['too_large_for_cache']} request(s) do not fit one worker's cache: raise --cache-tokens."
    elif floor_s > sizing.target_s:
        advice = f"More will not help: prefill alone takes {floor_s:.3f} s, with no queue and no eviction."
    else:
        advice = f"With no queue and no eviction it would be {floor_s:.3f} s: raise --max-workers or --cache-tokens."
    return f"No count up to {most} meets {target} with no failed request. {advice}"
