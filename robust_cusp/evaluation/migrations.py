"""Run folders of earlier formats, read as today's. The files stay as they are."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from robust_cusp.attacks.checks.kinds import KINDS, NOTABLE_SHARE, Check, few_images, no_attack, settled
from robust_cusp.evaluation.results import Sweep
from robust_cusp.evaluation.settings import SCORES

# Square finishes a few near misses on sound models too.
_MANY_BY_SEARCH = 0.1


def from_format_1(sweep: Sweep, folder: Path) -> Sweep:
    """Format 1 did not say whether a failed check was cured, and had no checksums."""
    for name in ("summary", "detection"):
        if (file := folder / f"{name}.csv").exists():
            stored, derived = (table.select_dtypes("number") for table in (pd.read_csv(file), sweep.tables()[name]))
            for column in derived.columns.intersection(stored.columns):
                if not np.allclose(stored[column], derived[column], equal_nan=True):
                    raise ValueError(f"samples.parquet and {file.name} disagree")
    models = [
        facts | {"checks": [asdict(check) for check in settled(_checks(sweep, facts))]}
        for facts in sweep.models.values()
    ]
    return replace(sweep, record=sweep.record | {"models": models})


def _checks(sweep: Sweep, facts: dict[str, Any]) -> Iterator[Check]:
    """Nothing tested whether the worst-case search had got past masked gradients, so no sign of them is cured."""
    for check, seen in facts["checks"].items():
        yield Check(check, seen, cured=not KINDS[check].escalates)
    counts = facts["counts"]
    breaks = sweep.breaks[(sweep.breaks["model"] == facts["name"]) & (sweep.breaks["breaking_eps"] > 0)]
    by_search = int(breaks["broken_by"].isin(["square", "finite-differences", "other-image"]).sum())
    if by_search > max(2, _MANY_BY_SEARCH * len(breaks)):
        seen = f"Gradient-free search found the smallest break for {by_search} of {len(breaks)} images."
        yield Check("gradient-free-wins", seen)
    if (late := counts.get("broken_by_more_steps", 0)) > NOTABLE_SHARE * counts.get("stepped", 0):
        yield Check("loss-still-rising", f"{late} more attacks succeeded after the last step.", cured=True)
    if unanswered := counts["non_finite_outputs"]:
        yield Check("non-finite-outputs", f"{unanswered:,} attacked images made the model return NaN or infinity.")
    for score in facts["targets"]:
        if score in facts["flat_scores"]:
            yield Check("score-without-gradient", f"The score {score} has no gradient on some images.", score=score)
        if score not in SCORES:
            yield Check("untested-score", f"That release did not test the gradient of the score {score}.", score=score)
        yield few_images(score, facts["threshold_images"])
    if sweep.settings["review"] or sweep.record["gates"]:
        yield from no_attack(sweep.settings["eps"])
