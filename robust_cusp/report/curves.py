"""Accuracy and detection against epsilon."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes

from robust_cusp.attacks.registry import EIGHT_BIT, REVIEW_ATTACKS, WORST_CASE
from robust_cusp.evaluation.results import Sweep
from robust_cusp.evaluation.seeds import SeedSweep
from robust_cusp.evaluation.settings import each_limit
from robust_cusp.evaluation.verdicts import accuracy_doubts
from robust_cusp.report import style
from robust_cusp.report.style import CaptionedFigure
from robust_cusp.report.tables import shown_epsilons
from robust_cusp.report.wording import eps_text, measure_of

Gates = Iterable[tuple[float, float | None]]
_OVER_SEEDS = " Each seed is a faint line behind the mean."
GATE_LINE: dict[str, Any] = {"color": "#b3261e", "linestyle": (0, (4, 2)), "linewidth": 1.4}
GATE_MARK: dict[str, Any] = {
    "color": "#b3261e",
    "linestyle": "",
    "marker": "_",
    "markersize": 20,
    "markeredgewidth": 2.5,
}
_DIFFERENCE_COLUMNS = {"": "difference", "_low": "low", "_high": "high"}


def line(axes: Axes, rows: pd.DataFrame, column: str, colour: str, band: bool = False, **look: Any) -> None:
    look = {"marker": "o" if len(rows) <= 20 else None, "markersize": 4} | look
    if rows[column].notna().any():
        sns.lineplot(x=rows["eps"].to_numpy(), y=rows[column].to_numpy(), color=colour, ax=axes, errorbar=None, **look)
    if band and len(rows) > 1:
        axes.fill_between(
            rows["eps"], rows[f"{column}_low"], rows[f"{column}_high"], color=colour, alpha=0.18, linewidth=0
        )
    elif band:
        axes.vlines(rows["eps"], rows[f"{column}_low"], rows[f"{column}_high"], color=colour, alpha=0.5)


def attacks_of(sweep: Sweep) -> list[str]:
    """In a review, only those that the user added: its own have the one curve of `overview_figure`."""
    hidden = ("clean", *(*REVIEW_ATTACKS, EIGHT_BIT) * sweep.settings.review)
    return [attack for attack in sweep.accuracy["attack"].unique() if attack not in hidden]


def _several(sweep: Sweep) -> Sequence[Sweep]:
    return sweep.trainings if len(sweep.trainings) > 1 else ()


def _faint(axes: Axes, rows: pd.DataFrame, column: str, colour: str) -> None:
    axes.plot(rows["eps"], rows[column], color=colour, alpha=0.3, linewidth=0.6, marker="." if len(rows) == 1 else None)


def curves_of(sweep: Sweep) -> tuple[dict[str, pd.DataFrame], dict[str, Any], list[str], str, Gates]:
    """As `draw_curves` takes them."""
    return (
        {model: sweep.as_shown(sweep.curve(model)).reset_index() for model in sweep.models},
        {model: sweep.as_shown(sweep.clean_accuracy(model)) for model in sweep.models},
        [model for model in sweep.models if accuracy_doubts(sweep, model)],
        sweep.norm,
        each_limit(sweep.settings.max_target_rate if sweep.target else sweep.settings.fail_under),
    )


def overview_figure(sweep: Sweep) -> CaptionedFigure:
    return curves_figure(measure_of(sweep), *curves_of(sweep))


def curves_figure(measure: str, *curves: Any) -> CaptionedFigure:
    figure, ((axes,),) = style.grid(1, 1, width=4.4, height=2.35)
    style.legend(figure, draw_curves(axes, *curves))
    axes.set_ylabel(measure)
    return CaptionedFigure(figure, f"{measure} under all attacks together", "Bands are 95% intervals.")


def draw_curves(
    axes: Axes,
    curves: dict[str, pd.DataFrame],
    clean: dict[str, Any],
    doubted: Collection[str],
    norm: str,
    gates: Gates,
) -> dict[str, dict[str, Any]]:
    """A curve for each model, and each gate as a line or, at its own epsilon, a mark. Returns the legend's entries."""
    epsilons, entries = list(next(iter(curves.values()))["eps"]), dict[str, dict[str, Any]]()
    is_geometric = style.is_geometric(epsilons) and epsilons[-1] > 10 * epsilons[0]
    from_zero = not is_geometric and epsilons[0] > 0
    for model, colour in style.colours(curves).items():
        look = {"linestyle": "--" if model in doubted else "-"}
        start = pd.DataFrame([dict(clean[model]) | {"eps": 0.0}] * from_zero)
        line(axes, pd.concat([start, curves[model]]), "accuracy", colour, band=True, **look)
        if is_geometric:
            axes.axhline(clean[model]["accuracy"], color=colour, linewidth=0.8, linestyle=":")
        entries["inconclusive: " * (model in doubted) + model] = {"color": colour, "marker": "o"} | look
    if is_geometric:
        entries["on clean images"] = {"color": style.GREY, "linestyle": ":"}
    for limit, eps in gates:
        if eps is None:
            axes.axhline(limit, **GATE_LINE)
        elif eps or not is_geometric:  # a logarithmic axis has no 0
            axes.plot([eps], [limit], **GATE_MARK, zorder=5)
        entries.setdefault("gate", GATE_LINE if eps is None else GATE_MARK)
    style.eps_axis(axes, [0.0] * from_zero + epsilons, norm)
    style.share_axis(axes, "")
    return entries


