"""Differences between methods, and between a score and the softmax, in words and tables."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from robust_cusp.attacks.registry import ADAPTIVE, CLEAN, WORST_CASE
from robust_cusp.evaluation.records import Finding
from robust_cusp.evaluation.results import Sweep
from robust_cusp.evaluation.seeds import SeedSweep
from robust_cusp.report.tables import Table, shown_epsilons
from robust_cusp.report.wording import listed
from robust_cusp.threats.epsilon import format_eps

MEASURES = {
    "accuracy": "accuracy",
    "auroc": "AUROC",
    "tpr_at_5fpr": "share caught",
    "undetected_error": "share wrong and unflagged",
}
_ONE_STEP = ("fgm", "fgsm")
_LISTED_EPSILONS = 4


def points(row: Any) -> str:
    """Of 100, for an AUROC as for a share."""
    bounds = f"95% interval {100 * row['low']:+.1f} to {100 * row['high']:+.1f}"
    return f"{100 * row['difference']:+.1f} points, {'on too few images to tell' if pd.isna(row['low']) else bounds}"


def _bound(rows: Any) -> float:
    return 100 * pd.DataFrame(rows)[["low", "high"]].abs().to_numpy().max()


def verdict_in_words(rows: pd.DataFrame, seeds: int, where: str = "") -> str:
    """For rows of one verdict, with the figures of the largest difference."""
    verdict = rows["verdict"].iloc[0]
    if verdict == "too few cases":
        return f"not measured{where}, for lack of cases"
    if verdict == "equal":
        return f"equal within {_bound(rows):.1f} points{where}"
    if verdict == "inconclusive":
        return f"inconclusive{where}, since the attacks may not have worked on the one ahead"
    figures = "largest: " * (len(rows) > 1) + points(rows.loc[rows["difference"].abs().idxmax()])
    if verdict == "undecided":
        too_few = f"{seeds} seeds are too few, or the images are" if seeds > 1 else "these images are too few"
        return f"undecided{where}: {too_few} ({figures})"
    return f"{verdict}{where} ({figures})"


def _where(some: pd.DataFrame, rows: pd.DataFrame) -> str:
    if len(some) == len(rows) > 1:
        return " at every ε"
    if len(some) > _LISTED_EPSILONS:
        return f" at {len(some)} of {len(rows)} epsilons"
    return f" at ε = {listed(map(format_eps, some['eps']))}" * (CLEAN not in set(some["attack"]))


def _curve_in_words(rows: pd.DataFrame, seeds: int) -> str:
    return "; ".join(verdict_in_words(some, seeds, _where(some, rows)) for _, some in rows.groupby("verdict"))


def method_findings(sweep: SeedSweep) -> Iterator[Finding]:
    seeds = len(sweep.trainings)
    for (model, reference), rows in (
        sweep.methods.groupby(["model", "reference"], sort=False) if len(sweep.methods) else ()
    ):
        pair, told = f"{model} against {reference}, over {seeds} seeds", _told_attacks(rows)
        for attack, curve in rows[rows["measure"] == "accuracy"].groupby("attack", sort=False):
            if attack in (CLEAN, WORST_CASE, *_ONE_STEP) or WORST_CASE not in set(rows["attack"]):
                subject = "clean accuracy" if attack == CLEAN else f"accuracy under {attack}"
                message = f"{pair}: {subject} is {_curve_in_words(curve, seeds)}."
                yield Finding("methods", "info", message + (_masking(curve) if attack in _ONE_STEP else ""))
        for attack in told:
            curve = rows[(rows["attack"] == attack) & (rows["measure"] == _telling_measure(attack))]
            subject = f"the {MEASURES[_telling_measure(attack)]} of {curve['score'].iloc[0]} under {attack}"
            message = f"{subject} is {_curve_in_words(curve, seeds)}"
            yield Finding("methods-detection", "info", f"{pair}: {message}.")


def _telling_measure(attack: str) -> str:
    return "undetected_error" if attack == ADAPTIVE else "auroc"


def _told_attacks(rows: pd.DataFrame) -> list[str]:
    """Of those with detection figures: FGSM, or else the last that ignores the score; and the one that does not."""
    scored = list(rows.loc[rows["measure"] == "auroc", "attack"].unique())
    naive = sorted((name for name in scored if name != ADAPTIVE), key=lambda name: name == "fgsm")
    return naive[-1:] + [ADAPTIVE] * (ADAPTIVE in scored)


def _masking(curve: pd.DataFrame) -> str:
    """What becomes of either side's lead under one step."""
    if (ahead := curve[curve["verdict"].isin(["better", "worse"])]).empty:
        return ""
    if ahead["verdict_worst_case"].isna().all():
        return " The lead may be gradient masking: run worst-case in the same norm to see."
    is_smaller = (ahead["high_worst_case"] < ahead["difference"]).where(
        ahead["difference"] > 0, ahead["low_worst_case"] > ahead["difference"]
    )
    outcomes = pd.Series("Whether the lead survives worst-case is undecided{}.", ahead.index)
    outcomes[is_smaller] = "Under worst-case that lead is not there{}, so it is gradient masking: one step misses more."
    outcomes[ahead["verdict_worst_case"] == ahead["verdict"]] = "The lead survives worst-case{}."
    return "".join(f" {words.format(_where(some, curve))}" for words, some in ahead.groupby(outcomes))


def softmax_findings(sweep: Sweep) -> Iterator[Finding]:
    table, seeds = sweep.against_softmax, len(sweep.trainings)
    for (model, score), rows in table.groupby(["model", "score"], sort=False) if len(table) else ():
        for attack in _told_attacks(rows):
            curve = rows[(rows["attack"] == attack) & (rows["measure"] == _telling_measure(attack))]
            if curve["difference"].notna().any():
                subject = f"the {MEASURES[_telling_measure(attack)]} of {score} under {attack}"
                message = (
                    f"{model}: against the largest softmax of the same network, {subject} is "
                    f"{_curve_in_words(curve, seeds)}."
                )
                yield Finding("against-softmax", "info", message)


def leads_table(title: str, leads: pd.DataFrame, sweep: Sweep, most: int = 8) -> Table:
    """Each cell has the difference in points and its verdict."""
    epsilons, rows = shown_epsilons(sweep, most), []
    for key, curve in (
        leads[leads["attack"] != CLEAN].fillna({"score": ""}).groupby(["model", "measure", "score", "attack"])
        if len(leads)
        else ()
    ):
        cells = {
            row.eps: "–" if pd.isna(row.difference) else f"{100 * row.difference:+.1f} {row.verdict}"
            for row in curve.itertuples()
        }
        rows.append([key[0], f"{MEASURES[key[1]]} {key[2]}".strip(), key[3], *(cells[eps] for eps in epsilons)])
    return Table(f"{title}, in points, by epsilon", ["Model", "Measure", "Attack", *map(format_eps, epsilons)], rows, 3)
