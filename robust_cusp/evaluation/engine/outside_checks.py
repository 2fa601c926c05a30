"""The self-checks on a search by queries."""

from collections import Counter
from collections.abc import Iterator

from robust_cusp.attacks.checks.kinds import Check, is_notable
from robust_cusp.evaluation.engine.planning import Plan

_MANY_CHANGED, _MANY_LATE = 0.1, 0.05


def outside_checks(plan: Plan, counts: Counter[str]) -> Iterator[Check]:
    model = plan.subject.model
    if plan.settings.follows_gradients:
        seen = f"It gives only {model.access}, and nothing says that an attacker could not have more."
        yield Check("undeclared-access", None if plan.settings.access else seen)
        seen = f"For {counts['no-start']:,} surviving images, no change that was tried gave the search a lead."
        yield Check("no-start", seen if is_notable(counts["no-start"], counts["right"]) else None)
    else:  # the weights would add nothing to a search that has ended
        seen = "The queries ran out before every pose was tried, perhaps before the smaller sizes had any."
        yield Check("poses-left", seen if counts["unfinished"] else None)
        late, right = counts["finer-poses-win"], counts["right"]
        seen = f"Random poses broke {late:,} of {right:,} images that the grid and the climbs had not."
        yield Check("finer-poses-win", seen if late > max(2, _MANY_LATE * right) else None)
    # Labels show their randomness only near the boundary. There a sound model's rounding changes the odd one too.
    is_random = model.is_random or counts["changed its answer"] > max(2, _MANY_CHANGED * counts["asked twice"])
    yield Check("random-outputs", "The model gives different outputs for the same image." if is_random else None)
