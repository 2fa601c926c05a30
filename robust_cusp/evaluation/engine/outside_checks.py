"""The self-checks on a search by queries."""

from collections import Counter
from collections.abc import Iterator

from robust_cusp.attacks.checks.kinds import Check, is_notable
from robust_cusp.evaluation.engine.planning import Plan
from robust_cusp.models.queries.meter import UNSTEADY
from robust_cusp.threats.epsilon import format_eps

_MANY_CHANGED, _MANY_LATE = 0.1, 0.05
_FEWEST_QUERIES, _FEWEST_WITH_A_SURROGATE = 120, 20
"""For an image. With fewer, the search has hardly found a direction, or tried each of the surrogate's attacks."""
_FAST_GAIN = 0.15
"""The share of the images that the last doubling of the queries may break."""
_MUCH_LOST = 0.25


def outside_checks(plan: Plan, counts: Counter[str]) -> Iterator[Check]:
    model = plan.subject.model
    if plan.settings.follows_gradients:
        seen = f"It gives only {model.access}, and nothing says that an attacker could not have more."
        yield Check("undeclared-access", None if plan.settings.access else seen)
        seen = f"For {counts['no-start']:,} surviving images, no change that was tried gave the search a lead."
        yield Check("no-start", seen if is_notable(counts["no-start"], counts["right"]) else None)
        yield Check("queries-ran-out", _cut_short(plan, counts))
    else:  # the weights would add nothing to a search that has ended
        seen = "The queries ran out before every pose was tried, perhaps before the smaller sizes had any."
        yield Check("poses-left", seen if counts["unfinished"] else None)
        late, right = counts["finer-poses-win"], counts["right"]
        if late > max(2, _MANY_LATE * right):
            seen = f"Random poses broke {late:,} of {right:,} images that the grid and the climbs had not."
            yield Check("finer-poses-win", seen)
        elif not counts["unfinished"]:  # random poses come last
            yield Check("finer-poses-win")
    # Labels show their randomness only near the boundary. There a sound model's rounding changes the odd one too.
    is_random = model.is_random or counts["changed its answer"] > max(2, _MANY_CHANGED * counts["asked twice"])
    is_random |= model.meter is not None and model.meter.has_noted(UNSTEADY)
    yield Check("random-outputs", "The model gives different outputs for the same image." if is_random else None)


def _cut_short(plan: Plan, counts: Counter[str]) -> str | None:
    """Why a few more queries might well change the result."""
    meter, right = plan.subject.model.meter, counts["right"]
    contested = {level: eps for level, eps in enumerate(plan.settings.eps) if counts[f"survivors {level}"]}
    if meter is None or not contested:
        return None
    fewest = _FEWEST_WITH_A_SURROGATE if plan.diagnosis.surrogates else _FEWEST_QUERIES
    if meter.forfeit > _MUCH_LOST * meter.limit:
        return f"Failed calls and interruptions took {meter.forfeit:,} of the search's queries."
    if (each := counts["search queries"] // right) < fewest:
        return f"The search had hardly begun: the limit left it {each} queries for an image."
    late, eps = max((counts[f"late breaks {level}"], eps) for level, eps in contested.items())
    if late > max(3, _FAST_GAIN * right):
        return (
            f"The search was still gaining fast: at ε = {format_eps(eps)}, the second half of its queries broke "
            f"{late:,} of {right:,} images."
        )
    return None
