"""The self-checks that the whole sweep feeds. A few probed images may not have shown what it does."""

from collections import Counter
from collections.abc import Iterator

import pandas as pd

from robust_cusp.attacks.checks.kinds import FEW_IMAGES, NOTABLE_SHARE, Check, is_few, is_notable
from robust_cusp.attacks.registry import WORST_CASE
from robust_cusp.evaluation.engine.chunk_results import ChunkResult
from robust_cusp.evaluation.engine.outside_checks import outside_checks
from robust_cusp.evaluation.engine.planning import Plan
from robust_cusp.evaluation.results import is_wrong
from robust_cusp.threats.epsilon import format_eps

_AUDITS = {
    "wrong-gradients": "the gradient is zero, or does not match the change that small steps make",
    "misleading-gradients": "a step along the gradient brings far less than it predicts, or "
    "the opposite way does better",
    "unfaithful-repair": "the real model does not follow the repaired gradient",
    "hidden-classes": "the output for some classes is cut off",
}
_SCORE_AUDITS = {
    "score-without-gradient": "has no gradient",
    "wrong-score-gradient": "does not change as its gradient predicts",
}
_RIVALS = {"transfer-wins": "Attacks made on another model", "your-attack-wins": "Your attacks"}
_COUNTED = {
    "invalid-results": ("non_finite_images", "attacked images held NaN, and were discarded"),
    "non-finite-outputs": ("non_finite_outputs", "attacked images made the model return NaN"),
}


def sweep_checks(plan: Plan, result: ChunkResult) -> Iterator[Check]:
    """`result` holds all of one model's chunks."""
    counts = result.notes.counts
    if counts["faulty_projections"]:
        seen = f"{counts['faulty_projections']:,} attacked images still lay outside the threat after its projection."
        yield Check("faulty-projection", seen)
    if plan.by_queries:
        yield from outside_checks(plan, counts)
        return
    yield from _counted(plan, counts)
    for score, text in result.notes.errors:
        yield Check("backward-error", f"A backward pass raised {text}", score=score)
    if "outside-the-threat" in counts:
        outside, eps = counts["outside-the-threat"], format_eps(plan.settings.eps[-1])
        seen = f"{outside:,} images from your attacks lay beyond ε = {eps}, or outside the pixel range."
        # Projected from afar they are mere noise, which matters if no sound attack ran beside them.
        cured = plan.converges or counts["far_outside"] <= counts["right"] / 2
        yield Check("outside-the-threat", seen if outside else None, cured)
    yield from _on_survivors(plan, counts)
    yield from _one_step_wins(result.samples)
    if counts["stepped"] and any(plan.known[name].converges and plan.known[name].steps for name in plan.attacks):
        late = counts["broken_by_more_steps"]
        seen = f"The loss was still rising at the last step: {late} more attacks succeeded after it."
        yield Check("loss-still-rising", seen if late > NOTABLE_SHARE * counts["stepped"] else None, cured=True)
    for score in plan.subject.record.targets:
        if score in plan.diagnosis.flat_scores:
            yield Check("score-without-gradient", f"The score {score} has no gradient.", cured=True, score=score)
        for check, what in _SCORE_AUDITS.items():
            count, among = counts[f"{score} {check}"], counts[f"{score} audited"]
            seen = f"The score {score} {what} at {count:,} of the {among:,} attacked images that it still flagged."
            if among:
                yield Check(check, seen if is_notable(count, among) else None, score=score)


def _counted(plan: Plan, counts: Counter[str]) -> Iterator[Check]:
    """The probe says whether the checks on gradients passed, since only it knows that there were any."""
    if stalled := counts["stalled_steps"]:
        check = Check("zero-gradients", f"{stalled:,} gradients were zero during the sweep.", cured=True)
        yield check.isolated() if is_few(counts["stalled_images"], counts["right"]) else check
    if non_finite := counts["non_finite_gradients"]:
        seen = f"{non_finite:,} gradients were NaN or infinite during the sweep."
        yield Check("non-finite-gradients", seen, cured=True)
    for name, (counter, what) in _COUNTED.items():
        if counts[counter]:
            yield Check(name, f"{counts[counter]:,} {what}.", cured=True)
        elif counts["right"] and any(plan.settings.eps):
            yield Check(name)


def _on_survivors(plan: Plan, counts: Counter[str]) -> Iterator[Check]:
    """Until the worst-case search has run, a failure only calls for it."""
    cured, audited, right = WORST_CASE not in plan.attacks, counts["audited"], counts["right"]
    for check, what in _AUDITS.items():
        if check in counts:
            seen = f"On {counts[check]:,} of {audited:,} surviving images, {what}."
            found = Check(check, seen if is_notable(counts[check], audited) else None, cured)
            yield found.isolated() if is_few(counts[check], audited) else found
    if (beaten := counts["gradient-free-wins"]) > 1 and beaten > NOTABLE_SHARE / 2 * right:
        seen = f"On {beaten:,} images random search got much further than the gradient had."
        found = Check("gradient-free-wins", seen)
        # Random search meets only the closest images, so even a small share of all may be most of those.
        yield found.isolated() if beaten <= FEW_IMAGES and is_few(beaten, right) else found
    for check, whose in _RIVALS.items():
        if check in counts and plan.converges:
            seen = f"{whose} broke {counts[check]:,} of {right:,} images at a smaller epsilon than ours on this model."
            yield Check(check, seen if counts[check] > 1 and is_notable(counts[check], right) else None, cured)


def _one_step_wins(samples: pd.DataFrame) -> Iterator[Check]:
    broken = is_wrong(samples).groupby([samples["attack"], samples["norm"], samples["eps"]]).agg(["sum", "size"])
    for (attack, norm, eps), (count, images) in broken.iterrows():
        many = broken["sum"].get(("pgd", norm, eps), count)
        if attack in ("fgm", "fgsm") and count - many > max(1, NOTABLE_SHARE * images):
            seen = f"At ε = {format_eps(eps)}, one step left {count} images wrong, but PGD only {many}."
            yield Check("one-step-wins", seen, cured=True)
