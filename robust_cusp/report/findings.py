"""A sweep's findings and gates, in plain sentences computed from its tables."""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace

import pandas as pd

from robust_cusp.attacks.checks.kinds import few_images
from robust_cusp.attacks.registry import EIGHT_BIT, OUTSIDERS, WORST_CASE, converges
from robust_cusp.evaluation.detectors import adaptive_rows
from robust_cusp.evaluation.records import Finding
from robust_cusp.evaluation.results import Sweep
from robust_cusp.evaluation.seeds import SeedSweep
from robust_cusp.evaluation.verdicts import Outcome, accuracy_doubts, decide, worst_status
from robust_cusp.report.checks import check_findings
from robust_cusp.report.detectors import detector_reason
from robust_cusp.report.gates import copies_findings, gate_finding, gate_record
from robust_cusp.report.hardening import hardening_findings
from robust_cusp.report.headlines import robustness_headline
from robust_cusp.report.leads import method_findings, softmax_findings
from robust_cusp.report.wording import (
    decimal,
    eps_in_words,
    eps_text,
    interval,
    listed,
    percent,
    threat_in_words,
    with_interval,
)

_COLLAPSED_RECALL = 0.2
_ANSWERS = {"no": "cannot be relied on", "yes": "held up", "undecided": "is undecided"}


def conclude(sweep: Sweep) -> None:
    """Add `verdict`, `gates` and `findings` to the sweep's record."""
    if isinstance(sweep, SeedSweep):
        _conclude_over_seeds(sweep)
        return
    outcome = decide(sweep)
    gates, checks = [gate_record(gate) for gate in outcome.gates], check_findings(sweep)
    found = [
        *map(gate_finding, gates),
        *(finding for finding in checks if finding.severity != "info"),
        *_robustness(sweep),
        *_from_outside(sweep),
        *_detection(sweep, outcome),
        *softmax_findings(sweep),
        *(hardening_findings(sweep, hardened) if (hardened := sweep.record.hardening) else _comparison(sweep, outcome)),
        *(finding for finding in checks if finding.severity == "info"),
        *_inputs(sweep),
        *_collapsed(sweep),
        *_caveats(sweep),
    ]
    sweep.record.verdict, sweep.record.gates, sweep.record.findings = outcome.status, gates, found


def _conclude_over_seeds(sweep: SeedSweep) -> None:
    """Every seed's models must pass, and each doubt is told with its seed."""
    record, outcomes = sweep.record, {seed: decide(one) for seed, one in sweep.by_seed.items()}
    record.verdict = worst_status(outcome.status for outcome in outcomes.values())
    record.gates = [
        gate_record(replace(gate, model=f"{gate.model}, seed {seed}"))
        for seed, outcome in outcomes.items()
        for gate in outcome.gates
    ]
    found = [gate_finding(gate) for gate in record.gates]
    for seed, one in sweep.by_seed.items():
        doubts = (finding for finding in (*check_findings(one), *_collapsed(one)) if finding.severity != "info")
        found += [replace(finding, message=f"Seed {seed}, {finding.message}") for finding in doubts]
    found += [*method_findings(sweep), *softmax_findings(sweep), *_detectors_over_seeds(sweep, list(outcomes.values()))]
    record.findings = [*found, *_inputs(sweep), *_caveats(sweep)]


def _detectors_over_seeds(sweep: Sweep, outcomes: list[Outcome]) -> Iterator[Finding]:
    for verdicts in zip(*(outcome.detectors for outcome in outcomes), strict=True):
        if verdicts[0].aimed_at:
            answers = Counter(verdict.answer for verdict in verdicts)
            said = listed(
                f"{_ANSWERS[answer]} in {count} of {len(verdicts)} seeds" for answer, count in answers.items()
            )
            message = f"{verdicts[0].model}: against an attacker who knows of it, {verdicts[0].score} {said}."
            yield Finding("detector", _detector_severity(sweep, verdicts[0].model, answers), message)


def _detector_severity(sweep: Sweep, model: str, answers: Collection[str]) -> str:
    if not sweep.claims_detector(model):
        return "info"
    return "critical" if "no" in answers else "warning" if "undecided" in answers else "info"


