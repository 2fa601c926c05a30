"""Hardening the user's model, and attacking it before and after."""

import io
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch

from robust_cusp.api import candidates
from robust_cusp.api.runs import publish, started
from robust_cusp.config.options import Options
from robust_cusp.config.requests import base_recipe, hardening_settings
from robust_cusp.data.partition import FEWEST_IMAGES, HELD_OUT_PARTS, Partition, partition
from robust_cusp.data.scratch import using_temporary_folder
from robust_cusp.data.split import Dataset
from robust_cusp.data.trained_images import TrainedImages, thumbnail_hashes
from robust_cusp.errors import InputError
from robust_cusp.evaluation.engine.sweep import Evaluation
from robust_cusp.evaluation.preparation.subjects import Candidate, as_model_sees, prepare
from robust_cusp.evaluation.records import HardeningRecord
from robust_cusp.evaluation.results import Sweep
from robust_cusp.evaluation.runs import read_run
from robust_cusp.evaluation.settings import SweepSettings
from robust_cusp.models.loading.formats import format_of
from robust_cusp.models.loading.hardened import TRAINED_IMAGES, WEIGHTS, hardened_weights
from robust_cusp.models.loading.loaded import LoadedModel
from robust_cusp.models.networks.recipe import HARDENING_LOSSES
from robust_cusp.report.findings import conclude
from robust_cusp.runtime.context import Runtime
from robust_cusp.runtime.devices import private_randomness, true_float32
from robust_cusp.threats.registry import THREATS
from robust_cusp.training.adversarial import Adversary
from robust_cusp.training.fine_tuning import VALIDATION_IMAGES, fine_tune, suited_rate
from robust_cusp.training.pruning import pruned_entries


def run_hardening(options: Options, command: str) -> tuple[Sweep | None, Path | None]:
    """The sweep of both models, and its folder. Only the main process has them."""
    settings, original = hardening_settings(options), _trainable(options)
    dataset, data = _held_apart(candidates.dataset_of(options, with_training=True), original, options)
    before = Candidate(replace(original, name="before"), dataset, classes_named=bool(options.classes))
    inputs = {
        "the weights": original.fingerprint,
        "the model's code": original.code_sha256,
        "the data": [split.fingerprint[:16] for split in (data.train, data.validation, data.test)],
    }
    most = THREATS[settings.norm].most_for(*data.test.shape)
    settings = replace(settings, eps=tuple(eps for eps in settings.eps if eps <= max(most, *(options.eps or ()))))
    with started("harden", options, inputs.copy, command) as run:
        if run.finished:
            return (cast(Sweep, read_run(run.folder.path)), run.folder.path) if run.folder else (None, None)
        state, record = _fine_tuned(before, data, settings, options, run.runtime)
        trained_on = _trained_images(dataset, data, original)
        np.save(hashes := io.BytesIO(), np.asarray(trained_on.hashes))
        files = {WEIGHTS: hardened_weights(original, state, trained_on), TRAINED_IMAGES: hashes.getvalue()}
        record.weights = str((run.folder.path if run.folder else Path()) / WEIGHTS)
        hardened = _reloaded(options, files[WEIGHTS], record.weights)
        after = replace(before, loaded=replace(hardened, notes=(*hardened.notes, *_pruning_notes(original))))
        # The set-up has been checked, so accuracy is now a result, however low.
        sweep = Evaluation([before, after], replace(settings, min_clean_accuracy=0.0), run.runtime).run()
        if run.folder is None:
            return None, None
        sweep.record.kind, sweep.record.command, sweep.record.hardening = "harden", command, record
        sweep.record.seconds = run.seconds
        conclude(sweep)
        publish(sweep, run.folder, files)
        return sweep, run.folder.path


def _trainable(options: Options) -> LoadedModel:
    form = format_of((options.model or ())[0])
    if form.origin == "ours":
        raise InputError("To harden one of our own networks, train it again with --adversarial-training EPS.")
    if form.can_be_hardened:
        with private_randomness(options.seed or 0, torch.device("cpu")):
            (loaded,) = candidates.load_models(options)
        if any(weight.is_floating_point() for weight in loaded.module.parameters()):
            return loaded
    raise InputError(
        f"{(options.model or ())[0]} has no torch weights that could be trained and loaded again. Harden the float "
        "network that it was made from, as FILE.py:FUNCTION, and export that again."
    )


