"""What `run.json` holds. A field that an earlier release did not write needs a default here, or a migration."""

from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel

from robust_cusp.attacks.checks.kinds import Check
from robust_cusp.attacks.registry import converges
from robust_cusp.evaluation.settings import Limits, SweepSettings
from robust_cusp.models.answers import NO_ANSWER, Access
from robust_cusp.models.networks.recipe import Recipe
from robust_cusp.models.networks.record import TrainingRecord
from robust_cusp.scores.names import OWN_SCORES
from robust_cusp.threats.registry import DEFAULT_THREAT

FORMAT_VERSION = 5
TRAINED = "trained by robust-cusp"
"""The source of a model that the run itself trained."""
Status = Literal["ungated", "pass", "inconclusive", "fail"]
"""From the mildest to the gravest. A conclusive run with no gate is ungated."""


@dataclass(frozen=True)
class Finding:
    id: str
    severity: str
    """critical, warning or info."""
    message: str


class GateRecord(BaseModel):
    gate: str
    model: str
    value: float
    limit: float
    eps: float | None = None
    """Where `value` was measured: at the epsilon that the gate names, or else at the worst."""
    is_at_one_eps: bool = False
    status: Status
    passed: bool
    reasons: list[str]
    images_needed: int | None = None
    """If the images were too few for a pass, how many distinct ones would settle it."""
    message: str


class DataRecord(BaseModel):
    name: str
    sha256: str
    images: int
    available: int | None = None
    notes: list[str] = []
    is_sample: bool
    copies: dict[int, int] = {}
    """For each image that has the very pixels of an earlier one, that one's index."""


class TargetClass(BaseModel):
    """The images of the target's own class. They are not attacked, but count in clean accuracy."""

    sha256: str
    predictions: dict[int, int]
    """By index."""
    not_drawn: int
    """How many more the test set has."""


class ModelRecord(BaseModel):
    name: str
    source: str
    weights_sha256: str | None
    notes: list[str] = []
    code_sha256: str | None
    data_sha256: str
    image_shape: list[int]
    preprocessing: str
    mean: list[float]
    std: list[float]
    class_names: list[str]
    labels_present: list[int]
    scores: list[str]
    targets: list[str]
    """The scores that `adaptive` aimed at."""
    own_score: str
    thresholds_from: str
    threshold_images: int
    training: TrainingRecord | None
    ce_tcp_errors: int | None = None
    checks: list[Check]
    attacks: list[str] = []
    search_precision: str = "float32"
    counts: dict[str, int] = {}
    evidence: int = 0
    access: Access = "weights"
    queries: int | None = None
    """All that it was sent as a black box."""
    target: int | None = None
    """The class that the attacks aimed at."""
    target_class: TargetClass | None = None
    """None with no target, and before format 5."""
    surrogates: list[str] = []
    harden_with: list[str] | None = None
    """The options of `robust-cusp harden` for this model and its data, if it can be hardened."""

    def doubts(self, *scores: str) -> tuple[Check, ...]:
        """The failed checks, on the model or on these scores, that nothing cured."""
        return tuple(check for check in self.checks if check.in_doubt and check.score in (None, *scores))

    @property
    def has_strong_attack(self) -> bool:
        """One that converges. The others cannot show that a model is robust."""
        return any(map(converges, self.attacks))

    def class_name(self, prediction: int) -> str:
        return "no answer" if prediction == NO_ANSWER else self.class_names[prediction]

    @property
    def method_score(self) -> str:
        """The one that its method brings, whichever were attacked."""
        return next((score for score in reversed(OWN_SCORES.values()) if score in self.scores), "max-softmax")

    @property
    def errors_trained_on(self) -> dict[str, int]:
        """For each of its confidence networks."""
        counts = {"dirichlet-tcp": self.training and self.training.confidence_errors, "ce-tcp": self.ce_tcp_errors}
        return {score: count for score, count in counts.items() if isinstance(count, int)}


class RunRecord(BaseModel):
    format_version: int = FORMAT_VERSION
    kind: str
    command: str | None = None
    date: str
    versions: dict[str, str]
    device: str
    hardware: str
    processes: int
    seconds: float = 0.0
    """Of the attempt that finished it."""


class JudgedRecord(RunRecord):
    verdict: Status | None = None
    """None until the run has been concluded, as are its gates and findings."""
    gates: list[GateRecord] = []
    findings: list[Finding] = []

    @property
    def status(self) -> Status:
        """The verdict of a run that has been concluded."""
        assert self.verdict is not None
        return self.verdict

    @property
    def blocks_release(self) -> bool:
        """The exit status is 1, and a JUnit test fails. With no gate, `attack` and `harden` ask for figures alone."""
        return self.verdict in ("fail", "inconclusive") and (bool(self.gates) or self.kind not in ("attack", "harden"))


class TrainRecord(RunRecord):
    settings: Recipe
    models: dict[str, TrainingRecord]


class HardeningRecord(BaseModel):
    loss: str
    steps: int
    eps: float
    settings: dict[str, Any]
    images: int
    validation_images: int
    epochs: list[tuple[float, float]]
    """After each, validation accuracy under PGD and on clean images."""
    kept_epoch: int
    test_from_pool: bool
    """The data had no training part, so it is used up."""
    weights: str = ""


class SweepRecord(JudgedRecord):
    settings: SweepSettings
    seeds: dict[str, int]
    data: DataRecord
    models: list[ModelRecord]
    models_by_seed: dict[int, list[ModelRecord]] = {}
    """Empty unless there were several trainings."""
    passes: dict[str, int]
    hardening: HardeningRecord | None = None
    """Only from `harden`, whose two models are the original and the hardened one."""


class ComparisonRecord(JudgedRecord):
    old: str
    new: str
    settings: SweepSettings
    data: DataRecord
    max_drop: Limits | None
    doubted: list[str]
    """The curves whose attacks may not have worked."""
    leading_eps: dict[str, float]
    """For each model, the epsilon that its first screen and its table of classes are about."""
    tables: list[str]


class SuiteRecord(JudgedRecord):
    data: DataRecord
    threats: list[str]
    """The folder of each threat's own review."""
    counted_eps: list[float]
    """The size at which each counts toward surviving them all."""
    fail_under: float | None
    """For the share that survives them all."""


class StudyRecord(RunRecord):
    experiment: str
    settings: dict[str, Any]
    seeds: dict[str, list[int]]
    data: DataRecord
    given_models: dict[str, str] = {}
    """Their sources by name, if they came as --model."""
    failed_trainings: dict[str, str] = {}
    title: str = ""
    method: str = ""
    tables: list[str] = []
    shown_tables: dict[str, str] = {}
    findings: list[Finding] = []
    # Each of these is filled by one experiment.
    pairs: list[tuple[str, str]] = []
    held_out_classes: dict[str, list[str]] = {}
    other_data: str | None = None
    trained_eps: float = 0.0
    norm: str = DEFAULT_THREAT
    inconclusive: list[str] = []


@dataclass(frozen=True)
class Evidence:
    """A row of `evidence/index.csv`, and its file."""

    file: str
    index: int
    eps: float
    label: int
    prediction: int
    model: str
    png: bytes
