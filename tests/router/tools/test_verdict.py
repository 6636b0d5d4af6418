"""What `warmroute compare` concludes from its rounds."""

import random

import pytest

from router.tools.compare.verdict import FIGURES, judge


def rounds(rng, noise=0.02, failed=0, **factors):
    return [
        {key: 0.5 * factors.get(key, 1) * rng.gauss(1, noise) for key in FIGURES} | {"failed": failed} for _ in range(4)
    ]


@pytest.mark.parametrize(
    ("ours", "outcome"),
    [
        ({"ttft_mean_s": 0.5}, "better"),
        ({"requests_per_s": 0.5}, "worse"),
        ({"hit_rate": 1.8, "latency_mean_s": 1.5}, "mixed"),
        ({"latency_mean_s": 1.03, "noise": 0}, "no_difference"),
        ({"ttft_mean_s": 0.5, "failed": 1}, "failures"),
    ],
)
def test_verdicts(ours, outcome):
    rng = random.Random(0)
    assert judge("a", rounds(rng, **ours), "b", rounds(rng, noise=0)).outcome == outcome


def test_noise_alone_is_rarely_called_a_difference():
    rng = random.Random(0)
    outcomes = [judge("a", rounds(rng, 0.2), "b", rounds(rng, 0.2)).outcome for _ in range(500)]
    assert outcomes.count("no_difference") > 460