def _held_apart(dataset: Dataset, model: LoadedModel, options: Options) -> tuple[Dataset, Partition]:
    """The data set with only the held-out images as its test part, and the partition."""
    wanted = options.train_samples if isinstance(options.train_samples, int) else None
    if wanted and wanted < FEWEST_IMAGES:
        raise InputError(f"--train-samples {wanted} is too few. Give at least {FEWEST_IMAGES}.")
    if dataset.train and wanted:  # before the partition reads every image
        pool = -(-wanted * HELD_OUT_PARTS // (HELD_OUT_PARTS - 1))
        dataset = replace(dataset, train=dataset.train.stratified(pool, options.seed or 0))
    data = partition(dataset, model.preprocessing)
    notes = dataset.notes
    if dataset.train is None:
        notes += (
            "It has no training part, so a twelfth each was held out for validation and for this test. If the "
            "original model was trained on these images, they flatter it.",
        )
    dataset = replace(dataset, test=dataset.test.among(data.test), train=dataset.train or dataset.test, notes=notes)
    train = data.train.stratified(wanted, options.seed or 0)
    return candidates.without_trained_images(dataset, [model]), replace(data, train=train)


def _fine_tuned(
    before: Candidate, data: Partition, settings: SweepSettings, options: Options, runtime: Runtime
) -> tuple[dict[str, torch.Tensor], HardeningRecord]:
    """On a copy of its weights, after the checks of a review: a wrong normalisation would be trained in."""
    recipe, loss = base_recipe(options, "harden"), options.loss or next(iter(HARDENING_LOSSES))
    recipe = replace(recipe, learning_rate=options.learning_rate or suited_rate(before.loaded.module))
    adversary, pool = Adversary(options.steps or Adversary.steps, HARDENING_LOSSES[loss]), before.dataset.train
    assert pool is not None
    with true_float32(runtime.device), ExitStack() as loans:
        with private_randomness(settings.seed, runtime.device):
            subject = prepare(before, settings, runtime, None, loans)
        if subject.model.on_cpu:
            raise InputError(f"The model fails on {runtime.device}. Give --device cpu.")
        train, validation = (as_model_sees(pool.among(part), before, subject) for part in (data.train, data.validation))
        tuned = fine_tune(subject.model, before.loaded.module, train, validation, recipe, adversary, runtime)
    return tuned.state, HardeningRecord(
        loss=loss,
        steps=adversary.steps,
        eps=recipe.adversarial_eps,
        settings={
            name: getattr(recipe, name) for name in ("learning_rate", "weight_decay", "batch_size", "shift", "flip")
        },
        images=len(train),
        validation_images=min(len(validation), VALIDATION_IMAGES),
        epochs=tuned.epochs,
        kept_epoch=tuned.kept_epoch,
        test_from_pool=data.origin["test_from_pool"],
    )


def _trained_images(dataset: Dataset, data: Partition, original: LoadedModel) -> TrainedImages:
    assert dataset.train is not None
    hashes = [thumbnail_hashes(dataset.train.among(part)) for part in (data.train, data.validation)]
    if original.trained_on and original.trained_on.hashes is not None:
        hashes.append(original.trained_on.hashes)
    return TrainedImages.of(np.unique(np.concatenate(hashes)))


def _pruning_notes(original: LoadedModel) -> list[str]:
    count = sum(int(is_zero.sum()) for _, is_zero in pruned_entries(original.module))
    return [f"The {count:,} weight(s) that were exactly zero count as pruned, and stayed zero."] if count else []


def _reloaded(options: Options, weights: bytes, final_path: str) -> LoadedModel:
    """As the user will load it, so that the figures are those of the file."""
    with using_temporary_folder(), tempfile.TemporaryDirectory() as scratch:
        (file := Path(scratch, WEIGHTS)).write_bytes(weights)
        changes: dict[str, Any] = {"weights": (str(file),), "weights_key": None, "name": ("after",)}
        (loaded,) = candidates.load_models(options.model_copy(update=changes))
    return replace(loaded, source=loaded.source.replace(str(file), final_path))
