"""The work behind `attack`, `review` and `train`."""

from dataclasses import asdict, replace
from typing import Any, cast

import torch

from robust_cusp.api import candidates
from robust_cusp.api.runs import workspace
from robust_cusp.config.options import Options
from robust_cusp.data.partition import partition
from robust_cusp.data.pictures import preprocessed
from robust_cusp.errors import InputError
from robust_cusp.evaluation.engine.sweep import changed_since, check_libraries, run_sweep
from robust_cusp.evaluation.preparation.subjects import Candidate
from robust_cusp.evaluation.results import Sweep
from robust_cusp.evaluation.runs import read_record, read_run
from robust_cusp.evaluation.settings import METHODS, SweepSettings
from robust_cusp.models.loading.formats import LoadedModel
from robust_cusp.models.networks.recipe import Recipe
from robust_cusp.models.networks.saving import load_model, save_model, weights_hash
from robust_cusp.report import tables, terminal
from robust_cusp.report.findings import QUICK_SETTING, conclude, heading
from robust_cusp.report.page import write_report
from robust_cusp.report.style import house_style
from robust_cusp.report.surrogates import sharpening_figure
from robust_cusp.report.wording import percent
from robust_cusp.runtime.devices import private_randomness
from robust_cusp.runtime.provenance import provenance


def sweep_job(options: Options, settings: SweepSettings, recipe: Recipe) -> bool:
    """Returns whether the run passed. A sweep with no gate asks for figures alone, and always does."""
    dataset = candidates.dataset_of(options)
    scores, score_hashes = candidates.own_scores(options)
    check_libraries(settings)
    inputs: dict[str, Any] = {"--eps": settings.eps, "the scores' code": score_hashes}
    entrants: list[Candidate] = []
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
        # Our own models and scores are known by their recipe and the version.
        if "model" not in options and (scores or not space.finished):
            if dataset.is_sample and space.folder:
                terminal.say(QUICK_SETTING)
            held_out = replace(dataset, test=dataset.test[data.test.positions])
            for method in options.get("methods", METHODS):
                saved = space.store.trained(replace(recipe, method=method), data)
                model = LoadedModel.from_saved(method, "trained by robust-cusp", saved)
                entrants.append(Candidate(model, held_out, data, scores, just_trained=True))
        if not space.finished:
            sweep = run_sweep(entrants, settings, space.runtime)
            if space.folder:
                conclude(sweep)
                space.publish(sweep)
        elif space.folder:
            sweep = cast(Sweep, read_run(space.folder.path))
            if entrants and (change := changed_since(sweep, entrants, settings, space.runtime)):
                raise InputError(
                    f"{space.folder.path} already holds another run, which is never overwritten: {change} changed "
                    "since then, so the model or a score is no longer the same, or is random. Give a new --out."
                )
            if changed := space.folder.set_aside_changed(sweep.record):
                terminal.say(f"{', '.join(changed)} had changed. Writing anew, and keeping each as NAME.changed.")
                space.folder.write_tables(sweep)
                write_report(sweep, space.folder.path)
    if space.folder is None:
        return True
    _show(sweep)
    print(f"\nReport: {space.folder.path / 'report.html'}")
    return sweep.record["verdict"] == "pass" or not (settings.review or settings.is_gated)


def _show(sweep: Sweep) -> None:
    terminal.show_findings(sweep.record["findings"], heading(sweep.record))
    if sweep.settings["review"]:
        terminal.show_table(tables.review_table(sweep, most=8))
    else:
        terminal.show_table(tables.accuracy_table(sweep, most=8 if terminal.console().width >= 100 else 5))
        terminal.show_table(tables.detection_table(sweep, most=3))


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
                        captioned = sharpening_figure(saved.history.numpy())
                    (space.folder.path / "surrogates.png").write_bytes(captioned.encoded("png"))
            record = {
                "kind": "train",
                "settings": asdict(recipe),
                **provenance(space.runtime.device, space.runtime.group.size),
            }
            space.folder.finish(record | {"models": {method: saved.training for method, saved in trained.items()}})
    if space.folder:
        for method in methods if space.finished else ():
            load_model(space.folder.path / method)  # which refuses a damaged one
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
