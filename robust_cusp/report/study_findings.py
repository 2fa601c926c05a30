"""Each experiment's title, method and findings, computed from its tables."""

import math
from collections.abc import Iterator
from typing import Any

from robust_cusp.attacks.checks.kinds import KINDS
from robust_cusp.evaluation.metrics import SIGNIFICANT
from robust_cusp.evaluation.records import Finding
from robust_cusp.evaluation.results import Study
from robust_cusp.report.checks import check_findings
from robust_cusp.report.findings import QUICK_SETTING
from robust_cusp.report.leads import verdict_in_words
from robust_cusp.report.wording import eps_text, listed, percent


def _spread(row: Any, name: str, digits: int = 3) -> str:
    deviation = row[f"{name}_sd"]
    return f"{row[name]:.{digits}f}" + ("" if math.isnan(deviation) else f" ± {deviation:.{digits}f}")


def _p(value: float) -> str:
    return "no test" if math.isnan(value) else "p < 0.001" if value < 0.001 else f"p = {value:.2g}"


def _rise_in_words(affected: Any) -> str:
    if math.isnan(affected["p"]):
        return "cannot be compared, since too few classes are unaffected for a control"
    if affected["p"] >= SIGNIFICANT:
        return f"does not clearly rise more than when other classes are flipped instead ({_p(affected['p'])})"
    if affected["rise"] > 0:
        return f"rises more than when other classes are flipped instead ({_p(affected['p'])})"
    return f"falls, though by less than when other classes are flipped instead ({_p(affected['p'])}): a mixed result"


def _label_flip(study: Study) -> Iterator[str]:
    finding = study.results["finding"].set_index(["model", "rate"])
    for (model, rate), rows in study.results["rises"].groupby(["model", "rate"], sort=False):
        rises, found = rows.set_index("classes"), finding.loc[model, rate]
        sides = listed(
            f"{rises.loc[side, 'rise']:+.3f} on the classes {side} ({_p(rises.loc[side, 'p'])})"
            for side in rises.index
            if side != "affected"
        )
        verdict = _rise_in_words(rises.loc["affected"])
        yield (
            f"With {rate:.0%} flipped, {model}'s {found['score']} on the affected classes {verdict}. Its mean changes "
            f"by {sides}, against {rises['rise_elsewhere'].iloc[0]:+.3f} on the rest. It finds the flipped training "
            f"labels with AUROC {_spread(found, 'auroc')}, where knowing the flipped classes alone gives "
            f"{found['auroc_class_alone']:.3f}; the model's doubt about the given label gives "
            f"{_spread(found, 'auroc_given_label')}."
        )


def _ood(study: Study) -> Iterator[str]:
    table = study.results["ood"].sort_values("auroc", ascending=False)
    for model, rows in table[table["score"] != "oracle"].groupby("model"):
        best, worst = rows.iloc[0], rows.iloc[-1]
        message = f"{model}: the best score is {best['score']}, with AUROC {_spread(best, 'auroc')}"
        if best["patterns"] != "none":
            message += (
                f" ({best['patterns']} patterns); the worst is {_spread(worst, 'auroc')} ({worst['score']}, "
                f"{worst['patterns']})"
            )
        if "entropy" in set(rows["score"]):
            scores = table[table["model"] == model].set_index("score")
            message += (
                f"; entropy has {_spread(scores.loc['entropy'], 'auroc')}, and an oracle that is told the answer "
                f"{_spread(scores.loc['oracle'], 'auroc')}"
            )
        yield message + "."


def _failure(study: Study) -> Iterator[str]:
    table = study.results["failure"].dropna(subset="auroc").set_index("detector")
    if table.empty:
        yield "The models made no errors on these images, so there was nothing to detect."
        return
    usable = table[~table.index.str.startswith("oracle")].sort_values("auroc", ascending=False)
    best = usable.iloc[0]
    yield f"{best.name} has the highest AUROC, {_spread(best, 'auroc')}, at {percent(best['accuracy'])} accuracy."
    for (learned, plain), rows in study.results["leads"].groupby(["detector", "against"], sort=False):
        ours, theirs = table.loc[learned], table.loc[plain]
        errors = (
            "" if math.isnan(ours["errors_trained_on"]) else f", trained on {ours['errors_trained_on']:,.0f} errors"
        )
        yield (
            f"Against the largest softmax, {plain} ({_spread(theirs, 'auroc')}), the AUROC of {learned} "
            f"({_spread(ours, 'auroc')}{errors}) is {verdict_in_words(rows, len(study.record.seeds['training']))}."
        )
    yield "The oracles use the true label, so they are not detectors."


def _corruption(study: Study) -> Iterator[str]:
    for kind, rows in study.results["following"].groupby("corruption", sort=False):
        ranked = rows.sort_values("rank_correlation", ascending=False).to_dict("records")
        scores = listed(f"{row['score']} {_spread(row, 'rank_correlation', 2)}" for row in ranked)
        yield f"Under {kind}, the rank correlation between damage and uncertainty is {scores}."


