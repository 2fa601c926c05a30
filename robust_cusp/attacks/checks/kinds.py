"""The self-checks: what each asks, what cures a failure, and what the user can do when nothing did."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from robust_cusp.scores.names import SCORES

NOTABLE_SHARE = 0.02
"""The share of images on which a sweep must show a weakness before a self-check fails."""
FEWEST_FOR_A_THRESHOLD = 19
# So many images, or this share, may fail a check before the others are doubted too, at many times the cost.
FEW_IMAGES, _FEW_SHARE = 3, 0.1


@dataclass(frozen=True)
class Kind:
    title: str
    """What a pass means."""
    cure: str = ""
    advice: str = ""
    escalates: bool = False
    """A failure brings in the worst-case search, with more gradient-free attacks. That counts as a cure only if every
    other check on the model then holds."""


_SEARCHED = "The worst-case attack took over, and the checks on it held."
_UNMASK = (
    "Review the differentiable float network, without quantisation or defences around it, or give that as --surrogate."
)
_RETURN_LOGITS = "Let the model return the logits of all classes as they are, before any vote, mask or rounding."
_REWRITE_SCORE = "Write the score in smooth torch operations, without detach, NumPy, rounding or comparisons."


def _masking(title: str, advice: str = _UNMASK) -> Kind:
    return Kind(title, _SEARCHED, advice, escalates=True)


# The most telling first: reports give the first uncured failure as the cause.
KINDS = {
    "no-attack": Kind("An attack was allowed", advice="Repeat the run with an --eps above 0."),
    "weak-attacks": Kind("An attack that converges ran", advice="Repeat both runs with review."),
    "target-class-left-out": Kind("Clean accuracy covers every class", advice="Repeat that run with this release."),
    "unwatched-service": Kind("The service's answers were checked", advice="Repeat the new run with this release."),
    "at-chance": Kind("Training got well above chance", advice="Train for more --epochs, or at another rate."),
    "undeclared-access": Kind(
        "The attacker's access was declared",
        advice="If that is all an attacker has, say so with --access. Otherwise review the network itself.",
    ),
    "no-start": Kind(
        "The search had something to follow",
        advice="Give more --queries, images of several classes, and scores that are not rounded.",
    ),
    "remembers": Kind(
        "An answer does not depend on earlier queries",
        advice="Review the model behind the cache or stateful defence. An attacker can send the attacked image first.",
    ),
    "queries-ran-out": Kind("The search had levelled off at the limit on queries", advice="Give more --queries."),
    "poses-left": Kind("The search of poses ended", advice="Give more --queries: 2,000 is usually enough."),
    "finer-poses-win": Kind("The grid of poses is fine enough", advice="Give --effort thorough."),
    "backward-error": Kind(
        "The backward pass raises no error",
        "It was run another way, which worked.",
        "Mend the code that this error names. If the device lacks an operator, give --device cpu.",
    ),
    "label-only": _masking("The output says more than the label", _RETURN_LOGITS),
    "repaired-gradient": Kind("The gradient needs no repair", "The real model judged every step."),
    "unfaithful-repair": _masking("The repaired gradient speaks for the real model"),
    "zero-gradients": _masking("Gradients are not zero"),
    "non-finite-gradients": _masking("Gradients are finite"),
    "wrong-gradients": _masking("Gradients agree with differences"),
    "misleading-gradients": _masking("A step along the gradient has the predicted effect"),
    "output-jumps": _masking("The output is continuous across the decision boundary", _RETURN_LOGITS),
    "hidden-classes": _masking("Every class's output responds to the image", _RETURN_LOGITS),
    "one-step-wins": _masking("Many steps beat one step"),
    "gradient-free-wins": _masking("Gradient attacks beat random search"),
    "transfer-wins": _masking("Its own attacks beat those made on the other models"),
    "your-attack-wins": _masking(
        "Our search finds the breaks that your attacks do", "Keep those attacks in the run, and strengthen them."
    ),
    "unbounded-survivors": _masking("No image withstands an unlimited attack"),
    "invalid-results": _masking("Attacks return finite images", "Use our own attacks, which do."),
    "faulty-projection": Kind(
        "The threat's projection stays within the threat",
        advice="Mend the threat's project method, so that it keeps to the mask and contains accepts what it returns.",
    ),
    "random-outputs": Kind(
        "The same image gives the same output",
        "Gradients were averaged over 8 draws, and every prediction is the majority of 33.",
        "Review it without its randomness, or let it average its draws itself, as it would in use.",
    ),
    "non-finite-outputs": Kind(
        "The model has an answer for every attacked image",
        "An image with no answer counts as wrong.",
        "Its release counted such images as right. Repeat the run.",
    ),
    "probabilities": Kind("The model returns logits, not probabilities", "It was attacked through their logarithm."),
    "saturated-loss": Kind("Cross-entropy does not saturate", "The attacks used a scale-free loss, which does not."),
    "saturated-branch": Kind("No branch of the model saturates", "The search also gave each branch a loss of its own."),
    "clamped-input": Kind("Black and white pixels have gradients", "Gradients were taken just inside the pixel range."),
    "outside-the-threat": Kind(
        "Your attacks stay within epsilon",
        "They were judged at the nearest point within it.",
        "Most lay twice as far or more. Give whole images with pixels from 0 to 1, in the data's order of channels.",
    ),
    "loss-still-rising": Kind("The loss has levelled off by the last step", "Those images were given more steps."),
    "few-images": Kind(
        "Enough clean images set the alarm threshold", advice=f"Use at least {2 * FEWEST_FOR_A_THRESHOLD} images."
    ),
    "false-alarms": Kind(
        "False alarms stay near 5%", advice="Test on images like the validation images, which set the threshold."
    ),
    "score-without-gradient": Kind(
        "The score has a gradient", "Differences and random search got past it.", _REWRITE_SCORE
    ),
    "repaired-score": Kind("The score's gradient needs no repair", "Its own values decided each alarm."),
    "untested-score": Kind("The score's gradient was tested", advice="Repeat the run."),
    "wrong-score-gradient": Kind("The score's gradient agrees with differences", advice=_REWRITE_SCORE),
}


@dataclass(frozen=True)
class Check:
    id: str
    seen: str | None = None
    """None if it passed."""
    cured: bool = False
    score: str | None = None
    """The score that it concerns; None if it concerns the model."""

    @property
    def kind(self) -> Kind:
        return KINDS[self.id]

    @property
    def advice(self) -> str:
        """Empty where it would be to rewrite one of our scores."""
        return "" if self.score in SCORES and self.id.endswith("gradient") else self.kind.advice

    @property
    def in_doubt(self) -> bool:
        return self.seen is not None and not self.cured

    @property
    def escalates(self) -> bool:
        return self.seen is not None and self.score is None and self.kind.escalates

    @property
    def is_widespread(self) -> bool:
        """It calls for the wide search on all images."""
        return self.escalates

    def isolated(self) -> "Check":
        return _Isolated(self.id, self.seen, self.cured, self.score)


class _Isolated(Check):
    """A failure on few images, which calls for the wide search on those alone. It counts for the verdict as any."""

    @property
    def is_widespread(self) -> bool:
        return False


def few_images(score: str, images: int) -> Check:
    seen = f"The alarm threshold of {score} rests on {images} clean images, too few to hold false alarms to 5%."
    return Check("few-images", seen if images < FEWEST_FOR_A_THRESHOLD else None, score=score)


def no_attack(epsilons: Iterable[float]) -> list[Check]:
    return [] if any(epsilons) else [Check("no-attack", "Epsilon 0 allows no change.")]


def is_notable(count: int, among: int) -> bool:
    """Sound models fail a test on the odd image, so one failure counts only among very few."""
    return count > max(1, NOTABLE_SHARE * among) or count > among / 4


def is_few(count: int, among: int) -> bool:
    return count <= max(FEW_IMAGES, _FEW_SHARE * among) and count <= among / 4


def settled(checks: Iterable[Check]) -> list[Check]:
    """The worst outcome of each check, and of equals the last, in the order of `KINDS`."""
    ranked = sorted(checks, key=lambda check: (check.seen is not None, check.in_doubt))
    worst = {(check.id, check.score): check for check in ranked}.values()
    unsound = any(check.in_doubt and check.score is None for check in worst)
    final = [replace(check, cured=False) if unsound and check.escalates else check for check in worst]
    return sorted(final, key=lambda check: (list(KINDS).index(check.id), check.score or ""))
