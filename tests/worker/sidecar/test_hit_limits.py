"""How SGLang shows state-space layers and speculation, by the names in its source."""

import json

import pytest

from worker.engines import SGLANG
from worker.sidecar.engine_report import read_metrics, read_server_info

ORDINARY = {
    "uses_mamba_radix_cache": False,
    "speculative_algorithm": None,
    "internal_states": [{"memory_usage": {"token_capacity_swa": None, "token_capacity_window": {}}}],
}


@pytest.mark.parametrize(
    ("fields", "hybrid", "speculative"),
    [
        ({}, False, False),
        ({"uses_mamba_radix_cache": True}, True, False),
        ({"speculative_algorithm": "EAGLE"}, False, True),
    ],
)
def test_the_server_info_tells(fields, hybrid, speculative):
    [rank] = read_server_info(SGLANG.cache.info_route, json.dumps(ORDINARY | fields).encode())
    assert (rank.hybrid, rank.speculative) == (hybrid, speculative)


@pytest.mark.parametrize(("evictable", "hybrid"), [(0, False), (32, True)])
def test_a_pool_of_states_tells_even_when_it_is_full(evictable, hybrid):
    text = f"sglang:mamba_available_tokens 0.0\nsglang:mamba_evictable_tokens {evictable}\n"
    [rank] = read_metrics(text).ranks
    assert rank.hybrid is hybrid