def accuracy_figure(sweep: Sweep) -> CaptionedFigure:
    table, colours, attacks = sweep.as_shown(sweep.accuracy), style.colours(sweep.models), attacks_of(sweep)
    epsilons = list(sweep.settings.eps)
    from_zero = not style.is_geometric(epsilons) and epsilons[0] > 0
    figure, panels = style.wrapped_grid(len(attacks), sharey=True)
    for axes, attack in zip(panels, attacks, strict=True):
        for model, colour in colours.items():
            own = table[table["model"] == model]
            if (own["attack"] == attack).any():
                drawn = [attack, "clean"] if from_zero else [attack]
                for each in (one.accuracy for one in _several(sweep)):
                    _faint(axes, each[(each["model"] == model) & each["attack"].isin(drawn)], "accuracy", colour)
                line(axes, own[own["attack"].isin(drawn)], "accuracy", colour, band=True)
                axes.axhline(own["accuracy"].iloc[0], color=colour, linewidth=0.8, linestyle=":")
        axes.set_title(attack)
        style.eps_axis(axes, [0.0] * from_zero + epsilons, table.loc[table["attack"] == attack, "norm"].iloc[0])
        style.share_axis(axes, measure_of(sweep))
    doubted = [model for model in colours if accuracy_doubts(sweep, model)]
    entries: dict[str, dict[str, Any]] = {
        "inconclusive: " * (model in doubted) + model: {"color": colour, "marker": "o"}
        for model, colour in colours.items()
    }
    style.legend(figure, entries | {"on clean images": {"color": style.GREY, "linestyle": ":"}})
    caption = "Bands are 95% intervals."
    caption += " An image that is wrong when clean counts as wrong under every attack." * (not sweep.target)
    caption += _OVER_SEEDS * bool(_several(sweep))
    if doubted:
        caption += " The true curve of an inconclusive model may be far worse."
    if table["norm"].nunique() > 1:
        caption += " An L2 epsilon allows far less change than the same L∞ epsilon, so compare panels of one norm only."
    return CaptionedFigure(figure, f"{measure_of(sweep)} under each attack", caption)


def detection_figure(sweep: Sweep) -> CaptionedFigure | None:
    table, colours = sweep.alarms, style.colours(sweep.models)
    attacks = list(table["attack"].unique())[-5:]
    if not attacks:
        return None
    shown = {model: (record.targets or [record.own_score]) for model, record in sweep.models.items()}
    entries = {
        f"{model}: {score}": {"color": colours[model], "linestyle": style.DASHES[rank % len(style.DASHES)]}
        for model, scores in shown.items()
        for rank, score in enumerate(scores)
    }
    figure, panels = style.grid(3, len(attacks), height=1.9, sharey="row")
    measures = {
        "auroc": "Detection AUROC",
        "tpr_at_5fpr": "Caught at 5%\nfalse alarms",
        "undetected_error": "Wrong and unflagged",
    }
    for column, attack in zip(panels.T, attacks, strict=True):
        rows = table[table["attack"] == attack]
        for axes, (measure, label) in zip(column, measures.items(), strict=True):
            for (model, score), own in rows.groupby(["model", "score"], sort=False):
                if look := entries.get(f"{model}: {score}"):
                    for each in (one.alarms for one in _several(sweep)):
                        is_own = (each["model"] == model) & (each["attack"] == attack) & (each["score"] == score)
                        _faint(axes, each[is_own], measure, colours[model])
                    line(axes, own, measure, colours[model], band=measure != "auroc", linestyle=look["linestyle"])
            style.eps_axis(axes, sweep.settings.eps, rows["norm"].iloc[0])
            if measure == "auroc":
                axes.set(ylim=(-0.03, 1.03), ylabel=label, title=attack)
                style.chance_line(axes)
            else:
                style.share_axis(axes, label)
            axes.label_outer()
    style.legend(figure, entries)
    caption = (
        "How well each model's own score tells successful attacks from clean images. Below the chance line, attacked "
        "images look less suspicious than clean ones. Only the adaptive attack tries to avoid the score."
    )
    return CaptionedFigure(figure, "Detection under attack", caption + _OVER_SEEDS * bool(_several(sweep)))


