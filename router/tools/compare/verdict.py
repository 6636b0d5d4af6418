"""Says whether two routers differ, from their figures in the same rounds. Pure."""

import math
from statistics import fmean, stdev
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from ..simulator.results import Run

# Student's t for 99% on both sides, by the number of rounds. A number between two entries takes the lower one's.
_T_VALUES = {2: 63.66, 3: 9.925, 4: 5.841, 5: 4.604, 6: 4.032, 8: 3.499, 10: 3.250, 15: 2.977}


class Figure(NamedTuple):
    """A difference that is smaller than `least`, or than `least_share` of the figure, is none."""

    label: str
    form: str
    more_is_better: bool
    least: float
    least_share: float = 0.05


FIGURES = {
    "requests_per_s": Figure("requests a second", "{:.2f}", True, 0.0),
    "ttft_mean_s": Figure("mean first token", "{:.3f} s", False, 0.005),
    "ttft_p90_s": Figure("p90 first token", "{:.3f} s", False, 0.005),
    "latency_mean_s": Figure("mean latency", "{:.3f} s", False, 0.005),
    "hit_rate": Figure("hit rate", "{:.1%}", True, 0.02, 0.0),
}

Rounds = list[dict[str, Any]]


class Verdict(Struct):
    """Of the first contender against another."""

    outcome: Literal["better", "worse", "mixed", "no_difference", "failures"]
    better_in: list[str]
    worse_in: list[str]
    text: str


def figures_of(run: Run) -> dict[str, Any]:
    document = run.document()
    rate = document["completed"] / document["makespan_s"] if document["makespan_s"] else None
    return document | {"requests_per_s": rate}


def mean_and_spread(rounds: Rounds, key: str) -> tuple[float, float] | None:
    """With the standard deviation between rounds. None unless each round has the figure."""
    values = [each[key] for each in rounds]
    return None if None in values else (fmean(values), stdev(values))


def judge(name: str, rounds: Rounds, other_name: str, other: Rounds) -> Verdict:
    failed, other_failed = (sum(each["failed"] for each in side) for side in (rounds, other))
    if failed or other_failed:
        text = f"No verdict on {name} against {other_name}: {failed:,} and {other_failed:,} of their requests failed."
        return Verdict("failures", [], [], text)
    signs = {key: _sign(figure, key, rounds, other) for key, figure in FIGURES.items()}
    better, worse = ([key for key, sign in signs.items() if sign == wanted] for wanted in (1, -1))
    if not (better or worse):
        return Verdict(
            "no_difference", [], [], f"No difference between {name} and {other_name} stands out of the noise."
        )
    parts = [
        f"{word} in {', '.join(_described(key, rounds, other) for key in keys)}"
        for word, keys in (("better", better), ("worse", worse))
        if keys
    ]
    text = f"Against {other_name}, {name} is {'; and '.join(parts)}."
    return Verdict("mixed" if better and worse else "better" if better else "worse", better, worse, text)


def _sign(figure: Figure, key: str, rounds: Rounds, other: Rounds) -> int:
    """1 if the first is better beyond doubt, by a paired t-test, -1 if it is worse, and otherwise 0."""
    if any(each[key] is None for each in (*rounds, *other)):
        return 0
    differences = [ours[key] - theirs[key] for ours, theirs in zip(rounds, other, strict=True)]
    mean = fmean(differences)
    t_value = _T_VALUES[max(count for count in _T_VALUES if count <= len(rounds))]
    doubt = t_value * stdev(differences) / math.sqrt(len(rounds))
    if abs(mean) <= max(doubt, figure.least, figure.least_share * fmean(each[key] for each in other)):
        return 0
    return 1 if (mean > 0) == figure.more_is_better else -1


def _described(key: str, rounds: Rounds, other: Rounds) -> str:
    figure = FIGURES[key]
    ours, theirs = (figure.form.format(fmean(each[key] for each in side)) for side in (rounds, other))
    return f"{figure.label} ({ours} against {theirs})"
