"""A sweep's findings and gates, in plain sentences computed from its tables."""

from collections.abc import Iterator
from typing import Any

from robust_cusp.report.checks import check_findings
from robust_cusp.report.detectors import adaptive_rows, detector_verdicts
from robust_cusp.report.wording import Finding, budget, decimal, interval, listed, percent, plain_budget
from robust_cusp.results import Sweep
from robust_cusp.settings import EIGHT_BIT

FEWEST_FOR_A_THRESHOLD = 19
_COLLAPSED_RECALL = 0.2
_HEADLINES = {
    "critical": "loses most of its accuracy under attack",
    "warning": "loses part of its accuracy under attack",
    "info": "keeps nearly all of its accuracy under these attacks",
}
_ANSWERS = {"no": "cannot be relied on", "yes": "held up", "undecided": "is undecided"}


def conclude(sweep: Sweep) -> None:
    """Add `gates` and `findings` to the sweep's record."""
    sweep.record["gates"] = gates(sweep)
    found = [
        Finding("gate", "info" if gate["passed"] else "critical", gate["message"]) for gate in sweep.record["gates"]
    ]
    found += [*_robustness(sweep), *_detection(sweep), *_comparison(sweep), *check_findings(sweep), *_caveats(sweep)]
    sweep.record["findings"] = [finding.as_dict() for finding in found]


def gates(sweep: Sweep) -> list[dict[str, Any]]:
    """Each gate is held against the worst epsilon, for every model."""
    results = []
    for model in sweep.models:
        if (limit := sweep.settings["fail_under"]) is not None:
            rows = sweep.accuracy[(sweep.accuracy["model"] == model) & (sweep.accuracy["attack"] == "worst-case")]
            value = float(rows["accuracy"].min())
            results.append(_gate("fail-under", model, "worst-case accuracy", value, limit, value >= limit))
        if (limit := sweep.settings["max_undetected"]) is not None:
            rows = sweep.alarms[(sweep.alarms["model"] == model) & (sweep.alarms["attack"] == "adaptive")]
            value = float(rows["undetected_error"].max())
            results.append(
                _gate("max-undetected", model, "the share wrong and unflagged", value, limit, value <= limit)
            )
    return results


def _gate(name: str, model: str, measure: str, value: float, limit: float, passed: bool) -> dict[str, Any]:
    message = f"{model} {'passes' if passed else 'fails'} --{name} {limit:g}: {measure} is {percent(value)}."
    return {"gate": name, "model": model, "value": value, "limit": limit, "passed": passed, "message": message}


def _robustness(sweep: Sweep) -> Iterator[Finding]:
    accuracy, norm = sweep.accuracy, sweep.norm
    for model in sweep.models:
        own = accuracy[accuracy["model"] == model]
        clean, curve = own[own["attack"] == "clean"].iloc[0], sweep.envelope[sweep.envelope["model"] == model]
        curve = curve[curve["eps"] > 0] if (curve["eps"] > 0).any() else curve
        # The first epsilon that leaves nothing says more than the last one, unless it is too fine for 8-bit files.
        emptied = curve["accuracy"].min() == 0 and not sweep.settings["review"]
        first, last = (
            curve.iloc[0],
            curve.loc[curve["accuracy"].idxmin()] if emptied else curve.iloc[-1],
        )
        message = (
            f"It gets {percent(clean['accuracy'])} of {clean['n']:,} clean images right (95% interval "
            f"{interval(clean, 'accuracy')}). When an attacker may {plain_budget(norm, first['eps'])}, it gets "
            f"{percent(first['accuracy'])} right ({interval(first, 'accuracy')})"
        )
        if last["eps"] != first["eps"]:
            message += (
                f", and at {budget(norm, last['eps'])}, {percent(last['accuracy'])} ({interval(last, 'accuracy')})"
            )
        if len(saved := own[(own["attack"] == EIGHT_BIT) & (own["eps"] == last["eps"])]):
            message += f". If the attacker must use 8-bit image files, that is {percent(saved['accuracy'].iloc[0])}"
        kept = last["accuracy"] / clean["accuracy"] if clean["accuracy"] else 0
        severity = "critical" if kept < 0.5 else "warning" if kept < 0.9 else "info"
        if last["eps"] == 0 or clean["accuracy"] == 0:
            cause = "epsilon 0 allows no change" if last["eps"] == 0 else "it gets no clean image right"
            yield Finding("robustness", "warning", f"The robustness of {model} was not tested: {cause}. {message}.")
        else:
            yield Finding("robustness", severity, f"{model} {_HEADLINES[severity]} at the sizes tested. {message}.")