def difference_figure(sweep: SeedSweep) -> CaptionedFigure | None:
    if (table := sweep.methods).empty:
        return None
    table, reference = table[(table["measure"] == "accuracy") & (table["attack"] != "clean")], next(iter(sweep.models))
    table = table.assign(**{f"points{end}": 100 * table[column] for end, column in _DIFFERENCE_COLUMNS.items()})
    each, colours = sweep.each_seeds("comparison"), style.colours(sweep.models)
    each = each.assign(points=100 * each["accuracy_difference"])
    figure, panels = style.wrapped_grid(table["attack"].nunique(), most=5, sharey=True)
    for axes, (attack, rows) in zip(panels, table.groupby("attack", sort=False), strict=True):
        axes.axhline(0, color="black", linewidth=0.8)
        for (model, _), own in each[each["attack"] == attack].groupby(["model", "seed"]):
            _faint(axes, own, "points", colours[model])
        for model, own in rows.groupby("model", sort=False):
            line(axes, own, "points", colours[model], band=True)
        axes.set(title=attack, ylabel="Difference in accuracy, points")
        style.eps_axis(axes, sweep.settings.eps, rows["norm"].iloc[0])
    entries = {
        f"{model} minus {reference}": {"color": colours[model], "marker": "o"} for model in table["model"].unique()
    }
    style.legend(figure, entries)
    caption = "Bands are 95% intervals over seeds and images, for all of a panel's epsilons together."
    return CaptionedFigure(figure, f"Each method minus {reference}", caption + _OVER_SEEDS)


def queries_figure(sweep: Sweep) -> CaptionedFigure | None:
    if (table := sweep.by_queries).empty:
        return None
    table = sweep.as_shown(table)
    searches, epsilons = list(table.groupby(["model", "attack"], sort=False)), shown_epsilons(sweep, 5)
    shades = dict(zip(epsilons, sns.color_palette("crest", len(epsilons)).as_hex(), strict=True))
    figure, panels = style.wrapped_grid(len(searches), sharey=True)
    for axes, ((model, attack), rows) in zip(panels, searches, strict=True):
        has_weights = attack != WORST_CASE and WORST_CASE in sweep.models[model].attacks
        for eps, shade in shades.items():
            curve = rows[rows["eps"] == eps]
            axes.plot(curve["queries"], curve["accuracy"], color=shade, marker="o", markersize=3)
            if has_weights:
                with_weights = sweep.as_shown(sweep.curve(model)).loc[eps, "accuracy"]
                axes.axhline(with_weights, color=shade, linewidth=0.9, linestyle=":")
        search = f"{sweep.models[model].access} only" if attack == WORST_CASE else attack.replace("-", " ")
        axes.set(
            xscale="log",
            xlabel="Queries an image, on average",
            title=style.text(f"{model}: " * (len(sweep.models) > 1) + search),
        )
        style.share_axis(axes, measure_of(sweep))
    entries: dict[str, dict[str, Any]] = {eps_text(sweep.norm, eps): {"color": shade} for eps, shade in shades.items()}
    if has_weights:
        entries["with the weights"] = {"color": style.GREY, "linestyle": ":"}
    style.legend(figure, entries)
    caption = "A curve that has not levelled off at its end would go further with more queries."
    return CaptionedFigure(figure, f"{measure_of(sweep)} against queries", caption)
