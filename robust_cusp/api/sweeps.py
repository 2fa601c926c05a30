"""Sweeps and reviews from Python."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypedDict, Unpack

import pandas as pd
import torch
from matplotlib.figure import Figure
from torch import nn

from robust_cusp.config import values
from robust_cusp.data.in_memory import read_python_data
from robust_cusp.data.options import DataOptions
from robust_cusp.data.parts import require_test_images
from robust_cusp.data.preprocessing import Preprocessing
from robust_cusp.data.sources import load_dataset
from robust_cusp.data.split import Dataset
from robust_cusp.errors import InputError, exits_refused, unknown_name
from robust_cusp.evaluation.engine.sweep import Runtime, check_libraries, run_sweep
from robust_cusp.evaluation.preparation.subjects import Candidate
from robust_cusp.evaluation.results import Sweep
from robust_cusp.evaluation.runs import claimed
from robust_cusp.evaluation.settings import EFFORTS, SCORES, SweepSettings, check_own_score_name
from robust_cusp.evaluation.verdicts import Status
from robust_cusp.models.loading.formats import LoadedModel
from robust_cusp.models.networks import saving
from robust_cusp.models.output import Score
from robust_cusp.report.findings import conclude, heading
from robust_cusp.report.page import draw_figures, write_report
from robust_cusp.report.terminal import progress_bars
from robust_cusp.runtime.devices import choose_device, private_randomness
from robust_cusp.runtime.progress import silent
from robust_cusp.runtime.storage import digest_of
from robust_cusp.threats.epsilon import NORM_NAMES, parse_eps

Epsilons = str | float | Iterable[str | float]


class Options(TypedDict, total=False):
    """As on the command line, with underscores for hyphens."""

    attacks: str | Sequence[str]
    norm: str
    points: int
    steps: int
    effort: str
    scores: str | Sequence[str] | Mapping[str, Score]
    """Names of built-in scores to attack, or scores of your own by name."""
    mean: float | Sequence[float]
    std: float | Sequence[float]
    classes: str | Sequence[str]
    resize: int | tuple[int, int]
    crop: tuple[int, int]
    layout: str
    split: str
    bit_depth: int
    label_column: str
    encoding: str
    output: str | int
    bgr: bool
    samples: int | str
    seed: int
    min_clean_accuracy: float
    evidence: int
    fail_under: float
    max_undetected: float
    attack_settings: Mapping[str, Mapping[str, Any]]
    device: str | torch.device
    batch_size: int
    progress: bool


@dataclass(frozen=True, repr=False)
class Result:
    _sweep: Sweep

    def __repr__(self) -> str:
        return "\n".join([heading(self.record), *(finding["message"] for finding in self.findings)])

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
        return self._sweep.record

    @property
    def findings(self) -> list[dict[str, str]]:
        return self.record["findings"]

    @property
    def verdict(self) -> Status:
        """pass, fail or inconclusive. With no gate, pass means only that the self-checks left no doubt."""
        return self.record["verdict"]

    @property
    def passed(self) -> bool:
        return self.verdict == "pass"

    def figures(self) -> dict[str, Figure]:
        return {name: captioned.figure for name, captioned in draw_figures(self._sweep).items()}

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write a run folder, which must be new or empty, and return the path of its page."""
        with claimed(Path(folder), self.record["kind"], {"the results": digest_of(self.record)}) as run:
            if not run.finished:
                run.write_results(self._sweep)
                write_report(self._sweep, run.path)
                run.finish(self.record)
        return run.path / "report.html"


def sweep(model: nn.Module | Mapping[str, nn.Module], data: Any, eps: Epsilons, **options: Unpack[Options]) -> Result:
    """Attack a model, or several by name, at each epsilon.

    `data` is `(images, labels)`, a `Dataset`, a `DataLoader`, or anything that `--data` takes, with pixels from 0 to 1
    or 0 to 255. The model ends as it began. Bad input raises `InputError`.
    """
    return _run(model, data, eps, options, is_review=False)


def review(model: nn.Module | Mapping[str, nn.Module], data: Any, eps: Epsilons, **options: Unpack[Options]) -> Result:
    """Like `sweep`, with the worst-case and adaptive attacks, 8-bit accuracy and evidence."""
    return _run(model, data, eps, options, is_review=True)


