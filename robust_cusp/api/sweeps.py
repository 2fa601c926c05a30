"""Sweeps and reviews."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import nn

from robust_cusp.api import candidates
from robust_cusp.api.remedy import harden_options
from robust_cusp.api.result import Result
from robust_cusp.api.runs import publish, started
from robust_cusp.attacks.libraries import LibraryAttack
from robust_cusp.attacks.own import own_attack
from robust_cusp.attacks.registry import ATTACKS, REPLAY
from robust_cusp.attacks.replay import replay_attack
from robust_cusp.config.options import Options
from robust_cusp.config.requests import base_recipe, read_request, sweep_settings, training_seeds
from robust_cusp.data.masks import read_mask
from robust_cusp.data.partition import partition
from robust_cusp.data.pictures import preprocessed
from robust_cusp.data.split import Split
from robust_cusp.errors import InputError, exits_refused
from robust_cusp.evaluation.engine.meters import total_queries
from robust_cusp.evaluation.engine.sweep import Evaluation
from robust_cusp.evaluation.preparation.settling import fully_loaded
from robust_cusp.evaluation.preparation.subjects import Candidate
from robust_cusp.evaluation.records import TRAINED
from robust_cusp.evaluation.results import Sweep
from robust_cusp.evaluation.runs import RunFolder, read_run
from robust_cusp.evaluation.saved_images import ImageFolder
from robust_cusp.evaluation.seeds import SeedSweep
from robust_cusp.models.loading.loaded import LoadedModel
from robust_cusp.models.networks import saving
from robust_cusp.models.networks.recipe import METHODS
from robust_cusp.report.findings import QUICK_SETTING, conclude
from robust_cusp.report.page import write_report
from robust_cusp.runtime.devices import private_randomness
from robust_cusp.runtime.storage import digest_of
from robust_cusp.threats.masks import Mask

Epsilons = str | float | Iterable[str | float]
Models = Callable[..., Any] | str | os.PathLike[str] | Mapping[str, Callable[..., Any] | str]


def sweep(model: Models, data: Any, eps: Epsilons, **options: Any) -> Result:
    """Attack a model, or several by name, at each epsilon. The options are the command line's, with underscores.

    `data` is `(images, labels)`, a `Dataset`, a `DataLoader`, or anything that `--data` takes, with pixels from 0 to 1
    or 0 to 255. The model ends as it began. Bad input raises `InputError`.
    """
    if options.get("evidence") is not None:
        raise InputError("evidence is an option of review, which writes it. Call review, or leave it out.")
    return _from_python("attack", model, data, eps, options)


def review(model: Models, data: Any, eps: Epsilons, **options: Any) -> Result:
    """Like `sweep`, with the worst-case and adaptive attacks, 8-bit accuracy and evidence."""
    return _from_python("review", model, data, eps, options)


def load_model(folder: str | os.PathLike[str], trust_model: bool = False) -> nn.Module:
    """A model that `robust-cusp train` saved. It takes pixels from 0 to 1 and returns an `Output`.

    One whose backbone came from a factory runs that code, and so needs `trust_model`.
    """
    return saving.load_model(Path(folder), trust_model).network


@exits_refused()
def _from_python(kind: str, model: Models, data: Any, eps: Epsilons, options: dict[str, Any]) -> Result:
    models = {"model": list(model.values()), "name": list(model)} if isinstance(model, Mapping) else {"model": [model]}
    if data is None or not models["model"]:
        raise InputError(f"The {'data' if data is None else 'model'} is missing.")
    request = read_request(kind, options | models | {"data": data, "eps": eps})
    if request.threats:
        raise InputError("A list of threats is for the command line. From Python, call review once for each.")
    found, _ = run_sweep(kind, request)
    return Result(cast(Sweep, found))


def mask_of(options: Options) -> Mask | None:
    if options.mask is None:
        return None
    pixels, source = read_mask(options.mask), options.mask if isinstance(options.mask, str) else "the mask"
    return Mask(source, pixels.shape[0], pixels.shape[1], np.packbits(pixels).tobytes().hex())


def run_sweep(
    kind: str, options: Options, command: str | None = None, is_recognised_later: bool = False
) -> tuple[Sweep | None, Path | None]:
    """The result and its folder. Only the main process has them.

    `is_recognised_later` spares a service the queries that show that a finished run is of this very model.
    """
    settings, recipe = sweep_settings(options, review=kind == "review"), base_recipe(options, kind)
    settings = replace(settings, mask=mask_of(options))
    dataset, seeds = candidates.dataset_of(options), training_seeds(options)
    (scores, score_hashes), (functions, attack_hashes) = map(
        candidates.own_functions, (options.scores, options.attacks)
    )
    for attack in (ATTACKS[name] for name in settings.attacks if name in ATTACKS and ATTACKS[name].is_library):
        # A missing library or an unknown setting fails now, not after training.
        LibraryAttack(attack.name, settings.steps_of(attack), settings.attack_settings.get(attack.name, {}))
    entrants: list[Candidate] = []
    if options.model:
        with private_randomness(settings.seed, torch.device("cpu")):  # a model built without weights starts at random
            models, surrogates = candidates.load_models(options), candidates.load_surrogates(options)
        entrants = candidates.given_candidates(models, dataset, scores, bool(options.classes))
        entrants = [replace(fully_loaded(entrant), surrogates=surrogates) for entrant in entrants]
        dataset = entrants[0].dataset
    else:
        data = partition(dataset, candidates.preprocessing_of(options))
        dataset = replace(dataset, test=dataset.test[data.test.positions])
    used = dataset.test.stratified(settings.samples, settings.seed)
    own_attacks = {name: own_attack(name, function) for name, function in functions.items()}
    if options.replay is not None:
        replayed, positions = candidates.replayed_images(options, dataset.test, used)
        own_attacks[REPLAY] = replay_attack(replayed, positions, max(settings.eps))

    def inputs() -> dict[str, Any]:
        hashes: dict[str, Any] = {"the scores' code": score_hashes, "the attacks' code": attack_hashes}
        if settings.mask:
            hashes["the mask"] = digest_of(settings.mask.bits)[:16]
        if options.replay is not None:
            hashes["the replayed images"] = Split.whole(replayed, np.zeros(replayed.count, int)).fingerprint
        if not options.model:
            hashes["the data"] = [data.train.fingerprint[:16], data.test.fingerprint[:16]]
            return hashes | candidates.training_inputs(options, recipe, data.train)
        hashes["the weights"] = [str(model.fingerprint)[:16] for model in models]
        hashes["the surrogates"] = [model.fingerprint for model in surrogates]
        hashes["the models' code"] = [model.code_sha256 for model in models]
        return hashes | {"the data": preprocessed(used, models[0].preprocessing)[0].fingerprint}

    with started(kind, options, inputs, command) as run:

        def trained(seed: int) -> list[Candidate]:
            titles = {method: method + f", seed {seed}" * (len(seeds) > 1) for method in options.methods or METHODS}
            return [
                Candidate(
                    LoadedModel.from_network(method, TRAINED, saved.network), dataset, data, scores, just_trained=True
                )
                for method, title in titles.items()
                for saved in [run.store.trained(replace(recipe, method=method, seed=seed), data, title)]
            ]

        # Our own models, scores and attacks are known by their recipe and the version.
        if not options.model and (scores or functions or not run.finished):
            if dataset.is_sample:
                run.say(QUICK_SETTING)
            entrants = trained(seeds[0])
        for entrant in entrants:
            candidates.require_access(options, settings, entrant.loaded)
            if total := total_queries(entrant, settings):
                run.say(
                    f"{entrant.loaded.name} will be sent at most {total:,} queries: {settings.query_limit:,} an image."
                )
        image_folder = (
            partial(_image_folder, run.folder) if settings.save_images or not (command or run.folder) else None
        )
        runtime = run.runtime.for_seed(seeds[0]) if len(seeds) > 1 else run.runtime
        evaluation = Evaluation(entrants, settings, runtime, own_attacks, image_folder)
        if run.finished:
            if run.folder is None:
                return None, None
            is_taken_on_trust = is_recognised_later and all(one.loaded.fingerprint is None for one in entrants)
            to_recognise = evaluation if entrants and not is_taken_on_trust else None
            return _reused(to_recognise, run.folder, run.say), run.folder.path
        result = evaluation.run()
        if len(seeds) > 1:
            later = {
                seed: replace(evaluation, candidates=trained(seed), runtime=run.runtime.for_seed(seed)).run()
                for seed in seeds[1:]
            }
            result = SeedSweep.of({seeds[0]: result} | later)
        if not run.runtime.group.is_main:
            return None, None
        for record, own, one in zip(result.record.models, candidates.for_each_model(options), entrants, strict=False):
            record.harden_with = harden_options(own, dataset) if one.loaded.access == "weights" else None
        conclude(result)
        result.record.command, result.record.seconds = command, run.seconds
        if run.folder:
            publish(result, run.folder)
        return result, run.folder.path if run.folder else None


def _image_folder(folder: RunFolder | None, work: str) -> ImageFolder:
    return ImageFolder(folder.unfinished / f"images-{work}") if folder else ImageFolder.temporary()


def _reused(evaluation: Evaluation | None, folder: RunFolder, say: Callable[[str], None]) -> Sweep:
    result = cast(Sweep, read_run(folder.path))
    if evaluation and (change := evaluation.changed_since(result)):
        raise InputError(
            f"{folder.path} already holds another run, which is never overwritten: {change}. Give a new --out."
        )
    if result.settings.save_images:
        folder.require_whole_images()
    if changed := folder.set_aside_changed():
        say(f"{', '.join(changed)} had changed. Writing anew, and keeping each as NAME.changed.")
        folder.write_tables(result)
        write_report(result, folder.path)
    return result
