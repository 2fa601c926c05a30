"""The work behind `attack`, `review` and `train`."""

from dataclasses import asdict, replace
from typing import Any, cast

import torch

from robust_cusp.cli import candidates
from robust_cusp.cli.options import Options
from robust_cusp.cli.workspace import workspace
from robust_cusp.data.partition import partition
from robust_cusp.data.pictures import preprocessed
from robust_cusp.experiments.evasion import check_libraries, run_sweep
from robust_cusp.experiments.subjects import Candidate
from robust_cusp.hardware import private_randomness
from robust_cusp.models.loading import LoadedModel
from robust_cusp.models.saving import save_model, weights_hash
from robust_cusp.provenance import provenance
from robust_cusp.report import tables, terminal
from robust_cusp.report.findings import QUICK_SETTING, conclude
from robust_cusp.report.style import house_style
from robust_cusp.report.surrogates import sharpening_plate
from robust_cusp.report.wording import percent
from robust_cusp.results import Sweep
from robust_cusp.runs import read_record, read_run
from robust_cusp.settings import METHODS, SweepSettings
from robust_cusp.training.recipe import Recipe


def sweep_job(options: Options, settings: SweepSettings, recipe: Recipe) -> bool:
    """Returns whether every gate passed."""
    dataset = candidates.dataset_of(options)
    scores, score_hashes = candidates.own_scores(options)
    check_libraries(settings)
    inputs: dict[str, Any] = {"--eps": settings.eps, "the scores' code": score_hashes}
    if "model" in options:
        with private_randomness(settings.seed, torch.device("cpu")):  # a model built without weights starts at random
            models = candidates.load_models(options)
        entrants = candidates.given_candidates(models, dataset, scores, "classes" in options)
        chosen = entrants[0].dataset.test.stratified(settings.samples, settings.seed)
        inputs["the weights"] = [weights_hash(model.module)[:16] for model in models]
        inputs["the models' code"] = [model.code_sha256 for model in models]
        inputs["the data"] = preprocessed(chosen, models[0].preprocessing)[0].fingerprint
    else:
        data = partition(dataset, candidates.preprocessing_of(options))
        inputs["the data"] = [data.train.fingerprint[:16], data.test.fingerprint[:16]]
        inputs |= candidates.pattern_hashes(options, recipe, data.train.class_names)

    with workspace("review" if settings.review else "attack", options, inputs) as space:
        if not space.finished:
            if "model" not in options:
                if dataset.is_sample and space.folder:
                    terminal.say(QUICK_SETTING)
                held_out = replace(dataset, test=dataset.test[data.test.positions])
                entrants = []
                for method in options.get("methods", METHODS):
                    saved = space.store.trained(replace(recipe, method=method), data)
                    model = LoadedModel.from_saved(method, "trained by robust-cusp", saved)
                    entrants.append(Candidate(model, held_out, data, scores, just_trained=True))
            sweep = run_sweep(entrants, settings, space.place)
            if space.folder:
                conclude(sweep)
                space.publish(sweep)
        elif space.folder:
            sweep = cast(Sweep, read_run(space.folder.path))
    if space.folder is None:
        return True
    _show(sweep)
    print(f"\nReport: {space.folder.path / 'report.html'}")
    return all(gate["passed"] for gate in sweep.record["gates"])


def _show(sweep: Sweep) -> None:
    if sweep.settings["review"]:
        terminal.show_table(tables.review_table(sweep, most=8))
    else:
        terminal.show_table(tables.accuracy_table(sweep, most=8 if terminal.console().width >= 100 else 5))
        terminal.show_table(tables.detection_table(sweep, most=3))
    # The tables have just shown an attack run's results; its page spells them out.
    told = () if sweep.settings["review"] else ("robustness", "detector")
    terminal.show_findings(finding for finding in sweep.record["findings"] if finding["id"] not in told)


def train_job(options: Options, recipe: Recipe) -> None:
    dataset = candidates.dataset_of(options)
    data = partition(dataset, candidates.preprocessing_of(options))
    methods = options.get("methods", METHODS)
    inputs: dict[str, Any] = {"the data": data.train.fingerprint, "batch size": recipe.batch_size}
    inputs |= candidates.pattern_hashes(options, recipe, data.train.class_names)
    with workspace("train", options, inputs) as space:
        trained = (
            {}
            if space.finished
            else {method: space.store.trained(replace(recipe, method=method), data) for method in methods}
        )
        if space.folder and trained:
            for method, saved in trained.items():
                if not (space.folder.path / method).exists():
                    save_model(saved, space.folder.path / method)
                if saved.history is not None:
                    with house_style():
                        plate = sharpening_plate(saved.history.numpy())
                    (space.folder.path / "surrogates.png").write_bytes(plate.encoded("png"))
            record = {
                "kind": "train",
                "settings": asdict(recipe),
                **provenance(space.place.device, space.place.team.size),
            }
            space.folder.finish(record | {"models": {method: saved.training for method, saved in trained.items()}})
    if space.folder:
        rows = [
            [
                method,
                str(space.folder.path / method),
                percent(facts["validation_accuracy"]),
                percent(min(facts["validation_recall"].values())),
            ]
            for method, facts in read_record(space.folder.path)["models"].items()
        ]
        terminal.show_table(
            tables.Table("Saved models", ["Method", "Folder", "Validation accuracy", "Lowest class recall"], rows, 2)
        )
