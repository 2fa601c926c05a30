"""The experiments' figures."""

from typing import Any

import numpy as np
import pandas as pd

from robust_cusp.evaluation.results import Study
from robust_cusp.report import style
from robust_cusp.report.style import CaptionedFigure

_MOST_CLASSES = 20
_AMOUNTS = {"noise": "Standard deviation of the noise", "erasure": "Share erased", "rotation": "Degrees of rotation"}


def _looks(table: pd.DataFrame, column: str) -> dict[str, dict[str, Any]]:
    """A model's colour, with a dash pattern for each of its lines."""
    colours = style.colours(table["model"].unique())
    return {
        name: {"color": colours[model], "linestyle": style.DASHES[rank % len(style.DASHES)]}
        for model, rows in table.groupby("model", sort=False)
        for rank, name in enumerate(rows[column].unique())
    }


def _label_flip(study: Study) -> dict[str, CaptionedFigure]:
    table = study.results["classes"]
    colours, top = style.colours(table["model"].unique()), table["rate"].max()
    figure, panels = style.wrapped_grid(len(colours), width=3.3, height=3.3, sharey=True)
    roles = (
        table.drop_duplicates("class_name").set_index("class_name")["role"].sort_values(kind="stable")[:_MOST_CLASSES]
    )
    labels = list(table["class_name"].unique())
    for axes, (model, colour) in zip(panels, colours.items(), strict=True):
        own = table[table["model"] == model]
        means = own.pivot_table("uncertainty", "class_name", "rate").loc[roles.index]
        for offset, rate, shade in ((-0.2, 0.0, "#bbbbbb"), (0.2, top, colour)):
            axes.barh(np.arange(len(roles)) + offset, means[rate], height=0.4, color=shade)
        axes.set_yticks(
            range(len(roles)),
            [
                style.class_text(name, labels.index(name), 16) + ("" if role == "other" else f" ({role})")
                for name, role in roles.items()
            ],
        )
        axes.set(title=model, xlabel=f"Mean uncertainty ({own['score'].iloc[0]})", ylim=(len(roles) - 0.5, -0.5))
        axes.grid(False, axis="y")
    entries = {f"{model}, {top:.0%} flipped": {"color": colour, "linewidth": 6} for model, colour in colours.items()}
    style.legend(figure, {"no flips": {"color": "#bbbbbb", "linewidth": 6}} | entries)
    pairs = "; ".join(f"{source} to {target}" for source, target in study.record.pairs)
    figures = {
        "classes": CaptionedFigure(figure, "Each class's uncertainty on clean test images", f"Flipped: {pairs}.")
    }
    if table["rate"].nunique() > 2:
        figure, panels = style.wrapped_grid(len(colours))
        dashes = dict(zip(("flipped from", "flipped to", "other"), style.DASHES, strict=False))
        for axes, (model, colour) in zip(panels, colours.items(), strict=True):
            for role, means in table[table["model"] == model].pivot_table("uncertainty", "rate", "role").items():
                axes.plot(means, color=colour, linestyle=dashes[role], marker="o", markersize=4)
            axes.set(title=model, xlabel="Share of labels flipped", ylabel="Mean uncertainty")
        style.legend(figure, {role: {"color": style.GREY, "linestyle": dash} for role, dash in dashes.items()})
        figures["rates"] = CaptionedFigure(
            figure, "Uncertainty against the share flipped", "Means over the classes in each role."
        )
    return figures


def _ood(study: Study) -> dict[str, CaptionedFigure]:
    table = study.results["ood"].sort_values("auroc", na_position="first")
    colours, places = style.colours(study.results["ood"]["model"].unique()), np.arange(len(table))
    figure, ((axes,),) = style.grid(1, 1, width=6, height=0.6 + 0.2 * len(table))
    axes.barh(
        places,
        table["auroc"],
        xerr=table["auroc_sd"].fillna(0),
        color=table["model"].map(colours),
        error_kw={"linewidth": 0.8},
    )
    axes.axvline(0.5, color=style.GREY, linewidth=0.8, linestyle=(0, (2, 2)))
    axes.set_yticks(
        places,
        [style.text(row.score + ("" if row.patterns == "none" else f", {row.patterns}")) for row in table.itertuples()],
    )
    axes.set(xlim=(0, 1), xlabel="AUROC (the dashed line is chance)")
    axes.grid(False, axis="y")
    style.legend(figure, {model: {"color": colour, "linewidth": 6} for model, colour in colours.items()})
    held_out = "; ".join(", ".join(names) for names in study.record.held_out_classes.values())
    return {"ood": CaptionedFigure(figure, "Unfamiliar images", f"Unfamiliar: {study.record.other_data or held_out}.")}


