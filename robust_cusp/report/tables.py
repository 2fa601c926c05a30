"""The compact tables that the terminal, the page and the Markdown summary share."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd

from robust_cusp.attacks.registry import ADAPTIVE, EIGHT_BIT
from robust_cusp.evaluation.results import Sweep
from robust_cusp.report.wording import decimal, measure_of, percent, with_interval
from robust_cusp.threats.epsilon import format_eps
from robust_cusp.threats.registry import THREATS


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    text_columns: int = 1
    """The first columns are words; the rest are numbers."""


def _by_model(sweep: Sweep, title: str, header: list[str], rows: list[list[str]], text_columns: int = 1) -> Table:
    """A table whose first column names the model, unless there is only one."""
    if len(sweep.models) > 1:
        return Table(title, header, rows, text_columns)
    return Table(title, header[1:], [row[1:] for row in rows], text_columns - 1)


def shown_epsilons(sweep: Sweep, most: int) -> list[float]:
    epsilons = sweep.settings.eps
    return [epsilons[pick] for pick in np.unique(np.linspace(0, len(epsilons) - 1, most).round().astype(int))]


def accuracy_table(sweep: Sweep, most: int = 8) -> Table:
    epsilons, rows = shown_epsilons(sweep, most), []
    for model, own in sweep.as_shown(sweep.accuracy).groupby("model", sort=False):
        for (attack, norm), curve in own.iloc[1:].groupby(["attack", "norm"], sort=False):
            values = curve.set_index("eps")["accuracy"]
            rows.append(
                [
                    model,
                    f"{attack} ({THREATS[norm].symbol})",
                    percent(own["accuracy"].iloc[0]),
                    *(percent(values[eps]) for eps in epsilons),
                ]
            )
    return _by_model(
        sweep, f"{measure_of(sweep)} by epsilon", ["Model", "Attack", "Clean", *map(format_eps, epsilons)], rows, 2
    )


def detection_table(sweep: Sweep, most: int = 8) -> Table:
    """The naive figure beside the adaptive one. The naive attack is the first in the run's norm."""
    alarms = sweep.alarms[(sweep.alarms["norm"] == sweep.norm) & sweep.alarms["eps"].isin(shown_epsilons(sweep, most))]
    naive = [name for name in alarms["attack"].unique() if name != ADAPTIVE]
    attacks = naive[:1] + [ADAPTIVE] * bool((alarms["attack"] == ADAPTIVE).any())
    measures: dict[str, tuple[str, Callable[[float], str]]] = {
        "auroc": ("AUROC", decimal),
        "tpr_at_5fpr": ("Caught", percent),
        "undetected_error": ("Unflagged", percent),
    }
    rows = []
    for model, record in sweep.models.items():
        for score in record.targets or [record.own_score]:
            for eps, cell in alarms[(alarms["model"] == model) & (alarms["score"] == score)].groupby("eps"):
                values = cell.set_index("attack")
                numbers = [
                    show(values.loc[attack, measure]) for measure, (_, show) in measures.items() for attack in attacks
                ]
                rows.append([model, score, format_eps(eps), *numbers])
    header = [
        "Model",
        "Score",
        f"ε ({THREATS[sweep.norm].symbol})",
        *(f"{label} {attack}" for label, _ in measures.values() for attack in attacks),
    ]
    return _by_model(
        sweep, "Detection: AUROC, share caught at 5% false alarms, and share wrong and unflagged", header, rows, 2
    )


def review_table(sweep: Sweep, most: int = 12) -> Table:
    """A column that would repeat another, or tell of a detector that nobody claims, is left out."""
    accuracy, rows = sweep.as_shown(sweep.accuracy).set_index(["model", "attack", "eps"]).sort_index()["accuracy"], []
    named = {gate.eps for gate in sweep.record.gates if gate.eps is not None}
    for model in sweep.models:
        curve, slipped = sweep.as_shown(sweep.curve(model)), sweep.slipped(model)
        rows.append([model, "clean", with_interval(sweep.as_shown(sweep.clean_accuracy(model)), "accuracy"), "", ""])
        for eps in sorted({*shown_epsilons(sweep, most), *named}):
            as_files = percent(accuracy[model, EIGHT_BIT, eps])
            unflagged = with_interval(slipped.loc[eps], "undetected_error") if len(slipped) else "–"
            rows.append([model, format_eps(eps), with_interval(curve.loc[eps], "accuracy"), as_files, unflagged])
    columns = {
        "Model": True,
        f"ε ({THREATS[sweep.norm].symbol})": True,
        f"Worst-case {measure_of(sweep).lower()}": True,
        "With 8-bit images": not all(row[2].startswith(row[3]) for row in rows),
        "Wrong and unflagged": sweep.claims_any_detector,
    }
    header, *rows = (list(compress(row, columns.values())) for row in [columns, *rows])
    return _by_model(sweep, "Results, with 95% intervals", header, rows)


def results_table(sweep: Sweep, most: int) -> Table:
    return review_table(sweep, most) if sweep.settings.review else accuracy_table(sweep, most)


def mistakes_table(sweep: Sweep) -> Table:
    rows = []
    for row in sweep.mistakes.itertuples():
        trained_on = sweep.models[row.model].errors_trained_on.get(row.score)
        score = f"{row.score} (trained on {trained_on:,} errors)" if trained_on is not None else row.score
        rows.append([row.model, score, str(row.n_errors), decimal(row.auroc, 3)])
    return _by_model(
        sweep, "Finding the model's own errors on clean images", ["Model", "Score", "Errors", "AUROC"], rows, 2
    )


def frame_table(title: str, frame: pd.DataFrame) -> Table:
    """An experiment's table, with each `_sd` column folded into its mean."""

    def cell(row: dict[str, Any], column: str) -> str:
        value, deviation = row[column], row.get(f"{column}_sd", np.nan)
        if not isinstance(value, float):
            return str(value)
        if column == "p" and value < 0.001:
            return "< 0.001"
        largest = frame[column].abs().max()
        digits = 0 if largest >= 10 and column != "eps" else 5 if 0 < largest < 0.01 else 3
        return decimal(value, digits) + ("" if np.isnan(deviation) else f" ± {deviation:.{digits}f}")

    words = [column for column in frame if not pd.api.types.is_numeric_dtype(frame[column])]
    columns = words + [column for column in frame if column not in (*words, "seeds") and not column.endswith("_sd")]
    rows = [[cell(row, column) for column in columns] for row in frame.to_dict("records")]
    return Table(title, [column.replace("_", " ") for column in columns], rows, len(words))
