"""The work behind `experiment`."""

from dataclasses import asdict
from typing import cast

from robust_cusp.api import candidates
from robust_cusp.api.runs import workspace
from robust_cusp.config.options import Options
from robust_cusp.config.requests import EXPERIMENT_OPTIONS, sample_count
from robust_cusp.data.partition import partition
from robust_cusp.evaluation.results import Study
from robust_cusp.evaluation.runs import read_run
from robust_cusp.evaluation.settings import METHODS
from robust_cusp.models.networks.recipe import Recipe
from robust_cusp.report import tables, terminal
from robust_cusp.report.study_findings import conclude_study
from robust_cusp.runtime.devices import true_float32
from robust_cusp.runtime.provenance import provenance
from robust_cusp.studies import corruption, failure, hardening, label_flip, ood
from robust_cusp.studies.setup import Setup

EXPERIMENTS = {
    "label-flip": label_flip,
    "ood": ood,
    "failure": failure,
    "corruption": corruption,
    "hardening": hardening,
}


def experiment_job(name: str, options: Options, recipe: Recipe) -> None:
    dataset = candidates.dataset_of(options)
    data = partition(dataset, candidates.preprocessing_of(options))
    own = {key: options[key] for key in (*EXPERIMENT_OPTIONS[name], "patterns", "norm") if key in options}
    inputs = {
        "--eps": options.get("eps"),
        "experiment": name,
        "the data": [data.train.fingerprint[:16], data.test.fingerprint[:16]],
        **candidates.pattern_hashes(options, recipe, data.train.class_names),
    }
    shown = dict(own)
    if "other" in own:
        own["other"] = ood.in_shape(candidates.dataset_of(options, "other"), data.test.shape)
        inputs["the other data"] = own["other"].test.fingerprint[:16]
    seeds = tuple(range(recipe.seed, recipe.seed + options.get("seeds", 1)))
    samples = sample_count(options, getattr(EXPERIMENTS[name], "DEFAULT_SAMPLES", None))

    with workspace(name, options, inputs) as space:
        if not space.finished:
            setup = Setup(
                dataset,
                data,
                recipe,
                space.store.trained,
                space.runtime,
                options.get("methods", METHODS),
                seeds,
                samples,
                own,
            )
            with true_float32(space.runtime.device):
                study = EXPERIMENTS[name].run(setup)
            training = {
                key: value
                for key, value in asdict(recipe).items()
                if key not in ("method", "seed", "surrogate", "dissolve")
            }
            study.record |= {
                "kind": "experiment",
                "experiment": name,
                "settings": {"methods": setup.methods, **training, **shown},
                "failed_trainings": setup.failed_trainings,
                "seeds": {"training": list(seeds)},
                **provenance(space.runtime.device, space.runtime.group.size),
                "data": {
                    "name": dataset.name,
                    "sha256": setup.test.fingerprint,
                    "images": len(setup.test),
                    "is_sample": dataset.is_sample,
                },
            }
            if space.folder:
                conclude_study(study)
                space.publish(study)
        elif space.folder:
            study = cast(Study, read_run(space.folder.path))
    if space.folder:
        terminal.show_findings(study.record["findings"])
        for table, title in study.record["shown_tables"].items():
            terminal.show_table(tables.frame_table(title, study.results[table]))
        print(f"\nReport: {space.folder.path / 'report.html'}")
