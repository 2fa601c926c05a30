"""Two runs side by side, in words, tables and figures."""

import math
from collections.abc import Iterator
from typing import Any

import pandas as pd

from robust_cusp.evaluation.records import ComparisonRecord, Finding
from robust_cusp.evaluation.releases import Pair
from robust_cusp.evaluation.results import Comparison
from robust_cusp.evaluation.settings import Limits, each_limit
from robust_cusp.evaluation.verdicts import Gate
from robust_cusp.report import curves, style
from robust_cusp.report.brief import Brief
from robust_cusp.report.gates import TOO_FEW_IMAGES, copies_findings, gate_finding, gate_record, plain_heading
from robust_cusp.report.overview import KeyFigure, Overview
from robust_cusp.report.steps import Step, more_images
from robust_cusp.report.style import CaptionedFigure
from robust_cusp.report.tables import Table
from robust_cusp.report.wording import eps_in_words, percent
from robust_cusp.threats.epsilon import format_eps

_MOST_ROWS = 12
_UNDER_ATTACK = {
    (False, False): "does not clearly differ from {} under attack",
    (False, True): "is more accurate than {} under attack",
    (True, False): "is less accurate than {} under attack",
    (True, True): "is less accurate than {} under some attacks, and more under others",
}
# A limit must lie above the measured drop for a sample to clear it.
_ROOM_FOR_CHANCE = 1.5
_WHEN_CLEAN = {"better": " It is more accurate on clean images.", "worse": " It is less accurate on clean images."}


def comparison_findings(pairs: list[Pair], gates: list[Gate]) -> list[Finding]:
    found = [gate_finding(gate_record(gate)) for gate in gates]
    for pair in pairs:
        for side, (check, *_) in ((side, doubts) for side, doubts in pair.doubts.items() if doubts):
            message = f"The {side} run of {pair.model} is inconclusive. {str(check.seen).rstrip('.')}. {check.advice}"
            found.append(Finding(check.id, "warning", message.strip()))
        found += [Finding(check.id, "warning", f"{check.seen} {check.advice}") for check in pair.limitations]
        found += copies_findings(pair.new.record.data) or copies_findings(pair.old.record.data)
        if (record := pair.new.models[pair.model]).queries and pair.new.settings.follows_gradients:
            limit = f"within {pair.new.settings.query_limit:,} queries an image"
            message = f"{pair.model} was attacked through its {record.access} alone, {limit}."
            found.append(Finding("black-box", "warning", f"{message} An attacker with the weights would do far more."))
        if record.target is not None:
            name = record.class_name(record.target)
            message = f"Under attack, accuracy here is the share of images that were not turned into {name}."
            found.append(Finding("target", "warning", message))
    old, new = (run.record.versions["robust-cusp"] for run in (pairs[0].old, pairs[0].new))
    if old != new:
        message = f"robust-cusp {old} made the old run and {new} the new, so their attacks differ a little too."
        found.append(Finding("other-release", "warning", message))
    if 1 in (pairs[0].old.record.format_version, pairs[0].new.record.format_version):
        message = "robust-cusp 0.2.0 missed some masked gradients. Repeat its run before you rely on a good result."
        found.append(Finding("earlier-release", "warning", message))
    return list(dict.fromkeys(found))


def _curves(comparison: Comparison) -> Iterator[tuple[str, pd.DataFrame]]:
    for model, rows in comparison.results["difference"].groupby("model", sort=False):
        yield model, rows.set_index("eps")


def _points(value: float) -> str:
    return "–" if math.isnan(value) else f"{100 * value:+.1f}"


def _nearest(curve: pd.DataFrame, eps: float) -> pd.Series:
    """A CSV file's numbers may differ in their last digit."""
    return curve.iloc[abs(curve.index - eps).argmin()]


def _change(label: str, row: pd.Series) -> KeyFigure:
    note = f"from {percent(row['old_accuracy'])} to {percent(row['new_accuracy'])}"
    note += f" ({_points(row['low'])} to {_points(row['high'])})" * (not math.isnan(row["low"]))
    return KeyFigure(label, f"{_points(row['difference'])} points", note)


def comparison_brief(comparison: Comparison) -> Brief:
    record, sentences, figures = comparison.record, [], {}
    is_one = len(record.leading_eps) == 1
    for model, curve in _curves(comparison):
        verdicts, row = set(curve["verdict"].iloc[1:]), _nearest(curve, eps := record.leading_eps[model])
        old = curve["old_model"].iloc[0]
        new, old = (f"The new {model}", "the old") if old == model else (model, old)
        if {f"old: {model}", f"new: {model}"} & set(record.doubted):
            sentences.append(f"{new} cannot be set against {old}: the attacks may not have worked.")
        else:
            said = _UNDER_ATTACK["worse" in verdicts, "better" in verdicts].format(old)
            sentences.append(f"{new} {said}.{_WHEN_CLEAN.get(curve['verdict'].iloc[0], '')}")
        at, attacked = f"at ε = {format_eps(eps)}", _change("Under attack", row)
        figures[model] = [
            _change("Clean accuracy", curve.iloc[0]),
            KeyFigure(
                f"Under attack {at}" if is_one else attacked.label,
                attacked.value,
                f"{at}, " * (not is_one) + attacked.note,
            ),
            KeyFigure("Images that got worse there", f"{row['worse']:,}", f"and {row['better']:,} got better"),
        ]
    if record.status == "inconclusive" and any(TOO_FEW_IMAGES in gate.reasons for gate in record.gates):
        sentences.append("The images are too few for a pass.")
    if is_one:
        sentences.append(f"The attacker may {eps_in_words(record.settings.norm, eps)}.")
    overview = Overview(plain_heading(record), record.status, sentences, figures, list(_next_steps(record)))
    return Brief(overview, record.findings, [_difference_table(comparison), classes_table(comparison, most=5)])


