"""Scores of clean and attacked images at one epsilon."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import seaborn as sns
from sklearn.metrics import roc_curve

from robust_cusp.attacks.registry import ADAPTIVE
from robust_cusp.evaluation.metrics import auroc
from robust_cusp.evaluation.results import Sweep
from robust_cusp.report import style
from robust_cusp.report.style import CaptionedFigure
from robust_cusp.report.wording import eps_text


@dataclass(frozen=True)
class Cell:
    model: str
    score: str
    attack: str
    title: str
    clean: np.ndarray
    attacked: np.ndarray
    threshold: float


def cells(sweep: Sweep) -> list[list[Cell]]:
    """For each attack shown, a cell for each model: its own score at the middle epsilon."""
    epsilons = sweep.settings.eps
    eps, available = epsilons[len(epsilons) // 2], list(sweep.alarms["attack"].unique())
    columns = []
    for attack in ([name for name in available if name != "fgm"] or available)[-4:]:
        column, norm = [], sweep.alarms.loc[sweep.alarms["attack"] == attack, "norm"].iloc[0]
        title = f"{attack}, {eps_text(norm, eps)}"
        for model, record in sweep.models.items():
            score, clean, rows = record.own_score, sweep.clean[model], sweep.rows(model, attack, eps)
            rows = rows[rows["target_score"] == score] if attack == ADAPTIVE else rows
            attacked, threshold = sweep.broken(model, rows)[score].to_numpy(), clean[f"{score}_threshold"].mean()
            column.append(Cell(model, score, attack, title, clean[score].to_numpy(), attacked, threshold))
        columns.append(column)
    return columns


def distributions_figure(sweep: Sweep, columns: list[list[Cell]]) -> CaptionedFigure:
    colours = style.colours(sweep.models)
    figure, panels = style.grid(len(colours), len(columns), width=3.1, height=1.9)
    for row, model_cells in zip(panels, zip(*columns, strict=True), strict=True):
        values = np.concatenate([model_cells[0].clean, *(cell.attacked for cell in model_cells)]).astype(float)
        logarithmic = values.min() > 0 and values.max() > 100 * np.median(values)
        scale = np.log10 if logarithmic else np.asarray
        low, high = np.quantile(scale(values), [0.002, 0.998])
        for axes, cell in zip(row, model_cells, strict=True):
            for scores, colour, filled in ((cell.clean, "#999999", True), (cell.attacked, colours[cell.model], False)):
                if len(scores):
                    look = {
                        "stat": "proportion",
                        "element": "step",
                        "fill": filled,
                        "color": colour,
                        "linewidth": 0 if filled else 1.5,
                    }
                    sns.histplot(
                        scale(scores).clip(low, high),
                        bins=np.linspace(low, max(high, low + 1e-6), 31).tolist(),
                        ax=axes,
                        **look,
                    )
            if np.isfinite(cell.threshold):
                axes.axvline(float(scale(cell.threshold)), color="black", linewidth=0.9, linestyle="--")
            name = f"log10 of {cell.score}" if logarithmic else cell.score
            axes.set(xlabel=f"{style.text(cell.model)}: {name}", ylabel="Share of images" if axes is row[0] else "")
    for axes, column in zip(panels[0], columns, strict=True):
        axes.set_title(column[0].title)
    entries: dict[str, dict[str, Any]] = {
        "clean": {"color": "#bbbbbb", "linewidth": 6},
        "alarm threshold": {"color": "black", "linestyle": "--"},
    }
    style.legend(figure, entries | {f"attacked {model}": {"color": colour} for model, colour in colours.items()})
    caption = "Successful attacks against all clean images. Only scores to the right of the threshold raise the alarm."
    return CaptionedFigure(figure, "Clean and attacked scores", caption)


def roc_figure(sweep: Sweep, columns: list[list[Cell]]) -> CaptionedFigure:
    colours = style.colours(sweep.models)
    figure, panels = style.wrapped_grid(len(columns), width=3.0, height=2.9, sharey=True)
    for axes, column in zip(panels, columns, strict=True):
        axes.plot([0, 1], [0, 1], color=style.GREY, linewidth=0.8, linestyle=(0, (2, 2)))
        for cell in column:
            if len(cell.attacked):
                is_attack = np.arange(len(cell.clean) + len(cell.attacked)) >= len(cell.clean)
                false_alarms, caught, _ = roc_curve(is_attack, np.concatenate([cell.clean, cell.attacked]))
                axes.plot(
                    false_alarms,
                    caught,
                    color=colours[cell.model],
                    label=f"AUROC {auroc(cell.attacked, cell.clean):.2f}",
                )
        if any(len(cell.attacked) for cell in column):
            axes.legend(loc="best", fontsize=7)
        axes.set(title=column[0].title, xlabel="False-alarm rate", ylabel="Share of attacks caught", aspect="equal")
    entries = {f"{cell.model}: {cell.score}": {"color": colours[cell.model]} for cell in columns[0]}
    style.legend(figure, entries | {"chance": {"color": style.GREY, "linestyle": (0, (2, 2))}})
    return CaptionedFigure(figure, "ROC curves", "Every possible threshold for each model's own score.")
