"""The evaluation's checks on itself: what each asks, and what was done when it failed."""

from dataclasses import dataclass

from robust_cusp.report.wording import Finding
from robust_cusp.results import Sweep
from robust_cusp.settings import NOTABLE_SHARE

_TRUST_WORST_CASE = (
    "Single gradient attacks overstate this model's robustness, so the worst-case attack was run, which turns to "
    "gradient-free search. That is weaker than working gradients: even its figures may be too high."
)
# Id: what a pass means, severity of a failure, and the action taken.
CHECKS = {
    "probabilities": (
        "The model returns logits, not probabilities",
        "info",
        "It was attacked through their logarithm.",
    ),
    "random-outputs": (
        "The same image gives the same output",
        "warning",
        "Gradients were averaged over 8 draws, and every prediction is the majority of 33.",
    ),
    "saturated-loss": (
        "Cross-entropy does not saturate",
        "info",
        "The attacks used a scale-free loss, which does not.",
    ),
    "zero-gradients": ("Gradients are not zero", "warning", f"Its gradients are masked. {_TRUST_WORST_CASE}"),
    "non-finite-gradients": ("Gradients are finite", "warning", f"Those entries were ignored. {_TRUST_WORST_CASE}"),
    "clamped-input": (
        "Black and white pixels have gradients",
        "info",
        "Gradients were taken just inside the pixel range.",
    ),
    "one-step-wins": ("Many steps beat one step", "warning", f"Its gradients mislead. {_TRUST_WORST_CASE}"),
    "gradient-free-wins": (
        "Gradient attacks beat random search",
        "warning",
        f"Its gradients mislead. {_TRUST_WORST_CASE}",
    ),
    "unbounded-survivors": (
        "No image withstands an unlimited attack",
        "warning",
        f"That points to masked gradients. {_TRUST_WORST_CASE}",
    ),
    "loss-still-rising": ("The loss has levelled off by the last step", "info", "Those images were given more steps."),
    "score-without-gradient": (
        "The attacked scores have gradients",
        "warning",
        "The adaptive attack fell back on gradient-free search, which is weaker: treat a good result for it with "
        "doubt.",
    ),
    "invalid-results": (
        "Attacks return valid images, and the model finite outputs",
        "warning",
        "They were brought back into the allowed range or discarded, and never counted as a success as they stood.",
    ),
}


@dataclass(frozen=True)
class CheckResult:
    id: str
    title: str
    seen: str | None
    """None if it passed."""

    @property
    def action(self) -> str:
        return CHECKS[self.id][2]


def check_results(sweep: Sweep, name: str) -> list[CheckResult]:
    """The probes made before the sweep, completed by what the sweep itself showed."""
    model = sweep.models[name]
    seen, counts = dict(model["checks"]), model["counts"]
    breaks = sweep.breaks[(sweep.breaks["model"] == name) & (sweep.breaks["breaking_eps"] > 0)]
    by_search = int(breaks["broken_by"].isin(["square", "finite-differences", "other-image"]).sum())
    if "worst-case" in model["attacks"] and by_search > max(1, NOTABLE_SHARE * len(breaks)):
        seen["gradient-free-wins"] = (
            f"Gradient-free search found the smallest break for {by_search} of {len(breaks)} images."
        )
    if counts.get("stepped") and any(name.startswith(("pgd", "apgd")) for name in model["attacks"]):
        late = counts.get("broken_by_more_steps", 0)
        rising = late > NOTABLE_SHARE * counts["stepped"]
        seen["loss-still-rising"] = (
            f"The loss was still rising at the last step: {late} more attacks succeeded after it." if rising else None
        )
    if model["targets"]:
        flat = ", ".join(model["flat_scores"])
        seen["score-without-gradient"] = (
            f"The score {flat} has no gradient on some or all flagged images." if flat else None
        )
    invalid = counts["rejected"] + counts["non_finite_outputs"]
    seen["invalid-results"] = f"{invalid:,} attack results were out of range or gave NaN." if invalid else None
    return [CheckResult(check, title, seen[check]) for check, (title, _, _) in CHECKS.items() if check in seen]


def check_findings(sweep: Sweep) -> list[Finding]:
    return [
        Finding(result.id, CHECKS[result.id][1], f"{name}: {result.seen} {result.action}")
        for name in sweep.models
        for result in check_results(sweep, name)
        if result.seen
    ]
