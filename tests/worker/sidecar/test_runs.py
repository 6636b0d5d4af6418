import random
from array import array

from worker.sidecar.runs import Runs


def test_a_key_is_found_exactly_while_some_run_holds_it_and_numbers_are_reused():
    runs, rng, held = Runs(lambda run: array("Q", run), most_keys=1 << 13), random.Random(0), {}  # segments of 8
    keys = [rng.getrandbits(64) for _ in range(150)]
    keys += [key ^ 1 for key in keys]  # with the same bits in an index
    for _ in range(3000):
        if len(held) > rng.randrange(100):
            runs.remove(number := rng.choice(list(held)))
            del held[number]
        else:
            run = array("Q", rng.sample(keys, 3)).tobytes()
            number = runs.add(run)
            assert number not in held and number < 200
            held[number] = run
        key = rng.choice(keys)
        assert runs.find(key) in ([run for run in held.values() if key in array("Q", run)] or [None])
    assert sorted(runs) == sorted(held.values())
