"""What `sweep` and `review` return."""

import json
import math
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from torch import Tensor

from robust_cusp.api.runs import publish
from robust_cusp.config.values import function_name
from robust_cusp.errors import InputError, unknown_name
from robust_cusp.evaluation.records import Status
from robust_cusp.evaluation.results import Sweep
from robust_cusp.evaluation.runs import claimed
from robust_cusp.evaluation.saved_images import KEPT_UNASKED, image_index
from robust_cusp.report.gates import heading
from robust_cusp.report.page import draw_figures
from robust_cusp.runtime.storage import digest_of
from robust_cusp.threats.epsilon import format_eps, parse_eps


@dataclass(frozen=True, repr=False)
class Result:
    _sweep: Sweep

    def __repr__(self) -> str:
        record = self._sweep.record
        return "\n".join([heading(record), *(finding.message for finding in record.findings)])

    @property
    def summary(self) -> pd.DataFrame:
        """Accuracy for each model, attack and epsilon, as in `summary.csv`."""
        return self.tables["summary"]

    @property
    def detection(self) -> pd.DataFrame:
        """Detection for each score as well, as in `detection.csv`."""
        return self.tables["detection"]

    @property
    def samples(self) -> pd.DataFrame:
        """One row for each model, attack, epsilon and image."""
        return self._sweep.samples.copy()

    @property
    def tables(self) -> dict[str, pd.DataFrame]:
        """Every table of a run folder, by name."""
        return {name: table.copy() for name, table in self._sweep.tables().items()}

    @property
    def record(self) -> dict[str, Any]:
        """What `run.json` holds."""
        return json.loads(json.dumps(self._sweep.record.model_dump(), default=str))

    @property
    def findings(self) -> list[dict[str, str]]:
        return [asdict(finding) for finding in self._sweep.record.findings]

    @property
    def verdict(self) -> Status:
        """pass, fail or inconclusive; or ungated, for a conclusive run with no gate."""
        return self._sweep.record.status

    @property
    def passed(self) -> bool:
        return self.verdict == "pass"

    def images(self, attack: Any, eps: str | float = 0, model: str | None = None, score: str | None = None) -> Tensor:
        """Every image after this attack, in float32 and in the data's order. They are read from disk as they are used.

        Name the `model` if there are several, and the `score` if `adaptive` aimed at several.
        """
        attack = attack if isinstance(attack, str) else function_name(attack)
        if self._sweep.images is None or not self._sweep.images.path.exists():
            raise InputError(
                "The attacked images were not kept. Repeat the run with save_images=True: without it they are kept "
                f"only up to {KEPT_UNASKED // 2**20} MiB, and not with out."
            )
        cells, (size, *more) = image_index(self._sweep.samples), parse_eps(eps)
        for column, wanted in {"attack": attack, "model": model, "target_score": score}.items():
            kind, known = column.removeprefix("target_"), list(cells[column].dropna().unique())
            if wanted is None and len(known) > 1:
                raise InputError(f"There are images for each {kind} of {known}. Pick one with {kind}=.")
            if wanted is not None and wanted not in known:
                raise unknown_name(f"{kind} of this run", wanted, known)
            cells = cells if wanted is None else cells[cells[column] == wanted]
        nearest = cells.iloc[np.abs(cells["eps"].to_numpy() - size).argmin()]
        # Tables and messages show an epsilon to three digits.
        if more or not (math.isclose(nearest["eps"], size, rel_tol=1e-6) or float(f"{nearest['eps']:.3g}") == size):
            raise InputError(f"{attack} did not run at {eps}. Give one of {', '.join(map(format_eps, cells['eps']))}.")
        return torch.from_numpy(np.load(self._sweep.images.path / nearest["file"], mmap_mode="c"))

    def figures(self) -> dict[str, Figure]:
        return {name: captioned.figure for name, captioned in draw_figures(self._sweep).items()}

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write a run folder, which must be new or empty, and return the path of its page."""
        with claimed(Path(folder), self._sweep.record.kind, {"the results": digest_of(self.record)}) as run:
            if not run.finished:
                publish(self._sweep, run)
        return run.path / "report.html"
