"""One review of several threats. Each is a whole review in a folder of its own."""

from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import cast

import torch

from robust_cusp.api import candidates
from robust_cusp.api.runs import publish, started
from robust_cusp.api.sweeps import mask_of, run_sweep
from robust_cusp.config.options import Options
from robust_cusp.config.requests import sweep_settings
from robust_cusp.config.suites import threat_requests
from robust_cusp.data.pictures import preprocessed
from robust_cusp.data.split import Dataset, Split
from robust_cusp.errors import InputError
from robust_cusp.evaluation.preparation.input_form import fitted_to
from robust_cusp.evaluation.preparation.preflight import first_images, with_model_classes
from robust_cusp.evaluation.preparation.targets import target_class
from robust_cusp.evaluation.records import SuiteRecord
from robust_cusp.evaluation.results import Sweep
from robust_cusp.evaluation.runs import RunFolder, read_run
from robust_cusp.evaluation.suites import Suite
from robust_cusp.models.loading.loaded import LoadedModel
from robust_cusp.report.suite import conclude_suite
from robust_cusp.runtime.devices import private_randomness
from robust_cusp.runtime.provenance import provenance


def run_suite(options: Options, command: str) -> tuple[Suite | None, Path | None]:
    """The result and its folder. Only the main process has them."""
    requests = threat_requests(options)
    _require_fit(options, requests.values())
    with started("review", options, dict, command) as run:
        folder = run.runtime.group.from_main(lambda: run.folder.path if run.folder else None)
        assert folder is not None
        if run.finished:  # its verdict must not outlive one of its reviews
            run.runtime.group.from_main(lambda: bool(read_run(folder)))
        # Also when the run is finished, since each review checks that the model is still the same.
        # One that has stored answers to go on from does that for those before it.
        goes_on = run.runtime.group.from_main(
            lambda: any(RunFolder(folder / name, {}).has_answers for name in requests)
        )
        found = [
            run_sweep("review", own.model_copy(update={"out": str(folder / name)}), command, goes_on)
            for name, own in requests.items()
        ]
        if run.folder is None:
            return None, None
        sweeps = [cast(Sweep, sweep) for sweep, _ in found]
        record = SuiteRecord(
            kind="suite",
            command=command,
            **provenance(run.runtime.device, run.runtime.group.size),
            seconds=run.seconds,
            data=max((sweep.record.data for sweep in sweeps), key=lambda data: data.images),
            threats=list(requests),
            counted_eps=[sweep.settings.eps[-1] for sweep in sweeps],
            fail_under=cast(float | None, options.fail_under),
        )
        conclude_suite(suite := Suite(record, sweeps))
        if not run.finished:
            publish(suite, run.folder)
        return suite, folder


def _require_fit(options: Options, requests: Iterable[Options]) -> None:
    """Now, so that a mistake in the last threat does not cost the time of all before it."""
    threats = [replace(sweep_settings(own, review=True), mask=mask_of(own)) for own in requests]
    dataset = candidates.dataset_of(options)
    with private_randomness(options.seed or 0, torch.device("cpu")):  # the reviews may be handed the same object
        models = candidates.load_models(options)
    for model in models:
        channels, *size = preprocessed(dataset.test, model.preprocessing)[0].shape
        for settings in threats:
            settings.require_fit((max(channels, 3), *size), model.name)  # grey may yet be converted
        if targets := [settings.target for settings in threats if settings.target is not None]:
            _require_targets(targets, model, dataset, options)


def _require_targets(targets: list[str], model: LoadedModel, dataset: Dataset, options: Options) -> None:
    if outputs := _output_count(model, dataset.test, options.access):
        names = with_model_classes(dataset.test, dataset, model, outputs, bool(options.classes)).class_names
    else:  # only its own review can tell which numbers are classes
        names = tuple(dict.fromkeys([*dataset.test.class_names, *model.class_names]))
        targets = [target for target in targets if not target.strip().isdecimal()]
    for target in targets:
        target_class(target, names)


def _output_count(loaded: LoadedModel, split: Split, access: str | None) -> int | None:
    """None for a black box, whose queries count, and for a model that does not run on the CPU."""
    if loaded.access != "weights" or access not in (None, "weights"):
        return None
    cpu = torch.device("cpu")
    with suppress(InputError), ExitStack() as loans, private_randomness(0, cpu), torch.no_grad():
        model, seen, _ = fitted_to(loaded, split, cpu, None, loans)
        return model(first_images(seen, cpu, 2)).logits.shape[1]
    return None
