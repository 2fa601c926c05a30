"""Running one of the experiments."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import torch

from robust_cusp.api import candidates
from robust_cusp.api.runs import publish, started
from robust_cusp.config.options import Options
from robust_cusp.config.requests import base_recipe, sample_count
from robust_cusp.data.partition import partition
from robust_cusp.data.sources import load_dataset
from robust_cusp.errors import InputError
from robust_cusp.evaluation.results import Study
from robust_cusp.evaluation.runs import read_run
from robust_cusp.evaluation.settings import SweepSettings
from robust_cusp.report.study_findings import conclude_study
from robust_cusp.runtime.devices import private_randomness, true_float32
from robust_cusp.studies import corruption, failure, hardening, label_flip, ood
from robust_cusp.studies.given import given_scorer, in_shape
from robust_cusp.studies.setup import Setup

EXPERIMENTS = {
    "label-flip": label_flip,
    "ood": ood,
    "failure": failure,
    "corruption": corruption,
    "hardening": hardening,
}


def run_experiment(options: Options, command: str) -> tuple[Study | None, Path | None]:
    """The result and its folder. Only the main process has them."""
    name, recipe = str(options.experiment), base_recipe(options, "experiment")
    dataset, seed = candidates.dataset_of(options, with_training=name != "corruption"), options.seed or 0
    other = load_dataset(options.other, **options.given("layout", "encoding")) if options.other else None
    samples = sample_count(options, getattr(EXPERIMENTS[name], "DEFAULT_SAMPLES", None))
    data, entrants = None, []
    if options.model:
        with private_randomness(seed, torch.device("cpu")):
            models = candidates.load_models(options)
        entrants = candidates.given_candidates(models, dataset, {}, bool(options.classes))
        dataset = entrants[0].dataset
    else:
        data = partition(dataset, candidates.preprocessing_of(options))
        other = other and replace(other, test=in_shape(other.test, data.test.shape))

    def inputs() -> dict[str, Any]:
        if data is None:  # such a run stores no work, and is not reused
            return {}
        hashes = {"the data": [data.train.fingerprint[:16], data.test.fingerprint[:16]]}
        others = {"the other data": other.test.fingerprint[:16]} if other else {}
        return hashes | others | candidates.training_inputs(options, recipe, data.train)

    with started(name, options, inputs, command) as run:
        # Hashes miss a change in a file that the user's code imports.
        if run.finished and entrants:
            raise InputError(f"{options.out} already holds a run, which is never overwritten. Give a new --out.")
        if not run.finished:
            settings = SweepSettings((0.0,), (), samples=samples, seed=seed, **options.given("min_clean_accuracy"))
            with true_float32(run.runtime.device), private_randomness(seed, run.runtime.device), ExitStack() as loans:
                given = [given_scorer(one, other, settings, run.runtime, loans) for one in entrants]
                given = [replace(one, prefix=f"{one.name}: " * (len(given) > 1)) for one in given]
                setup = Setup(dataset, data, recipe, run.store.trained, run.runtime, options, samples, other, given)
                study = EXPERIMENTS[name].run(setup)
            study.record.given_models = {one.loaded.name: one.loaded.source for one in entrants}
        if run.folder is None:
            return None, None
        if run.finished:
            return cast(Study, read_run(run.folder.path)), run.folder.path
        conclude_study(study)
        study.record.command = command
        publish(study, run.folder)
        return study, run.folder.path
