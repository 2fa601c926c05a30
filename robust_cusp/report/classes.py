"""Which classes fall first, and what they turn into."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from robust_cusp.evaluation.results import Sweep, is_wrong, with_interval
from robust_cusp.report import style, wording
from robust_cusp.report.style import CaptionedFigure
from robust_cusp.report.tables import Table
from robust_cusp.report.wording import eps_text, percent

_SHOWN = 10


@dataclass(frozen=True)
class WeakClasses:
    eps: float
    table: pd.DataFrame


def weakest_classes(sweep: Sweep, model: str) -> WeakClasses:
    """At the epsilon that leaves closest to half of the clean accuracy, where classes differ most."""
    clean, names = sweep.clean[model], sweep.models[model].class_names
    curve = sweep.curve(model).reset_index().iloc[::-1]
    eps = float(curve.loc[(curve["accuracy"] - (~is_wrong(clean)).mean() / 2).abs().idxmin(), "eps"])
    table = []
    for label, rows in sweep.breaks_of(model).groupby("label"):
        became = rows.loc[(rows["breaking_eps"] > 0) & (rows["breaking_eps"] <= eps), "prediction"].value_counts()
        table.append(
            {"name": names[label], "label": label, "n": len(rows), "clean": float((rows["breaking_eps"] != 0).mean())}
            | with_interval("accuracy", ~(rows["breaking_eps"] <= eps), sweep.distinct_among(rows.index))
            | {
                "becomes": ", ".join(
                    f"{sweep.models[model].class_name(other)} ({count})" for other, count in became.head(3).items()
                )
            }
        )
    return WeakClasses(eps, pd.DataFrame(table).sort_values(["accuracy", "accuracy_high"], kind="stable").head(_SHOWN))


def classes_table(sweep: Sweep, model: str) -> Table:
    weak = weakest_classes(sweep, model)
    if sweep.target:
        rates = sweep.as_shown(weak.table).to_dict("records")
        rows = [[row["name"], str(row["n"]), wording.with_interval(row, "accuracy")] for row in rates]
        title = f"The classes that {model} most often calls {sweep.target} at {eps_text(sweep.norm, weak.eps)}"
        return Table(title, ["Class", "Images", "Target rate"], rows)
    rows = [
        [row["name"], row["becomes"], str(row["n"]), percent(row["clean"]), wording.with_interval(row, "accuracy")]
        for row in weak.table.to_dict("records")
    ]
    title = f"The weakest classes of {model} at {eps_text(sweep.norm, weak.eps)}"
    return Table(title, ["Class", "Most often becomes", "Images", "Clean", "Under attack"], rows, 2)


def classes_figure(sweep: Sweep) -> CaptionedFigure:
    colours = style.colours(sweep.models)
    figure, panels = style.wrapped_grid(len(colours), most=3, width=3.8, height=2.8)
    for axes, (model, colour) in zip(panels, colours.items(), strict=True):
        weak = weakest_classes(sweep, model)
        table, places = weak.table, np.arange(len(weak.table))
        axes.barh(places, table["clean"], color="#dddddd")
        spread = [table["accuracy"] - table["accuracy_low"], table["accuracy_high"] - table["accuracy"]]
        axes.barh(
            places, table["accuracy"], color=colour, xerr=spread, error_kw={"linewidth": 0.8, "ecolor": style.GREY}
        )
        axes.set_yticks(places, [style.class_text(row.name, row.label, 20) for row in table.itertuples()])
        axes.set(xlim=(0, 1), xlabel=f"Accuracy at {eps_text(sweep.norm, weak.eps)}", title=style.text(model))
        axes.xaxis.set_major_formatter(style.PercentFormatter(1))
        axes.invert_yaxis()
        axes.grid(False, axis="y")
    return CaptionedFigure(
        figure,
        "The weakest classes",
        "Accuracy under all attacks together, with 95% intervals. Grey is clean accuracy.",
    )