def _hardening(study: Study) -> Iterator[str]:
    by_seed, doubted = study.results["hardening_by_seed"], study.record.inconclusive
    if doubted:
        yield f"The attacks may not have worked on {listed(doubted)}, so no lead is claimed for them."
    for eps, rows in study.results["hardening"].groupby("eps"):
        where, rows = eps_text(study.record.norm, eps), rows.set_index(["model", "training"])["undetected_error"]
        if (sound := rows[[" ".join(key) not in doubted for key in rows.index]]).empty:
            continue
        if ("baseline", "hardened") not in rows.index:
            yield (
                f"At {where}, {' '.join(sound.idxmin())} leaves the fewest images wrong and unflagged: at least "
                f"{percent(sound.min())}."
            )
            continue
        reference, seeds = rows["baseline", "hardened"], by_seed[by_seed["eps"] == eps].set_index(["model", "training"])
        references = seeds["seed"].map(seeds.loc[[("baseline", "hardened")]].set_index("seed")["undetected_error"])
        wins = ((seeds["undetected_error"] < references) & (seeds["p_holm"] < SIGNIFICANT)).groupby(level=[0, 1]).all()
        better = [f"{' '.join(key)} ({percent(value)})" for key, value in sound.items() if wins[key]]
        answer = (
            f"Significantly fewer, in every seed: {listed(better)}."
            if better
            else "No other model is shown to leave fewer."
        )
        if not better and len(rival := sound.drop(("baseline", "hardened"), errors="ignore")):
            answer += f" The best is {' '.join(rival.idxmin())}, with at least {percent(rival.min())}."
        yield (
            f"At {where}, adversarial training with max-softmax leaves at least {percent(reference)} of images wrong "
            f"and unflagged. {answer}"
        )


# Title, method, findings, and the tables that the page shows.
STUDIES = {
    "label-flip": (
        "Uncertainty after flipping training labels",
        "Each method is trained from the same weights with and without flipped labels. Uncertainty is measured on "
        "clean test images: one minus the confidence, or CUSP's MSE. A control is trained with about as many flips in "
        "the other classes, so it shares whatever noisy labels do everywhere. AUROC and p (one-sided) compare the same "
        "images under the flipped model and the control. That p allows for how much each class's uncertainty differs "
        "between two seeds with no flips; over seeds, the largest is given.",
        _label_flip,
        {"rises": "Rise in uncertainty", "finding": "Finding the flipped training labels"},
    ),
    "ood": (
        "Telling unfamiliar images from familiar ones",
        "AUROC with unfamiliar test images as positives: another data set if one was given, else classes held out "
        "of training "
        "at random. The comparison scores are computed on the baseline, or on your model, and fitted on training "
        "images only.",
        _ood,
        {"ood": "AUROC for each score"},
    ),
    "failure": (
        "Finding wrong predictions",
        "Each score ranks the model's own test predictions. AUPRC-error rises with the error rate, so read it "
        "beside the "
        "accuracy. For the false-positive rate at 85% TPR, right predictions are the positives. AURC is the area "
        "under the "
        "risk-coverage curve; lower is better. Curves and histograms are from the first seed.",
        _failure,
        {"failure": "Misclassification detection", "leads": "Differences in AUROC, with 95% intervals"},
    ),
    "corruption": (
        "Uncertainty under noise, erasure and rotation",
        "Each test image is damaged in seven growing steps. The rank correlation is Spearman's between step and "
        "score, taken "
        "for each image and averaged. The curves show how well each score tells damaged images from clean ones.",
        _corruption,
        {"following": "Rank correlation between damage and uncertainty"},
    ),
    "hardening": (
        "Adversarial training, with and without uncertainty",
        "Each method is trained plain, hardened (to stay right under PGD) and dissolving (to become uncertain "
        "under PGD), then "
        "meets the worst-case and adaptive attacks. Each is compared with the hardened baseline on the same images by "
        "McNemar's exact test, Holm-corrected.",
        _hardening,
        {"hardening": "Results"},
    ),
}


def conclude_study(study: Study) -> None:
    record = study.record
    record.title, record.method, sentences, record.shown_tables = STUDIES[record.experiment]
    found = [
        Finding("no-conclusion", "warning", f"No conclusion: {model} did not learn. {seen} {KINDS['at-chance'].advice}")
        for model, seen in record.failed_trainings.items()
    ] or [Finding(record.experiment, "info", sentence) for sentence in sentences(study)]
    for sweep in study.sweeps:
        found += [finding for finding in check_findings(sweep) if finding not in found and finding.id != "at-chance"]
    seeds = len(record.seeds["training"])
    noise = (
        "One seed speaks only of these networks, and not of their methods; add --seeds 3."
        if seeds == 1
        else f"Figures are means ± standard deviations over {seeds} seeds."
    )
    given = "; ".join(f"{name} is {source}" for name, source in record.given_models.items())
    found.append(Finding("models", "info", f"{given}.") if given else Finding("seeds", "info", noise))
    if record.data.notes:
        found.append(Finding("inputs", "info", f"{record.data.name}: {' '.join(record.data.notes)}"))
    if record.data.is_sample:
        found.append(Finding("quick-setting", "info", QUICK_SETTING))
    record.findings, record.tables = found, list(study.results)