def _robustness(sweep: Sweep) -> Iterator[Finding]:
    accuracy, norm = sweep.accuracy, sweep.norm
    for model in sweep.models:
        severity, headline = robustness_headline(sweep, model)
        # Where there is a gate, that says whether the loss matters.
        yield Finding("robustness", "info" if sweep.settings.is_gated else severity, headline.format(model))
        clean, curve = sweep.clean_accuracy(model), sweep.curve(model).reset_index()
        if sweep.target:
            rate = sweep.as_shown(curve).iloc[-1]
            message = f"When an attacker may {threat_in_words(sweep, rate['eps'])}, {model} gives it for at least"
            yield Finding("robustness", "info", f"{message} {with_interval(rate, 'accuracy')} of the images.")
            continue
        curve = curve[curve["eps"] > 0] if (curve["eps"] > 0).any() else curve
        # The first epsilon that leaves nothing says more than the last one, unless it is too fine for 8-bit files.
        emptied = curve["accuracy"].min() == 0 and not sweep.settings.review
        first, last = curve.iloc[0], curve.loc[curve["accuracy"].idxmin()] if emptied else curve.iloc[-1]
        bound = "at most " * bool(accuracy_doubts(sweep, model))
        message = (
            f"{model} gets {percent(clean['accuracy'])} of {clean['n']:,} clean images right (95% interval "
            f"{interval(clean, 'accuracy')}). When an attacker may {eps_in_words(norm, first['eps'])}, it gets "
            f"{bound}{percent(first['accuracy'])} right ({interval(first, 'accuracy')})"
        )
        if last["eps"] != first["eps"]:
            at_last = f"{bound}{percent(last['accuracy'])} ({interval(last, 'accuracy')})"
            message += f", and at {eps_text(norm, last['eps'])}, {at_last}"
        own = accuracy[accuracy["model"] == model]
        if len(saved := own[(own["attack"] == EIGHT_BIT) & (own["eps"] == last["eps"])]):
            message += f". If the attacker must use 8-bit image files, that is {percent(saved['accuracy'].iloc[0])}"
        yield Finding("robustness", "info", f"{message}.")


def _from_outside(sweep: Sweep) -> Iterator[Finding]:
    limit, eps, kept = sweep.settings.query_limit, sweep.settings.eps[-1], "unturned" if sweep.target else "right"
    for model, record in sweep.models.items():
        if record.queries and sweep.settings.follows_gradients:
            yield Finding(
                "black-box",
                "warning",
                f"{model} was attacked through its {record.access} alone, within {limit:,} queries an image on average "
                f"({record.queries:,} in all). An attacker with access to the weights would do far more.",
            )
        for attack in (name for name in OUTSIDERS if name in record.attacks):
            yield Finding(
                "black-box",
                "info",
                f"{model}: within {limit:,} queries an image, an outsider with {attack.replace('-', ' ')} leaves "
                f"{percent(sweep.right[model, attack, sweep.norm, eps].mean())} {kept} "
                f"at {eps_text(sweep.norm, eps)}.",
            )


def _detection(sweep: Sweep, outcome: Outcome) -> Iterator[Finding]:
    alarms = sweep.alarms
    for verdict in outcome.detectors:
        if not verdict.aimed_at:
            continue
        worst = (
            adaptive_rows(sweep, verdict.model, verdict.score).sort_values("undetected_error", kind="stable").iloc[-1]
        )
        message = (
            f"{verdict.model}: {verdict.score} {_ANSWERS[verdict.answer]} as an attack detector against an attacker "
            f"who knows of it. {detector_reason(verdict, sweep.norm)} At least "
            f"{percent(worst['undetected_error'])} of all images "
            f"({interval(worst, 'undetected_error')}) end up wrong with no alarm at "
            f"{eps_text(sweep.norm, worst['eps'])}."
        )
        naive = alarms[
            (alarms["model"] == verdict.model) & (alarms["score"] == verdict.score) & (alarms["attack"] == "fgsm")
        ]
        if (naive := naive[naive["norm"] == sweep.norm].dropna(subset="auroc")).size:
            best = naive.loc[naive["auroc"].idxmax()]
            aware = adaptive_rows(sweep, verdict.model, verdict.score).set_index("eps").loc[best["eps"]]
            message += (
                f" At {eps_text(sweep.norm, best['eps'])} its AUROC is {decimal(best['auroc'])} against FGSM, but "
                f"{decimal(aware['auroc'])} against the adaptive attack (0.5 is chance)."
            )
        yield Finding("detector", _detector_severity(sweep, verdict.model, [verdict.answer]), message)
    for model in sweep.models:
        found = sweep.mistakes[sweep.mistakes["model"] == model].set_index("score")["auroc"]
        for score, errors in sweep.models[model].errors_trained_on.items():
            if round(found[score], 3) < round(found["max-softmax"], 3):
                yield Finding(
                    "learned-confidence-loses",
                    "info",
                    f"{model}: at finding the model's own errors on clean images, {score} (AUROC "
                    f"{found[score]:.3f}, trained on {errors:,} errors) loses to max-softmax "
                    f"({found['max-softmax']:.3f}).",
                )


