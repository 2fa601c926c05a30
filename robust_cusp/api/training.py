"""Training and saving models."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from robust_cusp.api import candidates
from robust_cusp.api.runs import started
from robust_cusp.config.options import Options
from robust_cusp.config.requests import base_recipe
from robust_cusp.data.partition import partition
from robust_cusp.evaluation.records import TrainRecord
from robust_cusp.models.networks.recipe import METHODS
from robust_cusp.models.networks.record import TrainingRecord
from robust_cusp.models.networks.saving import load_model, save_model
from robust_cusp.report.style import house_style
from robust_cusp.report.surrogates import sharpening_figure
from robust_cusp.runtime.provenance import provenance


def run_training(options: Options, command: str) -> dict[Path, TrainingRecord]:
    """The saved models by folder. Only the main process has them."""
    recipe, methods = base_recipe(options, "train"), options.methods or METHODS
    data = partition(candidates.dataset_of(options), candidates.preprocessing_of(options))
    inputs: dict[str, Any] = {"the data": data.train.fingerprint, "batch size": recipe.batch_size}
    inputs |= candidates.training_inputs(options, recipe, data.train)
    with started("train", options, inputs.copy, command) as run:
        trained = {name: run.store.trained(replace(recipe, method=name), data) for name in methods if not run.finished}
        if run.folder is None:
            return {}
        folder = run.folder.path
        for method, saved in trained.items():
            if not (folder / method).exists():
                save_model(saved, folder / method)
            if saved.history is not None:
                with house_style():
                    captioned = sharpening_figure(saved.history.numpy())
                (folder / "surrogates.png").write_bytes(captioned.encoded("png"))
        # Reading them back also refuses a damaged one.
        models = {method: load_model(folder / method, trusted=True).training for method in methods}
        if trained:
            machine = provenance(run.runtime.device, run.runtime.group.size)
            run.folder.finish(TrainRecord(kind="train", command=command, settings=recipe, models=models, **machine))
    return {folder / method: record for method, record in models.items()}
