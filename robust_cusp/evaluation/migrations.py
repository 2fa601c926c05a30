"""Run folders of earlier formats, read as today's. The files stay as they are."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from robust_cusp.attacks.checks.kinds import KINDS, NOTABLE_SHARE, Check, few_images, no_attack, settled
from robust_cusp.evaluation.records import ModelRecord, SweepRecord
from robust_cusp.evaluation.results import Sweep
from robust_cusp.scores.names import SCORES

# Square finishes a few near misses on sound models too.
_MANY_BY_SEARCH = 0.1


def from_format_1(stored: dict[str, Any], samples: pd.DataFrame, gallery: dict[str, np.ndarray], folder: Path) -> Sweep:
    """Format 1 did not say whether a failed check was cured, and had no checksums. Its gates are decided anew."""
    unchecked = [model | {"checks": []} for model in stored["models"]]
    sweep = Sweep(SweepRecord.model_validate(stored | {"models": unchecked, "gates": []}), samples, gallery)
    for name in ("summary", "detection"):
        if (file := folder / f"{name}.csv").exists():
            written, derived = (table.select_dtypes("number") for table in (pd.read_csv(file), sweep.tables()[name]))
            for column in derived.columns.intersection(written.columns):
                if not np.allclose(written[column], derived[column], equal_nan=True):
                    raise ValueError(f"samples.parquet and {file.name} disagree")
    for model, then in zip(sweep.record.models, stored["models"], strict=True):
        model.checks = settled(_checks(sweep, model, then["checks"], then.get("flat_scores", [])))
    return sweep


def from_format_4(stored: dict[str, Any]) -> dict[str, Any]:
    """`run.json` of this format or an earlier one, in which a conclusive run with no gate passed."""
    return stored | {"verdict": "ungated"} if stored.get("verdict") == "pass" and not stored["gates"] else stored


def counted_eps_in_format_4(sweep: Sweep) -> float:
    """A threat of a suite counted at the largest epsilon that its gates on accuracy named, if they all named one."""
    gates = [gate for gate in sweep.record.gates if gate.gate != "max-undetected"]
    named = [gate.eps for gate in gates if gate.is_at_one_eps and gate.eps is not None]
    return max(named) if named and len(named) == len(gates) else sweep.settings.eps[-1]


def _checks(sweep: Sweep, model: ModelRecord, seen_by_check: dict[str, str], flat_scores: list[str]) -> Iterator[Check]:
    """Nothing tested whether the worst-case search had got past masked gradients, so no sign of them is cured."""
    for check, seen in seen_by_check.items():
        yield Check(check, seen, cured=not KINDS[check].escalates)
    counts = model.counts
    breaks = sweep.breaks[(sweep.breaks["model"] == model.name) & (sweep.breaks["breaking_eps"] > 0)]
    by_search = int(breaks["broken_by"].isin(["square", "finite-differences", "other-image"]).sum())
    if by_search > max(2, _MANY_BY_SEARCH * len(breaks)):
        seen = f"Gradient-free search found the smallest break for {by_search} of {len(breaks)} images."
        yield Check("gradient-free-wins", seen)
    if (late := counts.get("broken_by_more_steps", 0)) > NOTABLE_SHARE * counts.get("stepped", 0):
        yield Check("loss-still-rising", f"{late} more attacks succeeded after the last step.", cured=True)
    if unanswered := counts["non_finite_outputs"]:
        yield Check("non-finite-outputs", f"{unanswered:,} attacked images made the model return NaN or infinity.")
    for score in model.targets:
        if score in flat_scores:
            yield Check("score-without-gradient", f"The score {score} has no gradient on some images.", score=score)
        if score not in SCORES:
            yield Check("untested-score", f"That release did not test the gradient of the score {score}.", score=score)
        yield few_images(score, model.threshold_images)
    if sweep.settings.review or sweep.settings.is_gated:
        yield from no_attack(sweep.settings.eps)