def _next_steps(record: ComparisonRecord) -> Iterator[Step]:
    if record.status == "ungated":
        yield Step("To make this a gate, add the drop that you would accept, such as --max-drop 0.02.")
    if failed := [gate for gate in record.gates if gate.status == "fail"]:
        yield Step("Hold the release back, and look at the classes and images that got worse.")
    if losses := [gate.value for gate in failed if gate.eps == 0 and not gate.is_at_one_eps]:
        loss = max(losses)
        yield Step(
            f"Clean accuracy fell by {100 * loss:.1f} points. To accept that, add a limit for clean images above it, "
            f"such as --max-drop {min(1, math.ceil(100 * _ROOM_FOR_CHANCE * loss) / 100):g}@0."
        )
    if record.doubted:
        yield Step("Repeat the run that is in doubt, once its cause is mended.")
    is_sampled = (record.settings.samples or math.inf) < (record.data.available or 0)
    yield from more_images(record.gates, is_sampled)


def _joined(title: str, header: list[str], rows: list[list[str]], comparison: Comparison, words: int) -> Table:
    """Each row starts with its model, which is shown only if there are several."""
    skipped = int(len(comparison.record.leading_eps) == 1)
    return Table(title, ["Model", *header][skipped:], [row[skipped:] for row in rows], words + 1 - skipped)


def _difference_table(comparison: Comparison) -> Table:
    rows = [
        [
            *(model, format_eps(eps) if eps else "clean", percent(row["old_accuracy"]), percent(row["new_accuracy"])),
            *(_points(row["difference"]), f"{_points(row['low'])} to {_points(row['high'])}"),
        ]
        for model, curve in _curves(comparison)
        for eps, row in pd.concat(
            [curve.iloc[:1], curve.iloc[:0:-1].iloc[:: 1 + len(curve) // _MOST_ROWS].iloc[::-1]]
        ).iterrows()
    ]
    return _joined("Accuracy", ["ε", "Old", "New", "Points", "95% interval"], rows, comparison, 1)


def classes_table(comparison: Comparison, most: int) -> Table:
    table = comparison.results["classes"]
    rows = [
        [
            row.model,
            row.class_name,
            format_eps(row.eps),
            str(row.n),
            percent(row.old_accuracy),
            percent(row.new_accuracy),
        ]
        for row in table[table["difference"] < 0].sort_values("difference", kind="stable").head(most).itertuples()
    ]
    return _joined("Classes that got worse", ["Class", "ε", "Images", "Old", "New"], rows, comparison, 1)


def _images_table(comparison: Comparison) -> Table:
    def breaks(eps: float) -> str:
        return "survived" if math.isnan(eps) else f"broke at {format_eps(eps)}" if eps else "wrong when clean"

    table = comparison.results["worse_images"]
    rows = [
        [
            *(row["model"], str(row["index"]), row["source_file"], row["label_name"]),
            *(breaks(row["old_breaking_eps"]), breaks(row["new_breaking_eps"]), row["new_prediction"]),
        ]
        for row in table.head(_MOST_ROWS).to_dict("records")
    ]
    title = f"Images that a smaller change now breaks: {len(rows)} of the {len(table):,} in worse_images.csv"
    return _joined(title, ["Index", "Source", "Class", "Old", "New", "Now called"], rows, comparison, 6)


def comparison_context(comparison: Comparison) -> dict[str, Any]:
    return {
        "accuracy": _difference_table(comparison),
        "classes": classes_table(comparison, most=7),
        "images": _images_table(comparison),
    }


def _gated_rows(curve: pd.DataFrame, named: float | None, limits: Limits | None) -> list[pd.Series]:
    """The epsilons at which a limit is drawn."""
    if named is not None:
        return [_nearest(curve, named)]
    replaced = {_nearest(curve, eps).name for _, eps in each_limit(limits) if eps is not None}
    return [row for eps, row in curve.iterrows() if eps not in replaced]


def comparison_figures(comparison: Comparison) -> dict[str, CaptionedFigure]:
    record, both, clean, doubted = comparison.record, {}, {}, []
    for model, curve in _curves(comparison):
        for side, name in (("old", curve["old_model"].iloc[0]), ("new", model)):
            own = curve.filter(like=f"{side}_accuracy").rename(columns=lambda column: column.partition("_")[2])
            both[label := f"{side}: {name}"], clean[label] = own.iloc[min(1, len(own) - 1) :].reset_index(), own.iloc[0]
            doubted += [label] * (f"{side}: {model}" in record.doubted)
    limits = each_limit(record.max_drop)
    floors = [
        (row["old_accuracy"] - limit, float(row.name))
        for limit, named in limits
        for _, curve in _curves(comparison)
        for row in _gated_rows(curve, named, record.max_drop)
    ]
    difference, ((axes,),) = style.grid(1, 1, width=4.4)
    axes.axhline(0, color="black", linewidth=0.8)
    colours = style.colours(record.leading_eps)
    for model, curve in _curves(comparison):
        points = (100 * curve[["difference", "low", "high"]]).set_axis(["points", "points_low", "points_high"], axis=1)
        curves.line(axes, points.reset_index(), "points", colours[model], band=True)
    style.eps_axis(axes, list(curve.index), record.settings.norm)
    axes.set_ylabel("New minus old, points")
    if len(colours) > 1:
        style.legend(difference, {model: {"color": colour, "marker": "o"} for model, colour in colours.items()})
    caption = "On the same images. The band is a 95% interval, for all epsilons together."
    return {
        "accuracy": curves.curves_figure("Accuracy", both, clean, doubted, record.settings.norm, floors),
        "difference": CaptionedFigure(difference, "The difference in accuracy", caption),
    }