def _failure(study: Study) -> dict[str, CaptionedFigure]:
    curves = study.results["curves"]
    looks = _looks(curves, "detector")
    figure, panels = style.wrapped_grid(3, width=3.2, height=3.1)
    views = {
        "ROC": ("false_alarms", "errors_caught"),
        "Precision and recall": ("errors_caught", "precision"),
        "Risk and coverage": ("coverage", "risk"),
    }
    for axes, (title, (across, up)) in zip(panels, views.items(), strict=True):
        for name, rows in curves.groupby("detector", sort=False):
            axes.plot(rows[across], rows[up], linewidth=1.1, **looks[name])
        axes.set(title=title, xlabel=across.replace("_", " ").capitalize(), ylabel=up.replace("_", " ").capitalize())
    style.legend(figure, looks)
    figures = {
        "curves": CaptionedFigure(
            figure, "Finding errors", "Risk is the error rate among the predictions that are not flagged."
        )
    }
    if (table := study.results.get("histograms")) is not None:
        colours = style.colours(curves["model"].unique())
        figure, panels = style.wrapped_grid(table["detector"].nunique(), most=3, width=3.0, height=2.0, sharey=True)
        for axes, (name, rows) in zip(panels, table.groupby("detector", sort=False), strict=True):
            edges = [*rows["confidence_from"], 1.0]
            axes.stairs(
                rows["right"] / max(1, rows["right"].sum()),
                edges,
                fill=True,
                color=colours[rows["model"].iloc[0]],
                alpha=0.5,
            )
            axes.stairs(rows["wrong"] / max(1, rows["wrong"].sum()), edges, color="black", linewidth=1.1)
            axes.set(
                title=style.text(name),
                xlabel="True class probability" if name.startswith("oracle") else "Confidence",
                ylabel="Share",
            )
        figures["confidence"] = CaptionedFigure(
            figure,
            "Confidence and true class probability",
            "Right predictions are filled; wrong ones are the black line.",
        )
    return figures


def _corruption(study: Study) -> dict[str, CaptionedFigure]:
    table = study.results["levels"]
    looks, kinds = _looks(table, "score"), list(table["corruption"].unique())
    figure, panels = style.grid(2, len(kinds), width=3.0, height=2.1, sharey="row", sharex="col")
    for (upper, lower), kind in zip(panels.T, kinds, strict=True):
        for score, rows in table[table["corruption"] == kind].groupby("score", sort=False):
            upper.plot(rows["level"], rows["auroc"], marker="o", markersize=3, **looks[score])
            lower.plot(rows["level"], rows["accuracy"], color=looks[score]["color"])
        upper.set(title=kind, ylabel="AUROC, damaged\nagainst clean")
        style.chance_line(upper)
        style.share_axis(lower, "Accuracy")
        lower.set_xlabel(_AMOUNTS[kind])
        for axes in (upper, lower):
            axes.label_outer()
    style.legend(figure, looks)
    strips, panels = style.grid(
        len(study.gallery), table["level"].groupby(table["corruption"]).nunique().max(), width=0.9, height=0.9
    )
    for row, key in zip(panels, sorted(study.gallery, key=lambda key: kinds.index(key.split("/")[0])), strict=True):
        kind, part = key.split("/")
        for axes, image, level in zip(
            row, study.gallery[key], table.loc[table["corruption"] == kind, "level"].unique(), strict=True
        ):
            style.picture(axes, image)
            axes.set_title(f"{level:.3g}" if part == "images" else "", fontsize=7, pad=2)
        row[0].set_ylabel(kind if part == "images" else "surrogate", fontsize=8)
    return {
        "corruption": CaptionedFigure(
            figure, "Uncertainty and accuracy against damage", "Each line has its model's colour."
        ),
        "strips": CaptionedFigure(
            strips, "One image under growing damage", "The first test image, with CUSP's surrogate where there is one."
        ),
    }


def _hardening(study: Study) -> dict[str, CaptionedFigure]:
    table = study.results["hardening"].assign(name=lambda rows: rows["model"] + " " + rows["training"])
    looks = _looks(table, "name")
    figure, panels = style.wrapped_grid(2, width=4.0, height=3.2)
    for axes, (column, label) in zip(
        panels,
        {"worst_case_accuracy": "Worst-case accuracy", "undetected_error": "Wrong and unflagged"}.items(),
        strict=True,
    ):
        for name, rows in table.groupby("name", sort=False):
            axes.errorbar(
                rows["eps"], rows[column], rows[f"{column}_sd"].fillna(0), marker="o", markersize=4, **looks[name]
            )
        axes.axvline(study.record.trained_eps, color=style.GREY, linewidth=0.8)
        style.eps_axis(axes, sorted(table["eps"].unique()), study.record.norm)
        style.share_axis(axes, label)
    style.legend(figure, looks)
    return {
        "hardening": CaptionedFigure(
            figure, "Plain, hardened and dissolving", "The grey line marks the epsilon used in training."
        )
    }


def study_figures(study: Study) -> dict[str, CaptionedFigure]:
    draw = {
        "label-flip": _label_flip,
        "ood": _ood,
        "failure": _failure,
        "corruption": _corruption,
        "hardening": _hardening,
    }
    return draw[study.record.experiment](study)
