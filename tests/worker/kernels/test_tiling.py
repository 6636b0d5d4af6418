"""The splits cover each tile's keys exactly, and fill an H100."""

import random

import numpy as np
import pytest

from worker.engine.plan import Chunk
from worker.kernels.paged import Paging
from worker.kernels.tiling import MAX_SPLITS, Card, Planner, choose_tilings

H100, KV_HEADS, GROUP = Card(90, 132), 8, 4
PLANNER = Planner(H100, choose_tilings(H100, GROUP, 128, 2), KV_HEADS, GROUP)


def paging_of(shapes):
    return Paging([Chunk([0] * new, cached, [0], None) for cached, new in shapes], 1 << 20)


def busy_share(launch):
    """Programs start in order, each on the first free place."""
    places = np.zeros(H100.multiprocessors * launch.tiling.resident)
    for *_, begin, end in launch.splits.repeat(KV_HEADS, axis=0):
        places[places.argmin()] += end - begin * launch.tiling.keys
    return places.mean() / places.max()


@pytest.mark.parametrize(
    "shapes",
    [[(32_000, new)] for new in (8, 256, 512, 540, 700, 1100)]
    + [[(32_000, 300)] * 2, [(32_000, 1)], [(8000, 1)] * 32, [(100_000, 1)] + [(1000, 1)] * 127],
)
def test_a_step_over_long_contexts_keeps_most_of_the_card_busy(shapes):
    [launch] = PLANNER.launches(paging_of(shapes))
    assert busy_share(launch) > 0.75


@pytest.mark.parametrize("seed", range(30))
def test_any_step_fits_its_graph_and_each_key_is_read_once(seed):
    rng = random.Random(seed)
    news = [1] * rng.randrange(40) + [rng.randrange(2, 60) for _ in range(rng.randint(1, 8))]
    paging = paging_of([(rng.choice([0, 63, 700, rng.randrange(130_000)]), new) for new in news])
    fixed, empty = (PLANNER.fixed_launches(each, sum(news), 8) for each in (paging, paging_of([])))
    assert [(each.splits.shape, each.tiles.shape) for each in fixed] == [(e.splits.shape, e.tiles.shape) for e in empty]
    for launches in (fixed, PLANNER.launches(paging)):
        pairs = 0
        for launch in launches:
            for token, chunk_pairs, first_pair, first_split, count in launch.tiles[launch.tiles[:, 1] > 0]:
                end_pair = min(chunk_pairs, first_pair + launch.tiling.rows)
                splits = launch.splits[first_split : first_split + count]
                begins, ends = (splits[:, 3] * launch.tiling.keys).tolist(), splits[:, 4].tolist()
                assert begins == [0, *ends[:-1]] and all(map(int.__lt__, begins, ends)) and count <= MAX_SPLITS
                assert ends[-1] == paging.positions[token + (end_pair - 1) // GROUP] + 1
                pairs += end_pair - first_pair
        assert pairs == GROUP * sum(news)
