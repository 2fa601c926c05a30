"""The self-checks that the whole sweep feeds. A few probed images may not have shown what it does."""

from collections import Counter
from collections.abc import Iterator

import pandas as pd

from robust_cusp.attacks.checks.kinds import NOTABLE_SHARE, Check, is_notable
from robust_cusp.evaluation.engine.chunk_results import ChunkResult
from robust_cusp.evaluation.engine.planning import Plan
from robust_cusp.evaluation.results import is_wrong
from robust_cusp.threats.epsilon import format_eps

_AUDITS = {
    "wrong-gradients": "the gradient is zero, or does not match the change that small steps make",
    "misleading-gradients": "a step along the gradient brings far less than it predicts, or "
    "the opposite way does better",
    "hidden-classes": "the output for some classes is cut off",
}
_SCORE_AUDITS = {
    "score-without-gradient": "has no gradient",
    "wrong-score-gradient": "does not change as its gradient predicts",
}
_COUNTED = {
    "zero-gradients": ("stalled_steps", "gradients were zero during the sweep"),
    "non-finite-gradients": ("non_finite_gradients", "gradients were NaN or infinite during the sweep"),
    "invalid-results": ("non_finite_images", "attacked images held NaN, and were discarded"),
    "non-finite-outputs": ("non_finite_outputs", "attacked images made the model return NaN"),
}


def sweep_checks(plan: Plan, result: ChunkResult) -> Iterator[Check]:
    """`piece` holds all of one model's chunks."""
    counts = Counter(result.counts)
    for check, (name, what) in _COUNTED.items():
        yield Check(check, f"{counts[name]:,} {what}.", cured=True) if counts[name] else Check(check)
    for error in result.errors:
        yield Check("backward-error", f"A backward pass raised {error['text']}", score=error["score"])
    yield from _on_survivors(plan, counts)
    yield from _one_step_wins(result.samples)
    if counts["stepped"] and any(name.startswith(("pgd", "apgd")) for name in plan.attacks):
        late = counts["broken_by_more_steps"]
        seen = f"The loss was still rising at the last step: {late} more attacks succeeded after it."
        yield Check("loss-still-rising", seen if late > NOTABLE_SHARE * counts["stepped"] else None, cured=True)
    for score in plan.subject.facts["targets"]:
        if score in plan.diagnosis.flat_scores:
            yield Check("score-without-gradient", f"The score {score} has no gradient.", cured=True, score=score)
        for check, what in _SCORE_AUDITS.items():
            count, among = counts[f"{score} {check}"], counts[f"{score} audited"]
            seen = f"The score {score} {what} at {count:,} of the {among:,} attacked images that it still flagged."
            yield Check(check, seen if is_notable(count, among) else None, score=score)


def _on_survivors(plan: Plan, counts: Counter[str]) -> Iterator[Check]:
    """Until the worst-case search has run, a failure only calls for it."""
    cured, audited, right = "worst-case" not in plan.attacks, counts["audited"], counts["right"]
    for check, what in _AUDITS.items():
        if check in counts:
            seen = f"On {counts[check]:,} of {audited:,} surviving images, {what}."
            yield Check(check, seen if is_notable(counts[check], audited) else None, cured)
    if (beaten := counts["gradient-free-wins"]) > 1 and beaten > NOTABLE_SHARE / 2 * right:
        yield Check("gradient-free-wins", f"On {beaten:,} images random search got much further than the gradient had.")
    if "transfer-wins" in counts and plan.converges:
        count = counts["transfer-wins"]
        seen = f"Attacks made on another model broke {count:,} of {right:,} images at a smaller epsilon than its own."
        yield Check("transfer-wins", seen if count > 1 and is_notable(count, right) else None, cured)


def _one_step_wins(samples: pd.DataFrame) -> Iterator[Check]:
    broken = is_wrong(samples).groupby([samples["attack"], samples["norm"], samples["eps"]]).agg(["sum", "size"])
    for (attack, norm, eps), (count, images) in broken.iterrows():
        many = broken["sum"].get(("pgd", norm, eps), count)
        if attack in ("fgm", "fgsm") and count - many > max(1, NOTABLE_SHARE * images):
            seen = f"At ε = {format_eps(eps)}, one step left {count} images wrong, but PGD only {many}."
            yield Check("one-step-wins", seen, cured=True)
