"""Running one of the experiments."""

from pathlib import Path
from typing import Any, cast

from robust_cusp.api import candidates
from robust_cusp.api.runs import publish, started
from robust_cusp.config.options import Options
from robust_cusp.config.requests import base_recipe, sample_count
from robust_cusp.data.partition import partition
from robust_cusp.data.sources import load_dataset
from robust_cusp.evaluation.results import Study
from robust_cusp.evaluation.runs import read_run
from robust_cusp.report.study_findings import conclude_study
from robust_cusp.runtime.devices import true_float32
from robust_cusp.studies import corruption, failure, hardening, label_flip, ood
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
    name, recipe, dataset = str(options.experiment), base_recipe(options, "experiment"), candidates.dataset_of(options)
    data, other = partition(dataset, candidates.preprocessing_of(options)), None
    inputs: dict[str, Any] = {"the data": [data.train.fingerprint[:16], data.test.fingerprint[:16]]}
    inputs |= candidates.pattern_hashes(options, recipe, data.train.class_names)
    if options.other:
        other = ood.in_shape(load_dataset(options.other, **options.given("layout", "encoding")), data.test.shape)
        inputs["the other data"] = other.test.fingerprint[:16]
    samples = sample_count(options, getattr(EXPERIMENTS[name], "DEFAULT_SAMPLES", None))

    with started(name, options, inputs.copy, command) as run:
        if not run.finished:
            with true_float32(run.runtime.device):
                setup = Setup(dataset, data, recipe, run.store.trained, run.runtime, options, samples, other)
                study = EXPERIMENTS[name].run(setup)
        if run.folder is None:
            return None, None
        if run.finished:
            return cast(Study, read_run(run.folder.path)), run.folder.path
        conclude_study(study)
        study.record.command = command
        publish(study, run.folder)
        return study, run.folder.path
