from router.scheduling.breakers import is_latency_outlier
from tests.support.placing import Placing
from tests.support.traffic import tokens


def admitted(fleet):
    return "".join(worker.id for worker in fleet.placer.breakers.admitted(fleet.placer.workers, fleet.now_s))


def fail(fleet, name):
    return fleet.placer.breakers.fail(fleet.send(tokens(0, 40), only=name), "broken", fleet.now_s)


def test_only_faults_in_a_row_open_it():
    fleet = Placing()
    assert [fail(fleet, "A"), fail(fleet, "A")] == [False, False]
    fleet.placer.breakers.succeed(fleet.send(tokens(0, 40), only="A"), fleet.now_s)
    assert ([fail(fleet, "A") for _ in range(3)], admitted(fleet)) == ([False, False, True], "B")


def test_one_probe_at_a_time_and_each_failed_one_doubles_the_rest():
    fleet = Placing()
    earlier, breakers = fleet.send(tokens(0, 40), only="A"), fleet.placer.breakers
    for _ in range(3):
        fail(fleet, "A")
    breakers.succeed(earlier, fleet.now_s)
    for cooldown_s in (2, 4, 8, 16, 32, 60, 60):
        fleet.now_s += cooldown_s - 0.5
        assert admitted(fleet) == "B"
        fleet.now_s += 0.5
        assert admitted(fleet) == "AB"
        probe = fleet.send(tokens(0, 40), only="A")
        assert admitted(fleet) == "B"
        breakers.fail(probe, "broken", fleet.now_s)
    fleet.now_s += 60
    breakers.dismiss(fleet.send(tokens(0, 40), only="A"))
    breakers.succeed(fleet.send(tokens(0, 40), only="A"), fleet.now_s)
    assert (admitted(fleet), fleet.workers["A"].ejected) == ("AB", None)


def test_when_all_are_set_aside_all_are_tried():
    fleet = Placing()
    for name in "AAABBB":
        fail(fleet, name)
    assert admitted(fleet) == "AB"


def test_crawling_is_judged_against_the_other_workers():
    fleet = Placing("ABC")

    def crawls(name, step_s):
        fleet.answer(active := fleet.send(tokens(0, 40), only=name))
        return is_latency_outlier(active, 20, fleet.placer.workers, fleet.now_s + 20 * step_s)

    assert [crawls("A", 0.5), crawls("B", 0.6), crawls("C", 2.0), crawls("C", 6.0)] == [False, False, False, True]
