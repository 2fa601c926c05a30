"""Every option once. The command line, TOML files and Python calls are all read by this schema."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any

from pydantic import BaseModel, PrivateAttr, ValidationError, ValidationInfo, field_validator

from robust_cusp.attacks.registry import attack_forms
from robust_cusp.config import values as v
from robust_cusp.errors import InputError, unknown_name
from robust_cusp.evaluation.settings import EFFORTS, Limits
from robust_cusp.models.answers import ACCESSES, Access
from robust_cusp.models.networks.recipe import HARDENING_LOSSES, METHODS
from robust_cusp.threats.epsilon import MAX_POINTS, parse_eps
from robust_cusp.threats.registry import THREATS

Size = tuple[int, int]
Channels = tuple[float, ...]
_SWEEPS, _TRAINERS, _ATTACKERS = "attack review", "attack train experiment", "attack review experiment"
_LOADERS, _TUNERS, _ALL = f"{_ATTACKERS} harden", f"{_TRAINERS} harden", f"{_ATTACKERS} train harden"
_GATES = "Gates (exit status 1)"
EXPERIMENT_OPTIONS = {
    "label-flip": ("rates", "pairs"),
    "ood": ("other",),
    "failure": (),
    "corruption": (),
    "hardening": ("eps", "points", "effort"),
}


@dataclass(frozen=True)
class Option:
    panel: str
    commands: str
    metavar: str
    parse: v.Parser
    help: str
    """Empty for one that the command line does not offer."""
    repeatable: bool = False
    needs: str | None = None
    """An earlier option that `parse` takes too, if it is given."""


class Options(BaseModel, frozen=True, extra="forbid"):
    """Those that the user did not give are None. Their defaults stand with the settings that they fill."""

    # fmt: off
    points: Annotated[int | None, Option("Attacks", _ATTACKERS, "N", v.whole(1, MAX_POINTS),
        "Points in a range FROM:TO. Default: 8.")] = None
    eps: Annotated[tuple[float, ...] | None, Option("Attacks", _LOADERS, "SIZES", parse_eps,
        "Attack sizes for pixels from 0 to 1: 0.03, 8/255, a comma list, FROM:TO or FROM:TO:STEP.",
        needs="points")] = None
    attacks: Annotated[dict[str, Any] | None, Option("Attacks", _SWEEPS, "LIST", v.attacks,
        f"From {', '.join(attack_forms())}; or your own as FILE.py:FUNCTION. "
        "Default for attack: fgm,fgsm,pgd,adaptive, and with --seeds or --target worst-case too. "
        "Beyond linf and l2: worst-case,adaptive. "
        "A review always runs worst-case and adaptive.")] = None
    norm: Annotated[str | None, Option("Attacks", _ALL, "NORM", v.choice("norm", THREATS),
        "What epsilon is: the change to each pixel (linf, the default); the change's length (l2) or sum (l1); a number "
        "of pixels (l0); a square's side in pixels (patch); degrees, with a shift (spatial).")] = None
    target: Annotated[str | None, Option("Attacks", _SWEEPS, "CLASS", v.key,
        "Only this answer is a success: a name or a number. Images of that class are left out.")] = None
    mask: Annotated[Any, Option("Attacks", _SWEEPS, "FILE", v.source,
        "A picture or .npy file of the model's input size. Only its white pixels may change.")] = None
    threats: Annotated[tuple[dict[str, Any], ...] | None, Option("Attacks", "review", "", v.threats, "")] = None
    steps: Annotated[int | None, Option("Attacks", f"{_SWEEPS} harden", "N", v.whole(1, 100_000),
        "Iterations of pgd (20) and apgd (100).")] = None
    effort: Annotated[str | None, Option("Attacks", _LOADERS, "LEVEL", v.choice("effort", EFFORTS),
        "How hard worst-case and adaptive try: quick, standard (default) or thorough.")] = None
    scores: Annotated[dict[str, Any] | None, Option("Attacks", _SWEEPS, "LIST", v.scores,
        "Scores for adaptive to aim at: names, 'all', or your own as FILE.py:FUNCTION. "
        "Default: each model's own.")] = None
    replay: Annotated[Any, Option("Attacks", _SWEEPS, "FILE", v.source,
        "Attacked images from elsewhere (.npy, .npz or .pt), to be judged as the attack 'replay'.")] = None
    access: Annotated[Access | None, Option("Attacks", _SWEEPS, "LEVEL", v.choice("access", ACCESSES),
        "What the attacker has: weights, scores or labels. Default: the most that the model allows.")] = None
    queries: Annotated[int | None, Option("Attacks", _SWEEPS, "N", v.whole(10, 10**7),
        "With scores or labels: a hard limit for an image, on average. Default: 10,000. "
        "With the weights, it adds an outsider's curves.")] = None
    surrogate: Annotated[tuple[Any, ...] | None, Option("Your model", _SWEEPS, "MODEL", v.repeated(v.source),
        "A differentiable relative, such as the float original, to transfer attacks from.", True)] = None
    surrogate_weights: Annotated[tuple[str, ...] | None, Option("Your model", _SWEEPS, "FILE", v.repeated(v.key),
        "As --weights, for each --surrogate.", True)] = None
    attack_settings: Annotated[dict[str, dict[str, Any]] | None, Option("Attacks", _SWEEPS, "", v.tables, "")] = None

    model: Annotated[tuple[Any, ...] | None, Option("Your model", _LOADERS, "MODEL", v.repeated(v.source),
        "A saved model folder, FILE.py:FUNCTION, MODULE:FUNCTION, timm:NAME, torchvision:NAME, hf:NAME, .onnx, "
        "TorchScript or .pt2. Repeat it to compare models.", True)] = None
    weights: Annotated[tuple[str, ...] | None, Option("Your model", _LOADERS, "FILE", v.repeated(v.key),
        "A safetensors file or torch checkpoint; one for each model that takes weights, or 'none'.", True)] = None
    weights_key: Annotated[tuple[str, ...] | None, Option("Your model", _LOADERS, "KEY", v.repeated(v.key),
        "Which weights of a checkpoint that holds several, such as state_dict_ema.", True)] = None
    output: Annotated[tuple[str, ...] | None, Option("Your model", _LOADERS, "KEY", v.repeated(v.key),
        "Which of the model's outputs holds the logits: a name, or a position from 0.", True)] = None
    bgr: Annotated[bool | None, Option("Your model", _LOADERS, "", v.flag,
        "The model takes blue first, as OpenCV reads pictures.")] = None
    no_bgr: Annotated[bool | None, Option("Your model", _LOADERS, "", v.flag,
        "The model takes red first, whatever its file says.")] = None
    mean: Annotated[tuple[Channels, ...] | None, Option("Your model", _LOADERS, "VALUES", v.channels_of_each,
        "Normalisation to put inside the model, such as 0.49,0.48,0.45.", True)] = None
    std: Annotated[tuple[Channels, ...] | None, Option("Your model", _LOADERS, "VALUES", v.channels_of_each,
        "Goes with --mean.", True)] = None
    name: Annotated[tuple[str, ...] | None, Option("Your model", _LOADERS, "TEXT", v.repeated(v.key),
        "What reports call each model.", True)] = None
    trust_model: Annotated[bool | None, Option("Your model", _LOADERS, "", v.flag,
        "Load TorchScript or a .pt2, which can run code.")] = None
    min_clean_accuracy: Annotated[float | None, Option("Your model", _LOADERS, "SHARE", v.share,
        "Stop below this clean accuracy. Default: a quarter of the way from chance to 1.")] = None

    data: Annotated[Any, Option("Data", _ALL, "DATA", v.source,
        "mnist, fashion-mnist, cifar10, cifar100, svhn, or a path: class folders or a zip of them, a labels CSV, .npz, "
        ".npy, Parquet, IDX files, or the PREFIX of PREFIX-train.npz and PREFIX-test.npz. Default: a built-in "
        "Fashion-MNIST sample.")] = None
    split: Annotated[str | None, Option("Data", _LOADERS, "NAME", v.key,
        "The part of the data to attack. Default: test, else validation.")] = None
    samples: Annotated[int | str | None, Option("Data", _LOADERS, "N|all", v.samples,
        "Test images to use, stratified by class. Default: all, but 500 in attacks on the built-in sample.")] = None
    encoding: Annotated[str | None, Option("Data", _ALL, "NAME", v.encoding,
        "Of a CSV or classes file, such as cp1252. Default: UTF-8.")] = None
    classes: Annotated[tuple[str, ...] | None, Option("Data", _ALL, "LIST|FILE", v.class_names,
        "Class names in the order of the model's outputs.", needs="encoding")] = None
    resize: Annotated[int | Size | None, Option("Data", _ALL, "SIZE", v.size,
        "Resize to HxW, or the shorter side to N and crop a square; or 'none'.")] = None
    crop: Annotated[Size | None, Option("Data", _ALL, "SIZE", v.rectangle, "Crop the centre, after any resize.")] = None
    layout: Annotated[str | None, Option("Data", _ALL, "nchw|nhwc", v.choice("layout", ("nchw", "nhwc")),
        "For arrays of ambiguous shape.")] = None
    bit_depth: Annotated[int | None, Option("Data", _ALL, "N", v.whole(1, 16),
        "For pixels whose white is not evident, such as 12 bits.")] = None
    label_column: Annotated[str | None, Option("Data", _ALL, "NAME", v.key,
        "For a CSV or Parquet file whose labels have another title.")] = None

    methods: Annotated[tuple[str, ...] | None, Option("Training", _TRAINERS, "LIST",
        v.each(v.choice("method", METHODS)), "Default: baseline,cusp,dirichlet.")] = None
    seeds: Annotated[int | None, Option("Training", "attack experiment", "N", v.whole(1, 100),
        "Train each method with this many seeds. One says nothing about the methods. Default: 1.")] = None
    backbone: Annotated[str | None, Option("Training", _TRAINERS, "NAME", v.backbone,
        "preact-resnet18 (default), lenet, vgg, vgg-large, timm:NAME, torchvision:NAME or FILE.py:FUNCTION.")] = None
    pretrained: Annotated[bool | None, Option("Training", _TRAINERS, "", v.flag,
        "Start a timm or torchvision --backbone from its published weights.")] = None
    width: Annotated[int | None, Option("Training", _TRAINERS, "N", v.whole(1, 256),
        "PreActResNet18's base width. Default: 64; 16 on the sample.")] = None
    epochs: Annotated[int | None, Option("Training", _TUNERS, "N", v.whole(1, 10_000),
        "Default: 30, or what suits the named data set; 2 on the sample.")] = None
    learning_rate: Annotated[float | None, Option("Training", _TUNERS, "RATE", v.number(1e-7, 1),
        "AdamW's peak rate, which Muon's follows. Default: 0.003; on your backbone 0.001, pretrained 0.0003.")] = None
    weight_decay: Annotated[float | None, Option("Training", _TUNERS, "RATE", v.number(0, 10),
        "AdamW's, which Muon's follows. Default: 0.05, or what suits the named data set.")] = None
    train_batch_size: Annotated[int | None, Option("Training", "attack experiment harden", "N", v.whole(2, 65_536),
        "Default: 128.")] = None
    shift: Annotated[int | None, Option("Training", _TUNERS, "PIXELS", v.whole(0, 64),
        "Augment by shifts up to this. Default: 1, or what suits the named data set.")] = None
    flip: Annotated[bool | None, Option("Training", _TUNERS, "", v.flag,
        "Augment by mirroring. Not for digits. Default: on for CIFAR.")] = None
    no_flip: Annotated[bool | None, Option("Training", _TUNERS, "", v.flag, "Never mirror.")] = None
    patterns: Annotated[tuple[str, ...] | None, Option("Training", _TRAINERS, "FAMILY", v.each(v.text),
        "CUSP's patterns: digits (default), names, orthogonal, random, separated, qr, or a folder of pictures.")] = None
    pattern_size: Annotated[Size | None, Option("Training", _TRAINERS, "SIZE", v.pattern_size,
        "Default: 16x16; names 16x32; qr 21x21.")] = None
    dirichlet_anchor: Annotated[float | None, Option("Training", _TRAINERS, "WEIGHT", v.number(0, 10),
        "Cross-entropy kept beside the Dirichlet loss. Default: 0.3; 0 is the published loss.")] = None
    adversarial_training: Annotated[float | None, Option("Training", _TRAINERS, "EPS", v.number(0, 1000),
        "Train on PGD attacks of this size.")] = None
    dissolve: Annotated[bool | None, Option("Training", "attack train", "", v.flag,
        "With --adversarial-training: learn to be uncertain on attacked images, instead of right.")] = None
    loss: Annotated[str | None, Option("Training", "harden", "|".join(HARDENING_LOSSES),
        v.choice("loss", HARDENING_LOSSES), f"Default: {next(iter(HARDENING_LOSSES))}.")] = None
    train_samples: Annotated[int | str | None, Option("Training", "harden", "N|all", v.samples,
        "Training images to use, stratified by class. Default: all.")] = None

    experiment: Annotated[str | None, Option("Experiments", "experiment", "",
        v.choice("experiment", EXPERIMENT_OPTIONS), "")] = None
    rates: Annotated[tuple[float, ...] | None, Option("Experiments", "experiment", "LIST", v.each(v.share),
        "label-flip: shares to flip. Default: 0.3.")] = None
    pairs: Annotated[tuple[tuple[str, str], ...] | None, Option("Experiments", "experiment", "LIST", v.each(v.pair),
        "label-flip: classes, such as 1:7,4:9,3:8.")] = None
    other: Annotated[str | None, Option("Experiments", "experiment", "DATA", v.text,
        "ood: another data set. Default: five held-out classes.")] = None

    fail_under: Annotated[Limits | None, Option(_GATES, _SWEEPS, "SHARE[@EPS]", v.gate,
        "Fail if worst-case accuracy is below this, at EPS or else at any epsilon. Inconclusive if the attack may not "
        "have worked.", True)] = None
    max_undetected: Annotated[Limits | None, Option(_GATES, _SWEEPS, "SHARE[@EPS]", v.gate,
        "Fail if more than this share of images can be made wrong without an alarm.", True)] = None
    max_target_rate: Annotated[Limits | None, Option(_GATES, _SWEEPS, "SHARE[@EPS]", v.gate,
        "With --target: fail if more than this share of images can be turned into that class.", True)] = None
    max_drop: Annotated[Limits | None, Option(_GATES, "compare", "SHARE[@EPS]", v.gate,
        "Fail if accuracy fell by more than this share of the images, at EPS or else at any epsilon.", True)] = None

    old_model: Annotated[str | None, Option("Models", "compare", "NAME", v.key,
        "Which of OLD's models to compare. Default: its only one, or each with its namesake.")] = None
    new_model: Annotated[str | None, Option("Models", "compare", "NAME", v.key, "The same for NEW.")] = None

    out: Annotated[str | None, Option("Run", f"{_ALL} compare", "FOLDER", v.key,
        "Default: a new folder under reports/. Repeat a command to resume it.")] = None
    config: Annotated[str | None, Option("Run", _ALL, "FILE", v.text,
        "A TOML file of options. The command line overrides it.")] = None
    save_images: Annotated[bool | None, Option("Run", _SWEEPS, "", v.flag,
        "Keep every attacked image, as float32 .npy files under images/.")] = None
    progress: Annotated[bool | None, Option("Run", "", "", v.flag, "")] = None
    evidence: Annotated[int | None, Option("Run", "review", "N", v.whole(0, 2**32 - 1),
        "The most adversarial PNGs for a model. Default: 200.")] = None
    seed: Annotated[int | None, Option("Run", _ALL, "N", v.whole(0, 2**32 - 1), "Default: 0.")] = None
    device: Annotated[str | None, Option("Run", _ALL, "DEVICE", v.key,
        "cpu, cuda, cuda:1 or mps. Default: the best one present.")] = None
    batch_size: Annotated[int | None, Option("Run", _ALL, "N", v.whole(1, 100_000),
        "Images in one pass. Default: by image size and device.")] = None
    # fmt: on
    _typed: dict[str, Any] = PrivateAttr(default_factory=dict)

    @field_validator("*", mode="before")
    @classmethod
    def _parsed(cls, value: Any, info: ValidationInfo) -> Any:
        option = OPTIONS[name := str(info.field_name)]
        needed = [info.data[option.needs]] if option.needs and info.data.get(option.needs) else []
        try:
            return option.parse(value, *needed)
        except InputError:
            raise
        except ValueError as error:
            shown = " ".join(map(str, value)) if isinstance(value, list) else value
            raise InputError(f"{flag_of(name)} {shown} is not valid. Give {error}.") from error

    @classmethod
    def read(cls, given: Mapping[str, Any], known: Iterable[str]) -> "Options":
        given = {name: value for name, value in given.items() if value is not None}
        for name in given.keys() - set(known):
            raise unknown_name("option", name, known)
        try:
            options = cls(**given)
        except ValidationError as error:
            first = error.errors()[0]
            cause = first.get("ctx", {}).get("error", f"{flag_of(str(first['loc'][0]))} is not valid. {first['msg']}.")
            raise InputError(str(cause)) from None
        options._typed.update(given)
        return options

    def as_typed(self, name: str) -> Any:
        return self._typed[name]

    def given(self, *names: str) -> dict[str, Any]:
        """Of these options, or of all, the ones that the user gave."""
        return {name: value for name, value in self if name in self.model_fields_set and (name in names or not names)}

    def fields_of(self, settings: Any) -> dict[str, Any]:
        """Those given that have the name of one of this dataclass's fields."""
        return self.given(*settings.__dataclass_fields__)


OPTIONS: dict[str, Option] = {name: field.metadata[0] for name, field in Options.model_fields.items()}

_HARDEN_HELP = {
    "eps": "The size of the attacks to train against, for pixels from 0 to 1, such as 2/255.",
    "steps": "PGD's steps for each training batch. Default: 5.",
    "effort": "Of the attack before and after: quick, standard (default) or thorough.",
    "model": "FILE.py:FUNCTION, MODULE:FUNCTION, timm:NAME, torchvision:NAME, hf:NAME or TorchScript.",
    "weights": "A safetensors file or torch checkpoint to start from. It is never changed.",
    "data": "Labelled images in any form that review takes. With no training part, two twelfths are held out.",
    "samples": "Test images for the before and after. Default: 1,000.",
    "epochs": "The best of them on validation images is kept. Default: 5.",
    "learning_rate": "AdamW's peak rate. Default: 0.003, and less for a model of over 500,000 weights.",
    "weight_decay": "AdamW's. Default: 0.05.",
}


def options_of(command: str) -> dict[str, Option]:
    own_help = _HARDEN_HELP if command == "harden" else {}
    return {
        name: replace(option, help=own_help.get(name, option.help))
        for name, option in OPTIONS.items()
        if command in option.commands.split()
    }


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"
