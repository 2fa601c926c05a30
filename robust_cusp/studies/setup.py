"""What the experiments share: their settings, their models, and tables over seeds."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.special import expit

from robust_cusp.attacks.judge import Judge
from robust_cusp.config.options import EXPERIMENT_OPTIONS, Options
from robust_cusp.config.requests import training_seeds
from robust_cusp.data.partition import Partition
from robust_cusp.data.split import Dataset, Split
from robust_cusp.evaluation.engine.sweep import data_record
from robust_cusp.evaluation.preparation.preflight import first_images, near_chance
from robust_cusp.evaluation.preparation.subjects import scored
from robust_cusp.evaluation.records import StudyRecord
from robust_cusp.models.model import Model
from robust_cusp.models.networks.recipe import METHODS, Recipe
from robust_cusp.models.networks.record import TrainingRecord
from robust_cusp.models.networks.saving import SavedModel
from robust_cusp.models.output import Score
from robust_cusp.runtime.context import Runtime
from robust_cusp.runtime.provenance import provenance
from robust_cusp.scores.catalogue import Catalogue


@dataclass(frozen=True)
class Scorer:
    """A trained model, with every score that it can have."""

    name: str
    method: str
    """For a model of the user's, that whose scores it has."""
    catalogue: Catalogue
    test: Split
    training: TrainingRecord | None
    other: Split | None = None
    """What --other names, in the shape of the test images."""
    prefix: str | None = None
    """For a model of the user's, what tells its scores from the other models'."""

    def read(self, split: Split, *names: str, **own: Score) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Predictions and scores."""
        return scored(Judge(self.catalogue.model, self.scores(*names) | own), split)

    def scores(self, *names: str) -> dict[str, Score]:
        return {name: score for name in names if (score := self.catalogue.get(name))}


@dataclass(frozen=True)
class Setup:
    dataset: Dataset
    partitioned: Partition | None
    """None if the models are given, and not trained."""
    recipe: Recipe
    train: Callable[[Recipe, Partition, str], SavedModel]
    runtime: Runtime
    options: Options
    samples: int | None = None
    other: Dataset | None = None
    given: Sequence[Scorer] = ()
    failed_trainings: dict[str, str] = field(default_factory=dict)
    """Filled as models are trained: what shows that each of these stayed near chance."""

    @property
    def data(self) -> Partition:
        assert self.partitioned is not None
        return self.partitioned

    @property
    def methods(self) -> tuple[str, ...]:
        return self.options.methods or METHODS

    @property
    def seeds(self) -> range:
        return training_seeds(self.options)

    def record(self, **own: Any) -> StudyRecord:
        """Once the models are trained. `own` fills the fields that only this experiment has."""
        name, varied = str(self.options.experiment), ("method", "seed", "surrogate", "dissolve")
        training = {key: value for key, value in asdict(self.recipe).items() if key not in varied}
        return StudyRecord(
            kind="experiment",
            experiment=name,
            settings=({} if self.given else {"methods": self.methods, **training})
            | self.options.given(*EXPERIMENT_OPTIONS[name], "patterns", "norm"),
            failed_trainings=self.failed_trainings,
            seeds={"training": list(self.seeds)},
            **provenance(self.runtime.device, self.runtime.group.size),
            data=data_record(self.dataset, self.test),
            **own,
        )

    @property
    def test(self) -> Split:
        return self.given[0].test if self.given else self.data.test.stratified(self.samples, self.seeds[0])

    def scorers(self, seed: int, changes: Callable[[str], dict[str, Any]] = lambda method: {}) -> Iterable[Scorer]:
        """The user's models, or else one of each method."""
        return self.given or (self.model(method, seed, **changes(method)) for method in self.methods)

    def model(
        self,
        method: str,
        seed: int,
        data: Partition | None = None,
        note: str = "",
        spoilt: bool = False,
        **changes: Any,
    ) -> Scorer:
        data = data or self.data
        title = ", ".join(filter(None, [method, note, f"seed {seed}" * (len(self.seeds) > 1)]))
        saved = self.train(replace(self.recipe, method=method, seed=seed, **changes), data, title)
        # Labels that were spoilt on purpose may well bring a model down.
        if not spoilt and (seen := near_chance(saved.training)):
            self.failed_trainings[title] = seen
        model = Model.of(saved.network, self.runtime.device, self.runtime.batch_size)
        with torch.no_grad():
            sample = model(first_images(data.validation, self.runtime.device))
        catalogue = Catalogue(model, sample, data.train, data.validation, seed)
        return Scorer(method, method, catalogue, self.test, saved.training)


def as_uncertainty(name: str, values: np.ndarray) -> np.ndarray:
    """Scores that are log-odds, turned into one minus the confidence, so that their means can be read."""
    return expit(values.astype(float)) if name in ("max-softmax", "dirichlet-tcp") else values.astype(float)


def over_seeds(table: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    """Each measure's mean over seeds, and its standard deviation, which one seed leaves undefined."""
    groups = table.drop(columns="seed").groupby(keys, sort=False)
    means, spreads = groups.mean(), groups.std().add_suffix("_sd")
    paired = [column for name in means for column in (name, f"{name}_sd")]
    return means.join(spreads)[paired].assign(seeds=groups.size()).reset_index()
