"""Every option once: the command line and TOML files are both read from this table."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from robust_cusp.config import values as v
from robust_cusp.errors import InputError, first_line, unknown_name
from robust_cusp.evaluation.settings import BACKBONES, EFFORTS, METHODS, attack_name
from robust_cusp.threats.epsilon import NORM_NAMES

Options = dict[str, Any]
"""The options that the user gave, parsed. Those not given are absent."""

_MAX_CONFIG_BYTES = 2**20
_SWEEPS, _TRAINERS, _ALL = "attack review", "attack train experiment", "attack review train experiment"
_ATTACKERS = "attack review experiment"


@dataclass(frozen=True)
class Option:
    panel: str
    commands: str
    metavar: str
    parse: v.Parser
    help: str
    repeatable: bool = False


# fmt: off
OPTIONS = {
    "eps": Option("Attacks", _ATTACKERS, "SIZES", lambda value: value,
        "Attack sizes for pixels from 0 to 1: 0.03, 8/255, a comma list, FROM:TO or FROM:TO:STEP."),
    "points": Option("Attacks", _ATTACKERS, "N", v.whole(2, 1000), "Points in a range FROM:TO. Default: 8."),
    "attacks": Option("Attacks", _SWEEPS, "LIST", v.each(attack_name),
        "From fgm, fgsm, pgd, apgd, square, worst-case, adaptive, autoattack, art:NAME and torchattacks:NAME. "
        "Default for attack: fgm,fgsm,pgd,adaptive. A review always runs worst-case and adaptive."),
    "norm": Option("Attacks", _ALL, "linf|l2", v.choice("norm", NORM_NAMES), "How epsilon is measured. Default: linf."),
    "steps": Option("Attacks", _SWEEPS, "N", v.whole(1, 100_000), "Iterations of pgd (20) and apgd (100)."),
    "effort": Option("Attacks", _ATTACKERS, "LEVEL", v.choice("effort", EFFORTS),
        "How hard worst-case and adaptive try: quick, standard (default) or thorough."),
    "scores": Option("Attacks", _SWEEPS, "LIST", v.each(v.score),
        "Scores for adaptive to aim at: names, 'all', or your own as FILE.py:FUNCTION. Default: each model's own."),
    "attack_settings": Option("Attacks", _SWEEPS, "", v.tables, ""),

    "model": Option("Your model", _SWEEPS, "MODEL", v.repeated(v.text),
        "A saved model folder, FILE.py:FUNCTION, MODULE:FUNCTION, timm:NAME, torchvision:NAME, TorchScript or .pt2. "
        "Repeat it to compare models.", True),
    "weights": Option("Your model", _SWEEPS, "FILE", v.repeated(v.text),
        "A safetensors file or torch checkpoint; one for each model that takes weights, or 'none'.", True),
    "weights_key": Option("Your model", _SWEEPS, "KEY", v.repeated(v.key),
        "Which weights of a checkpoint that holds several, such as state_dict_ema.", True),
    "output": Option("Your model", _SWEEPS, "KEY", v.repeated(v.key),
        "Which of the model's outputs holds the logits: a name, or a position from 0.", True),
    "bgr": Option("Your model", _SWEEPS, "", v.flag, "The model takes blue first, as OpenCV reads pictures."),
    "mean": Option("Your model", _SWEEPS, "VALUES", v.repeated(v.channel_values),
        "Normalisation to put inside the model, such as 0.49,0.48,0.45.", True),
    "std": Option("Your model", _SWEEPS, "VALUES", v.repeated(v.channel_values), "Goes with --mean.", True),
    "name": Option("Your model", _SWEEPS, "TEXT", v.repeated(v.text), "What reports call each model.", True),
    "trust_model": Option("Your model", _SWEEPS, "", v.flag, "Load TorchScript or a .pt2, which can run code."),
    "min_clean_accuracy": Option("Your model", _SWEEPS, "SHARE", v.share,
        "Stop below this clean accuracy. Default: a quarter of the way from chance to 1."),

    "data": Option("Data", _ALL, "DATA", v.text,
        "mnist, fashion-mnist, cifar10, cifar100, svhn, or a path: class folders or a zip of them, a labels CSV, .npz, "
        ".npy, Parquet, IDX files, or the PREFIX of PREFIX-train.npz and PREFIX-test.npz. Default: a built-in "
        "Fashion-MNIST sample."),
    "split": Option("Data", _SWEEPS, "NAME", v.key, "The part of the data to attack. Default: test, else validation."),
    "samples": Option("Data", _ATTACKERS, "N|all", v.samples,
        "Test images to use, stratified by class. Default: all, but 500 in attacks on the built-in sample."),
    "classes": Option("Data", _ALL, "LIST|FILE", v.class_names, "Class names in the order of the model's outputs."),
    "resize": Option("Data", _ALL, "SIZE", v.size,
        "Resize to HxW, or the shorter side to N and crop a square; or 'none'."),
    "crop": Option("Data", _ALL, "SIZE", v.rectangle, "Crop the centre, after any resize."),
    "layout": Option("Data", _ALL, "nchw|nhwc", v.choice("layout", ("nchw", "nhwc")), "For arrays of ambiguous shape."),
    "bit_depth": Option("Data", _ALL, "N", v.whole(1, 16), "For pixels whose white is not evident, such as 12 bits."),
    "label_column": Option("Data", _ALL, "NAME", v.key, "For a CSV or Parquet file whose labels have another title."),
    "encoding": Option("Data", _ALL, "NAME", v.encoding, "Of a CSV or classes file, such as cp1252. Default: UTF-8."),

    "methods": Option("Training", _TRAINERS, "LIST", v.each(v.choice("method", METHODS)),
        "Default: baseline,cusp,dirichlet."),
    "backbone": Option("Training", _TRAINERS, "NAME", v.choice("backbone", BACKBONES),
        "preact-resnet18 (default), lenet, vgg or vgg-large."),
    "width": Option("Training", _TRAINERS, "N", v.whole(1, 256),
        "PreActResNet18's base width. Default: 64; 16 on the sample."),
    "epochs": Option("Training", _TRAINERS, "N", v.whole(1, 10_000), "Default: 30; 5 on the sample."),
    "learning_rate": Option("Training", _TRAINERS, "RATE", v.number(1e-7, 1), "AdamW's peak rate. Default: 0.003."),
    "train_batch_size": Option("Training", "attack experiment", "N", v.whole(2, 65_536), "Default: 128."),
    "shift": Option("Training", _TRAINERS, "PIXELS", v.whole(0, 64), "Augment by shifts up to this. Default: 1."),
    "flip": Option("Training", _TRAINERS, "", v.flag, "Augment by mirroring. Not for digits."),
    "patterns": Option("Training", _TRAINERS, "FAMILY", v.each(v.text),
        "CUSP's patterns: digits (default), names, orthogonal, random, separated, qr, or a folder of pictures."),
    "pattern_size": Option("Training", _TRAINERS, "SIZE", v.pattern_size, "Default: 16x16; names 16x32; qr 21x21."),
    "dirichlet_anchor": Option("Training", _TRAINERS, "WEIGHT", v.number(0, 10),
        "Cross-entropy kept beside the Dirichlet loss. Default: 0.3; 0 is the published loss."),
    "adversarial_training": Option("Training", _TRAINERS, "EPS", v.number(0, 1000),
        "Train on PGD attacks of this size."),
    "dissolve": Option("Training", "attack train", "", v.flag,
        "With --adversarial-training: learn to be uncertain on attacked images, instead of right."),

    "seeds": Option("Experiments", "experiment", "N", v.whole(1, 100),
        "Repeat with this many training seeds. Default: 1."),
    "rates": Option("Experiments", "experiment", "LIST", v.each(v.share), "label-flip: shares to flip. Default: 0.3."),
    "pairs": Option("Experiments", "experiment", "LIST", v.each(v.pair), "label-flip: classes, such as 1:7,4:9,3:8."),
    "other": Option("Experiments", "experiment", "DATA", v.text,
        "ood: another data set. Default: five held-out classes."),

    "fail_under": Option("Gates (exit status 1)", _SWEEPS, "SHARE", v.share,
        "Fail if worst-case accuracy is below this. Inconclusive if the attack may not have worked."),
    "max_undetected": Option("Gates (exit status 1)", _SWEEPS, "SHARE", v.share,
        "Fail if more than this share of images can be made wrong without an alarm."),

    "out": Option("Run", _ALL, "FOLDER", v.text,
        "Default: a new folder under reports/. Repeat a command to resume it."),
    "config": Option("Run", _ALL, "FILE", v.text, "A TOML file of options. The command line overrides it."),
    "evidence": Option("Run", "review", "N", v.whole(0, 100_000),
        "The most adversarial PNGs for a model. Default: 200."),
    "seed": Option("Run", _ALL, "N", v.whole(0, 2**32 - 1), "Default: 0."),
    "device": Option("Run", _ALL, "DEVICE", v.text, "cpu, cuda, cuda:1 or mps. Default: the best one present."),
    "batch_size": Option("Run", _ALL, "N", v.whole(1, 65_536),
        "Images in one pass. Default: by image size and device."),
}
# fmt: on


def options_of(command: str) -> dict[str, Option]:
    return {name: option for name, option in OPTIONS.items() if command in option.commands.split()}


def resolve(command: str, typed: Mapping[str, Any]) -> Options:
    given = {name: value for name, value in typed.items() if value is not None and value is not False and value != []}
    if "config" in given:
        given = read_config(Path(given.pop("config")).expanduser(), command) | given
    options: Options = {}
    for name, value in sorted(given.items(), key=lambda item: item[0] != "encoding"):
        parser = OPTIONS[name].parse if name in OPTIONS else lambda same: same
        if name == "classes" and "encoding" in options:
            parser = partial(v.class_names, encoding=options["encoding"])
        options[name] = v.parsed(name, value, parser)
    return options


def read_config(path: Path, command: str) -> dict[str, Any]:
    try:
        if path.stat().st_size > _MAX_CONFIG_BYTES:
            raise InputError(f"{path} is over 1 MiB, too large to be a file of options. Check the path.")
        content = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, UnicodeDecodeError, tomllib.TOMLDecodeError) as error:
        raise InputError(
            f'{path} cannot be read ({first_line(error)}). Give a UTF-8 TOML file with lines such as eps = "8/255".'
        ) from error
    known = [name.replace("_", "-") for name in options_of(command) if name not in ("config", "trust_model")]
    for key in content:
        if key.replace("_", "-") not in [*known, *["experiment"] * (command == "experiment")]:
            raise unknown_name(f"option of '{command}' in {path}:", key, known)
    options = {key.replace("-", "_"): value for key, value in content.items()}
    # mean = [0.5, 0.4, 0.3] is one model's channels, not three models.
    return options | {name: [options[name]] for name in ("mean", "std") if _is_numbers(options.get(name))}


def _is_numbers(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, int | float) for item in value)
