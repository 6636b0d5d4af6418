"""What must hold between a router and real engines after some traffic. Each check prints its figures."""

from urllib.parse import urlencode

from tests.support.processes import http, wait_for

MIN_EXACT_SHARE = 0.99
MIN_HIT_SHARE = 0.5


def assert_exact(phase, fleet, router, outcomes):
    """For requests that were sent one at a time."""
    wrong = report(phase, fleet, router, outcomes)
    assert len(outcomes) - len(wrong) >= MIN_EXACT_SHARE * len(outcomes)
    for path, group in _by_route(outcomes).items():
        assert sum(outcome.predicted_tokens > 0 for outcome in group) >= MIN_HIT_SHARE * len(group), path
    hit_workers = {outcome.worker for outcome in outcomes if outcome.predicted_tokens}
    assert hit_workers == {engine.id for engine in fleet.engines}


def report(phase, fleet, router, outcomes):
    """Returns the mispredicted requests. An engine with its own small pages is rounded down to the router's block."""
    workers = router.workers()
    rounding = {engine.id: 1 if engine.block_size else workers[engine.id]["block_size"] for engine in fleet.engines}

    def found_tokens(outcome):
        return outcome.cached_tokens - outcome.cached_tokens % rounding[outcome.worker]

    groups = _by_route(outcomes)
    for engine in fleet.engines:
        groups[f"block size {engine.block_size or 'default'}"] = [each for each in outcomes if each.worker == engine.id]
    print(f"\n{phase}:")
    for name, group in (groups | {"all": outcomes}).items():
        exact = sum(outcome.predicted_tokens == found_tokens(outcome) for outcome in group)
        hits = sum(found_tokens(outcome) > 0 for outcome in group)
        tokens = f"{sum(each.cached_tokens for each in group)} of {sum(each.prompt_tokens for each in group)} tokens"
        print(f"  {name:22} {exact} of {len(group)} predictions exact; {hits} hit a block; {tokens} cached")
    wrong = [(n, outcome) for n, outcome in enumerate(outcomes) if outcome.predicted_tokens != found_tokens(outcome)]
    for n, outcome in wrong[:10]:
        print(f"  request {n}, after one to {outcomes[n - 1].worker}: {outcome._replace(body=...)}")
    return wrong


def assert_same_prompt_lengths(router, outcomes):
    """A wrong token after the last whole block spoils no prediction, so the lengths are compared too."""
    for outcome in outcomes:
        assert len(_router_tokens(router, outcome)) == outcome.prompt_tokens, outcome


def assert_no_drift(router, outcomes):
    """`outcomes` has every request that the router has served. It judges a miss once the feed has had its say."""

    def judged():
        _router_tokens(router, outcomes[-1])  # judgements fall due when a prompt is matched
        return sum(worker["drift"]["checked"] for worker in router.workers().values()) >= len(outcomes)

    wait_for(judged)
    for worker in router.workers().values():
        assert (worker["drift"]["cause"], worker["drift"]["counts"]) == (None, {}), worker["drift"]
        assert worker["index"] == "exact", worker["problems"]


def assert_rendered_locally(router):
    """Or a fault in its own rendering would be hidden by the engine's `/tokenize`."""
    assert tokenizers(router) == {"local"}, [worker["problems"] for worker in router.workers().values()]
    assert not router.get("/stats")["unrendered_requests"]


def tokenizers(router):
    return {worker["tokenizer"] for worker in router.workers().values()}


def _router_tokens(router, outcome):
    query = urlencode({"path": outcome.path, "worker": outcome.worker})
    reply = http.post(f"{router.admin_url}/explain?{query}", json=outcome.body)
    assert reply.is_success, reply.text
    return reply.json()["token_ids"]


def _by_route(outcomes):
    paths = sorted({outcome.path for outcome in outcomes})
    return {path: [outcome for outcome in outcomes if outcome.path == path] for path in paths}