def _detection(sweep: Sweep) -> Iterator[Finding]:
    alarms = sweep.alarms
    for verdict in detector_verdicts(sweep):
        if not verdict.aimed_at:
            continue
        worst = (
            adaptive_rows(sweep, verdict.model, verdict.score).sort_values("undetected_error", kind="stable").iloc[-1]
        )
        message = (
            f"{verdict.model}: {verdict.score} {_ANSWERS[verdict.answer]} as an attack detector against an attacker "
            "who "
            f"knows of it. {verdict.reason} Up to {percent(worst['undetected_error'])} of all images "
            f"({interval(worst, 'undetected_error')}) end up wrong with no alarm."
        )
        naive = alarms[
            (alarms["model"] == verdict.model) & (alarms["score"] == verdict.score) & (alarms["attack"] == "fgsm")
        ]
        if (naive := naive.dropna(subset="auroc")).size and sweep.settings["norm"] == "linf":
            best = naive.loc[naive["auroc"].idxmax()]
            aware = adaptive_rows(sweep, verdict.model, verdict.score).set_index("eps").loc[best["eps"]]
            message += (
                f" At {budget('linf', best['eps'])} its AUROC is {decimal(best['auroc'])} against FGSM, but "
                f"{decimal(aware['auroc'])} against the adaptive attack (0.5 is chance)."
            )
        yield Finding("detector", {"no": "critical", "yes": "info"}.get(verdict.answer, "warning"), message)
    for model in sweep.models:
        found = sweep.mistakes[sweep.mistakes["model"] == model].set_index("score")["auroc"]
        for score, errors in sweep.errors_trained_on(model).items():
            if round(found[score], 3) < round(found["max-softmax"], 3):
                yield Finding(
                    "learned-confidence-loses",
                    "info",
                    f"{model}: at finding the model's own errors on clean images, {score} (AUROC "
                    f"{found[score]:.3f}, trained on {errors:,} errors) loses to max-softmax "
                    f"({found['max-softmax']:.3f}).",
                )


def _comparison(sweep: Sweep) -> Iterator[Finding]:
    for (model, reference), rows in sweep.comparison.groupby(["model", "reference"], sort=False):
        clear, parts = rows[rows["p_holm"] < 0.05], []
        for word, side in (
            ("more", clear[clear["accuracy_difference"] > 0]),
            ("less", clear[clear["accuracy_difference"] < 0]),
        ):
            if len(side):
                top = side.loc[side["accuracy_difference"].abs().idxmax()]
                where = (
                    "on clean images"
                    if top["attack"] == "clean"
                    else f"under {top['attack']} at {budget(top['norm'], top['eps'])}"
                )
                parts.append(
                    f"{word} accurate in {len(side)} of {len(rows)} settings (by up to "
                    f"{abs(top['accuracy_difference']) * 100:.1f} points, "
                    f"{where})"
                )
        result = (
            f"is significantly {listed(parts)}" if parts else f"differs significantly in none of {len(rows)} settings"
        )
        message = (
            f"{model} against {reference}, on the same images: it {result} (McNemar's exact test, Holm-corrected)."
        )
        strong = clear[
            clear["attack"].isin(["pgd", "apgd", "adaptive", "worst-case"]) & (clear["accuracy_difference"] > 0)
        ]
        if (
            (clear["accuracy_difference"] > 0).any()
            and strong.empty
            and rows["attack"].isin(["pgd", "worst-case"]).any()
        ):
            message += " No advantage remains under the iterative attacks."
        yield Finding("comparison", "info", message)
    if len(sweep.models) > 1:
        yield Finding(
            "one-seed",
            "info",
            "Each model comes from one training run. The intervals and tests cover the choice of images; one seed does "
            "not measure training noise, which can be as large as these differences.",
        )


def _caveats(sweep: Sweep) -> Iterator[Finding]:
    for model, facts in sweep.models.items():
        if facts["threshold_images"] < FEWEST_FOR_A_THRESHOLD:
            yield Finding(
                "few-images",
                "warning",
                f"{model}: the alarm thresholds rest on {facts['threshold_images']} clean images, too few to hold "
                "false "
                f"alarms to 5%. Use at least {2 * FEWEST_FOR_A_THRESHOLD} images.",
            )
        recall = (facts["training"] or {}).get("validation_recall", {})
        if collapsed := [name for name, value in recall.items() if value < _COLLAPSED_RECALL]:
            message = (
                f"{model} hardly ever gets {listed(collapsed[:5])} right on validation images. Train for more --epochs."
            )
            yield Finding("collapsed-classes", "warning", message)
    stronger = (
        ""
        if all("worst-case" in facts["attacks"] for facts in sweep.models.values())
        else " --attacks worst-case tries harder."
    )
    yield Finding(
        "upper-bound",
        "info",
        "Surviving these attacks is an upper bound on robustness, not a proof: a stronger attack may break "
        f"more.{stronger}",
    )
    if sweep.record["data"]["is_sample"]:
        yield Finding("quick-setting", "info", QUICK_SETTING)


QUICK_SETTING = (
    "This is the quick setting: a 14,000-image sample of Fashion-MNIST and, by default, networks of width 16. "
    "For the full one, add --data fashion-mnist (width 64; best on a GPU)."
)