def _comparison(sweep: Sweep, outcome: Outcome) -> Iterator[Finding]:
    good = "resistant" if sweep.target else "accurate"
    for (model, reference), rows in sweep.comparison.groupby(["model", "reference"], sort=False):
        leads = outcome.leads[outcome.leads["model"] == model]
        clear, withheld, parts = leads[leads["stands"]], leads[~leads["stands"]], []
        for word, side in (
            ("more", clear[clear["accuracy_difference"] > 0]),
            ("less", clear[clear["accuracy_difference"] < 0]),
        ):
            if len(side):
                top = side.loc[side["accuracy_difference"].abs().idxmax()]
                where = (
                    "on clean images"
                    if top["attack"] == "clean"
                    else f"under {top['attack']} at {eps_text(top['norm'], top['eps'])}"
                )
                parts.append(
                    f"{word} {good} in {len(side)} of {len(rows)} settings (by up to "
                    f"{abs(top['accuracy_difference']) * 100:.1f} points, "
                    f"{where})"
                )
        # These bear their methods' names, but one training of each does not speak for its method.
        are_ours = sweep.models[model].training and sweep.models[reference].training
        message = (
            f"This {model} network against this {reference} network" if are_ours else f"{model} against {reference}"
        )
        message += ", on the same images:"
        if parts:
            message += (
                f" it is {'' if are_ours else 'significantly '}{listed(parts)} (McNemar's exact test, Holm-corrected)."
            )
        elif withheld.empty:
            message += (
                f" it differs significantly in none of {len(rows)} settings (McNemar's exact test, Holm-corrected)."
            )
        for ahead, count in withheld["ahead"].value_counts().items():
            message += (
                f" No lead is claimed for {ahead} in the {count} setting(s) where its figure is higher: those attacks "
                "may not have worked on it."
            )
        message += _under_stronger_attacks(rows, clear)
        yield Finding("comparison", "warning" if len(withheld) else "info", message)
    if len(sweep.models) > 1:
        yield Finding(
            "one-seed",
            "info",
            "Each model comes from one training run. The intervals and tests cover the choice of images; one seed does "
            "not measure training noise, which can be as large as these differences."
            + " To compare the methods, run attack with --seeds 5."
            * all(one.training for one in sweep.record.models),
        )


def _under_stronger_attacks(rows: pd.DataFrame, clear: pd.DataFrame) -> str:
    """What becomes of a lead under the attacks that do not converge."""
    ahead = clear[(clear["accuracy_difference"] > 0) & (clear["eps"] > 0)]
    is_strong, strong = ahead["attack"].map(converges).astype(bool), rows[rows["attack"].map(converges)]
    weak = ahead[~is_strong & (ahead["attack"] != EIGHT_BIT) & ahead["norm"].isin(strong["norm"])]
    if weak.empty:
        return ""
    top = weak.loc[weak["accuracy_difference"].idxmax()]
    strong = strong[(strong["eps"] == top["eps"]) & (strong["norm"] == top["norm"])]
    best = strong.iloc[strong["attack"].eq(WORST_CASE).argmax()]
    lead = f"Its lead of {100 * top['accuracy_difference']:.1f} points under {top['attack']}"
    if best.name in ahead.index:
        return f" {lead} survives {best['attack']}, at {100 * best['accuracy_difference']:.1f} points."
    gone = best["accuracy_difference"] < top["accuracy_difference"] / 2
    outcome = "so it is mostly gradient masking" if gone else "which is no longer clear"
    return f" {lead} is {100 * best['accuracy_difference']:.1f} under {best['attack']}, {outcome}."


def _inputs(sweep: Sweep) -> Iterator[Finding]:
    """What the readers decided."""
    if notes := sweep.record.data.notes:
        yield Finding("inputs", "info", f"{sweep.record.data.name}: {' '.join(notes)}")
    yield from copies_findings(sweep.record.data)
    for model, record in sweep.models.items():
        if record.notes:
            yield Finding("inputs", "info", f"{model}: {' '.join(record.notes)}")


def _collapsed(sweep: Sweep) -> Iterator[Finding]:
    for model, record in sweep.models.items():
        recall = record.training.validation_recall if record.training else {}
        if collapsed := [name for name, value in recall.items() if value < _COLLAPSED_RECALL]:
            message = (
                f"{model} hardly ever gets {listed(collapsed[:5])} right on validation images. Train for more --epochs."
            )
            yield Finding("collapsed-classes", "warning", message)


def _caveats(sweep: Sweep) -> Iterator[Finding]:
    for model, record in sweep.models.items():
        if (
            not (record.targets or record.queries)
            and (check := few_images(record.own_score, record.threshold_images)).seen
        ):
            yield Finding(check.id, "warning", f"{model}: {check.seen} {check.kind.advice}")
    if sweep.record.format_version == 1:
        yield Finding(
            "earlier-release",
            "warning",
            f"This run was made by robust-cusp {sweep.record.versions['robust-cusp']}, which did not test gradients "
            "against differences and so missed some masked ones. Repeat it before you rely on a good result.",
        )
    stronger = (
        ""
        if all(WORST_CASE in record.attacks for record in sweep.models.values())
        else " --attacks worst-case tries harder."
    )
    yield Finding(
        "upper-bound",
        "info",
        "Surviving these attacks is an upper bound on robustness, not a proof: a stronger attack may break "
        f"more.{stronger}",
    )
    if sweep.record.data.is_sample:
        yield Finding("quick-setting", "info", QUICK_SETTING)


QUICK_SETTING = (
    "This is the quick setting: a 14,000-image sample of Fashion-MNIST and, by default, networks of width 16. "
    "For the full one, add --data fashion-mnist (width 64; best on a GPU)."
)
