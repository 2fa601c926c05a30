"""The work behind `experiment`."""

from dataclasses import asdict
from typing import cast

from robust_cusp.cli import candidates
from robust_cusp.cli.options import Options
from robust_cusp.cli.requests import EXPERIMENT_OPTIONS, sample_count
from robust_cusp.cli.workspace import workspace
from robust_cusp.data.partition import partition
from robust_cusp.experiments import corruption, failure, hardening, label_flip, ood
from robust_cusp.experiments.study import Setup
from robust_cusp.hardware import true_float32
from robust_cusp.provenance import provenance
from robust_cusp.report import tables, terminal
from robust_cusp.report.study_findings import conclude_study
from robust_cusp.results import Study
from robust_cusp.runs import read_run
from robust_cusp.settings import METHODS
from robust_cusp.training.recipe import Recipe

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
                space.place,
                options.get("methods", METHODS),
                seeds,
                samples,
                own,
            )
            with true_float32(space.place.device):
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
                **provenance(space.place.device, space.place.team.size),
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