def load_model(folder: str | os.PathLike[str]) -> nn.Module:
    """A model that `robust-cusp train` saved. It takes pixels from 0 to 1 and returns an `Output`."""
    return saving.load_model(Path(folder)).network


def _names(value: str | Iterable[str]) -> tuple[str, ...]:
    return tuple(name.strip() for name in (value.split(",") if isinstance(value, str) else value))


def _channel_values(value: Any) -> tuple[float, ...]:
    if isinstance(value, str):
        return values.channel_values(value)
    return tuple(torch.as_tensor(value, dtype=torch.float64).flatten().tolist())


_PARSERS: dict[str, values.Parser] = {
    **dict.fromkeys(["mean", "std"], _channel_values),
    **dict.fromkeys(["split", "label_column", "output"], values.key),
    **dict.fromkeys(["min_clean_accuracy", "fail_under", "max_undetected"], values.share),
    **dict.fromkeys(["seed", "evidence"], values.whole(0, 2**32 - 1)),
    **dict.fromkeys(["steps", "points", "batch_size"], values.whole(1, 100_000)),
    "norm": values.choice("norm", NORM_NAMES),
    "effort": values.choice("effort", EFFORTS),
    "layout": values.choice("layout", ("nchw", "nhwc")),
    "samples": lambda value: None if (count := values.samples(value)) == "all" else count,
    "resize": values.size,
    "crop": values.rectangle,
    "bit_depth": values.whole(1, 16),
    "encoding": values.encoding,
    "bgr": values.flag,
}


def _parsed(given: dict[str, Any]) -> dict[str, Any]:
    """Each value as the command line would read it."""
    parsed = {name: values.parsed(name, value, _PARSERS.get(name, lambda same: same)) for name, value in given.items()}
    if isinstance(classes := parsed.get("classes", ()), str | os.PathLike):
        parser = partial(values.class_names, encoding=parsed.get("encoding", DataOptions.encoding))
        classes = values.parsed("classes", os.fspath(classes), parser)
    return parsed | {"classes": tuple(map(str, classes))}


@exits_refused()
def _run(
    model: nn.Module | Mapping[str, nn.Module], data: Any, eps: Epsilons, options: Options, is_review: bool
) -> Result:
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    for name in given.keys() - Options.__annotations__.keys():
        raise unknown_name("option", name, Options.__annotations__)
    if "evidence" in given and not is_review:
        raise InputError("evidence is an option of review, which writes it. Call review, or leave it out.")
    given = _parsed(given)
    own = dict(given.pop("scores")) if isinstance(given.get("scores"), Mapping) else {}
    for name in own:
        check_own_score_name(name)
    given |= {"attacks": _names(given.get("attacks", ())), "scores": _names(given.get("scores", ()))}
    for name in set(given["scores"]) - {*SCORES, "all"}:
        raise unknown_name("score", name, SCORES)
    fields = {name: value for name, value in given.items() if name in SweepSettings.__dataclass_fields__}
    settings = SweepSettings(parse_eps(eps, given.get("points")), review=is_review, **fields)
    check_libraries(settings)

    device, classes = choose_device(str(given.get("device", "auto"))), given.get("classes", ())
    about_data = {name: value for name, value in given.items() if name in DataOptions.__dataclass_fields__}
    if isinstance(data, str | os.PathLike):
        require_test_images(dataset := load_dataset(os.fspath(data), with_training=False, **about_data))
    else:
        with private_randomness(settings.seed, device):  # a DataLoader draws from the global generator
            dataset = Dataset("data from Python", read_python_data(data, DataOptions(**about_data)))
    modules = model if isinstance(model, Mapping) else {"model": model}
    if not modules or not all(isinstance(module, nn.Module) for module in modules.values()):
        raise InputError("The model must be a torch.nn.Module, or a dict of them by name.")
    steps = Preprocessing(given.get("resize"), given.get("crop"))
    about_model = {name: given[name] for name in ("mean", "std", "output", "bgr") if name in given}
    models = [
        LoadedModel(str(name), type(module).__name__, module, preprocessing=steps, **about_model)
        for name, module in modules.items()
    ]
    candidates = [Candidate(loaded, dataset, None, own, bool(classes)) for loaded in models]
    with progress_bars() if given.get("progress") else nullcontext(silent) as progress:
        result = run_sweep(candidates, settings, Runtime(device, given.get("batch_size"), progress=progress))
    conclude(result)
    result.record["command"] = None
    return Result(result)
