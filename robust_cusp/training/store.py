"""Trained models, cached by their recipe and data. An interrupted training goes on from its last epoch."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import cast

import numpy as np
import torch
from filelock import FileLock

from robust_cusp.data.partition import Partition
from robust_cusp.errors import InputError, first_line
from robust_cusp.models.model import Model
from robust_cusp.models.networks.network import Network, is_built_in
from robust_cusp.models.networks.recipe import Recipe
from robust_cusp.models.networks.record import TrainingRecord
from robust_cusp.models.networks.saving import SavedModel, load_model, save_model, weights_hash
from robust_cusp.runtime.devices import has_native_bf16, true_float32
from robust_cusp.runtime.processes import SOLO, ProcessGroup
from robust_cusp.runtime.progress import Progress, silent
from robust_cusp.runtime.storage import CACHE_VARIABLE, cache_folder, digest_of, read_sealed, write_sealed
from robust_cusp.scores.catalogue import outputs_of
from robust_cusp.training.batches import ResidentData
from robust_cusp.training.confidence import augmented_examples, fit_confidence
from robust_cusp.training.loop import Trainer
from robust_cusp.training.resuming import remaining_epochs
from robust_cusp.training.start import backbone_fingerprint, initial_network

TRAINING_VERSION = 2
"""Raise this when a change gives other weights for the same recipe, beyond rounding, or old ones will be reused."""
_SHOWN_CLASSES = 10


@dataclass(frozen=True)
class ModelStore:
    device: torch.device
    progress: Progress = silent
    group: ProcessGroup = SOLO

    def trained(self, recipe: Recipe, data: Partition, title: str | None = None) -> SavedModel:
        recipe = _without_unused_patterns(recipe)
        network = initial_network(recipe, data.train)
        arithmetic = [self.device.type, has_native_bf16(self.device), self.group.size]
        head = weights_hash(network.head)  # with the patterns, which may come from files
        inputs = [data.train.fingerprint, data.validation.fingerprint, data.train.class_names, head]
        if not is_built_in(network):
            inputs.append(backbone_fingerprint(network, data.train))
        settings = {name: value for name, value in asdict(recipe).items() if name != "pretrained"}  # which that shows
        key = digest_of([TRAINING_VERSION, settings, data.origin, inputs, arithmetic])[:24]
        folder = cache_folder() / "models" / f"{recipe.method}-{key}"
        with self._turn_at(folder):
            if saved := self._from_main(lambda: _cached(folder), network):
                return saved
            checkpoint = folder.with_suffix(".checkpoint")
            with true_float32(self.device):
                trained = self._train(network, recipe, data, checkpoint, title or recipe.method)
            if self.group.is_main:
                save_model(trained, folder)
                checkpoint.unlink(missing_ok=True)
            # Reading it back makes a first run the same as every later one.
            return cast(SavedModel, self._from_main(lambda: load_model(folder, trusted=True), network))

    def _from_main(self, read: Callable[[], SavedModel | None], network: Network) -> SavedModel | None:
        """The other processes get its contents, since a network on the user's backbone may not survive pickling."""
        saved = read() if self.group.is_main else None
        contents = self.group.from_main(lambda: saved and (saved.network.state_dict(), saved.training, saved.history))
        if self.group.is_main or not contents:
            return saved
        network = Network(network.architecture)
        network.load_state_dict(contents[0])
        network.record = contents[1]
        return SavedModel(network, contents[2])

    @contextmanager
    def _turn_at(self, folder: Path) -> Iterator[None]:
        """A second run that wants the same model waits here, then finds it cached."""
        lock = FileLock(folder.with_suffix(".lock"))

        def acquire() -> None:
            try:
                folder.parent.mkdir(parents=True, exist_ok=True)
                lock.acquire()
            except OSError as error:
                raise InputError(
                    f"Cannot write to the model cache ({first_line(error)}). Set {CACHE_VARIABLE} to a writable folder."
                ) from error
            for draft in folder.parent.glob(f".draft-*-{folder.name}*"):
                shutil.rmtree(draft) if draft.is_dir() else draft.unlink()

        self.group.from_main(acquire)
        try:
            yield
        finally:
            lock.release()

    def _train(self, network: Network, recipe: Recipe, data: Partition, checkpoint: Path, title: str) -> SavedModel:
        resident = ResidentData(data.train, self.device)
        trainer = Trainer(network, resident, recipe, self.group)
        kept: dict[str, list[torch.Tensor]] = {"history": []}
        shown = data.validation[np.unique(data.validation.labels, return_index=True)[1][:_SHOWN_CLASSES]]
        load, store = partial(read_sealed, checkpoint), partial(write_sealed, checkpoint)
        for _ in remaining_epochs(trainer, kept, load, store, self.progress, f"Training {title}"):
            if recipe.method == "cusp":
                with torch.no_grad():
                    surrogates = network(torch.from_numpy(shown.images()).to(self.device)).surrogate
                kept["history"].append(surrogates.sigmoid().cpu())

        errors = None
        if network.confidence is not None and self.group.is_main:
            examples = augmented_examples(network, resident, recipe)
            fit_confidence(network.confidence, examples, recipe.seed)
            errors = examples.errors
        labels = data.validation.labels
        right = outputs_of(Model.of(network, self.device), data.validation).prediction.cpu().numpy() == labels
        network.record = TrainingRecord(
            recipe=recipe,
            **data.origin,
            images=len(data.train),
            validation_accuracy=right.mean(),
            validation_recall={
                data.validation.class_names[one]: right[labels == one].mean() for one in np.unique(labels)
            },
            batch_parts=trainer.parts,
            confidence_errors=errors,
        )
        return SavedModel(network, torch.stack(kept["history"]) if kept["history"] else None)


def _without_unused_patterns(recipe: Recipe) -> Recipe:
    """To the other methods only a pattern's size matters, so one of them can be paired with several CUSP models."""
    same_size = recipe.pattern_size is None and recipe.patterns in ("orthogonal", "random", "separated")
    return replace(recipe, patterns=Recipe.patterns) if same_size and recipe.method != "cusp" else recipe


def _cached(folder: Path) -> SavedModel | None:
    try:
        return load_model(folder, trusted=True)
    except InputError:  # absent or damaged: train it again
        shutil.rmtree(folder, ignore_errors=True)
        return None
