"""From options to the settings of a run, with the checks that span several options."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from robust_cusp.attacks.registry import (
    ATTACKS,
    DEFAULT_ATTACKS,
    OUTSIDERS,
    REPLAY,
    REVIEW_ATTACKS,
    WORST_CASE,
    Attack,
    require_suited,
)
from robust_cusp.config.files import read_config
from robust_cusp.config.options import EXPERIMENT_OPTIONS, OPTIONS, Options, flag_of, options_of
from robust_cusp.errors import InputError
from robust_cusp.evaluation.settings import SweepSettings, each_limit
from robust_cusp.models.networks.recipe import (
    BACKBONES,
    HARDENING_EPOCHS,
    HUBS,
    METHODS,
    OWN_BACKBONE_RATE,
    PRETRAINED_RATE,
    SUITED,
    Recipe,
)
from robust_cusp.scores.names import SCORE_METHODS
from robust_cusp.threats.epsilon import parse_eps
from robust_cusp.threats.registry import DEFAULT_THREAT, THREATS

QUICK_SAMPLES, _HARDENING_SAMPLES = 500, 1000
_TAKE_A_MODEL = ("failure", "ood", "corruption")


def read_request(command: str, given: Mapping[str, Any]) -> Options:
    """The options of a command, checked. Those in its file of options fill in for any not given."""
    typed = {name: value for name, value in given.items() if value is not None and name != "config"}
    if given.get("config"):
        given = read_config(Path(given["config"]).expanduser(), command) | typed
    options = Options.read(given, [*options_of(command), "progress"])
    if options.threats:  # outside their tables, fail_under is another gate
        overridden = typed.keys() - {"fail_under"}
        threats = tuple({key: own[key] for key in own if key not in overridden} for own in options.threats)
        options = options.model_copy(update={"threats": threats})
    if command == "experiment":
        _check_experiment(options)
    elif command == "harden":
        hardening_settings(options)
    elif command in ("attack", "review") and not options.threats:
        sweep_settings(options, review=command == "review")
    base_recipe(options, command)
    return options


def training_seeds(options: Options) -> range:
    return range(first := options.seed or 0, first + (options.seeds or 1))


def sample_count(options: Options, default: int | None) -> int | None:
    return None if isinstance(options.samples, str) else options.samples or default


def sweep_settings(options: Options, review: bool) -> SweepSettings:
    named = {
        eps
        for gate in (options.fail_under, options.max_undetected, options.max_target_rate)
        for _, eps in each_limit(gate)
    } - {None}
    if options.eps is None and not named:
        raise InputError(
            f"--eps is missing. Give the attack's size, such as --eps {'8/255' if review else '0.01:0.3'}."
        )
    _check_models(options, review)
    built_in = tuple(name for name, given in (options.scores or {}).items() if given == name)
    samples = sample_count(options, QUICK_SAMPLES if options.data is None else None)
    own: dict[str, Any] = {"review": review, "scores": built_in, "samples": samples, "attacks": (), "mask": None}
    own["eps"] = tuple(sorted({*_epsilons(options), *named}))  # type: ignore[type-var]
    settings = SweepSettings(**options.fields_of(SweepSettings) | own)
    if 0 in named or (settings.is_gated and max(settings.eps) == 0):
        raise InputError("A gate needs an attack, and epsilon 0 allows none. Give an --eps above 0, such as 8/255.")
    attacks = _attacks(options, settings)
    _check_threat(options, settings, attacks)
    threats = [ATTACKS[name].threat_in(settings.norm) if name in ATTACKS else settings.norm for name in attacks]
    for threat in dict.fromkeys(threats):
        THREATS[threat].check(settings.eps)
    _require_the_norm(options, dict(zip(attacks, threats, strict=True)))
    # fgm alone is an L2 run.
    return replace(settings, attacks=attacks, norm=settings.norm if settings.norm in threats else threats[0])


def _require_the_norm(options: Options, threat_of_attack: dict[str, str]) -> None:
    """An attack with a norm of its own may run beside others under L-inf or L2, whose sizes are both distances. It
    never takes the place of the norm that was asked for."""
    if (norm := options.norm) is None:
        return
    may_mix = THREATS[norm].kind == "dense" and norm in threat_of_attack.values()
    for attack, threat in threat_of_attack.items():
        if threat != norm and not may_mix:
            raise InputError(
                f"{attack} is an attack under {threat}, not {norm}. Use pgd or worst-case with that --norm."
            )


def _epsilons(options: Options) -> set[float]:
    """Where only whole numbers are sizes, the points between a range's ends are rounded."""
    typed, threat = str(options.as_typed("eps")) if options.eps else "", THREATS[options.norm or DEFAULT_THREAT]
    if threat.is_whole and ":" in typed:
        threat.check(parse_eps(re.findall(r"[^\s,:'\"\[\]()]+", typed)))
        return {float(round(eps)) for eps in options.eps or ()}
    return set(options.eps or ())


def _check_threat(options: Options, settings: SweepSettings, attacks: tuple[str, ...]) -> None:
    has_target, has_mask = options.target is not None, options.mask is not None
    for name in attacks:
        require_suited(ATTACKS.get(name) or Attack(name, "", is_users=True), settings.norm, has_target, has_mask)
    if has_mask and not settings.follows_gradients:
        raise InputError(f"--norm {settings.norm} moves every pixel, so it takes no --mask. Leave that out.")
    if has_target and settings.fail_under is not None:
        raise InputError(
            "With --target, accuracy is not the question. Give --max-target-rate in place of --fail-under."
        )
    if settings.max_target_rate is not None and not has_target:
        raise InputError("--max-target-rate needs a class to aim at. Add --target CLASS.")
    if has_target and (options.seeds or 1) > 1:
        raise InputError("--seeds compares the methods' accuracy, which --target does not measure. Leave one out.")


def hardening_settings(options: Options) -> SweepSettings:
    """Of the sweep before and after: at the trained epsilon, and at half and twice that."""
    if len(options.model or ()) != 1:
        raise InputError("harden takes one model, such as --model net.py:build --weights net.pt.")
    if options.data is None:
        raise InputError("--data is missing. Give labelled images to train on.")
    if options.eps is None or len(options.eps) > 1 or not options.eps[0]:
        raise InputError("harden trains against attacks of one size above 0. Give it, such as --eps 2/255.")
    (eps,), threat = options.eps, THREATS[options.norm or DEFAULT_THREAT]
    threat.check([eps])
    sizes, samples = (
        {-(-eps // 2) if threat.is_whole else eps / 2, eps, min(2 * eps, threat.largest_eps)},
        sample_count(options, _HARDENING_SAMPLES),
    )
    own: dict[str, Any] = {"eps": tuple(sorted(sizes)), "attacks": (WORST_CASE,), "samples": samples, "steps": None}
    return SweepSettings(**options.fields_of(SweepSettings) | own)


def _attacks(options: Options, settings: SweepSettings) -> tuple[str, ...]:
    def fits(name: str) -> bool:
        threat = ATTACKS[name].threat_in(settings.norm)
        return threat == settings.norm or max(settings.eps) <= THREATS[threat].largest_eps

    usual = filter(fits, DEFAULT_ATTACKS) if THREATS[settings.norm].kind == "dense" else REVIEW_ATTACKS
    attacks = list(options.attacks or ([] if settings.review else usual))
    if (
        (options.seeds or 1) > 1 or options.target
    ) and not options.attacks:  # a lead under one step may only be masked gradients
        attacks.append(WORST_CASE)
    if options.replay is not None:
        attacks.append(REPLAY)
    elif REPLAY in attacks:
        raise InputError("The attack replay needs its images. Add --replay FILE.")
    if options.queries and not set(attacks) & set(OUTSIDERS):  # for a black box, these are its worst case
        attacks += OUTSIDERS[: 1 if THREATS[settings.norm].kind == "sparse" else None]
    # A gate may only rest on the strongest attacks.
    if settings.review or settings.max_undetected is not None:
        attacks += REVIEW_ATTACKS
    return tuple(dict.fromkeys(attacks + [WORST_CASE] * settings.is_gated))


def _check_models(options: Options, review: bool) -> None:
    if review and not options.model:
        raise InputError("--model is missing. Give the model to review, such as --model net.py:build --weights net.pt.")
    _check_trained_or_given(options)
    if (options.seeds or 1) > 1 and (options.save_images or options.replay is not None):
        raise InputError("--save-images and --replay hold one training's images. Leave --seeds out, and give --seed.")
    for name in () if options.model else options.scores or ():
        able = SCORE_METHODS.get(name, METHODS)
        if not set(able) & set(options.methods or METHODS):
            raise InputError(f"The score {name} needs a {able[0]} model. Add {able[0]} to --methods.")


def _check_trained_or_given(options: Options) -> None:
    for name in options.given():
        if options.model and OPTIONS[name].panel == "Training":
            raise InputError(
                f"{flag_of(name)} is for training, but --model gives trained models. Leave it out, or drop --model."
            )
        if not options.model and OPTIONS[name].panel == "Your model" and name != "min_clean_accuracy":
            raise InputError(f"{flag_of(name)} needs --model. Leave it out, or add --model.")


def base_recipe(options: Options, command: str) -> Recipe:
    if len(options.patterns or ()) > 1 and options.experiment != "ood":
        raise InputError("--patterns takes one family here; only 'experiment ood' compares several.")
    batch_size = options.batch_size if command == "train" else options.train_batch_size
    if batch_size == 1:
        raise InputError("Batch norm cannot train on one image at a time. Give --batch-size 2 or more.")
    eps, norm = options.adversarial_training or 0.0, options.norm or DEFAULT_THREAT
    THREATS[norm].check([eps], "--adversarial-training")
    if not THREATS[norm].follows_gradients and (eps or command == "harden" or options.experiment == "hardening"):
        raise InputError(
            f"Adversarial training follows a gradient, and --norm {norm} has none. Train on turned images."
        )
    if options.dissolve and not eps:
        raise InputError("--dissolve needs attacked images to learn from. Add --adversarial-training EPS.")
    suited = SUITED.get(
        None if options.data is None else options.data.lower() if isinstance(options.data, str) else "", {}
    )
    own: dict[str, Any] = {
        "patterns": (options.patterns or [Recipe.patterns])[0],
        "batch_size": batch_size or Recipe.batch_size,
    }
    if command == "harden":
        suited = {name: suited[name] for name in ("shift", "flip") if name in suited} | {"epochs": HARDENING_EPOCHS}
        eps = (options.eps or (0.0,))[0]
    elif (options.backbone or Recipe.backbone) not in BACKBONES:
        suited = suited | {"learning_rate": PRETRAINED_RATE if options.pretrained else OWN_BACKBONE_RATE}
    if options.pretrained and not (options.backbone or "").startswith(HUBS):
        raise InputError(
            "--pretrained needs --backbone timm:NAME or torchvision:NAME. A factory loads its own weights."
        )
    own |= {"adversarial_eps": eps, "norm": norm if eps else Recipe.norm}
    own |= {"flip": False} if options.no_flip else {}
    return Recipe(**suited | options.fields_of(Recipe) | own)


def _check_experiment(options: Options) -> None:
    if options.experiment is None:
        raise InputError(
            'The file names no experiment. Add a line such as experiment = "ood", or use it with attack --config.'
        )
    for other, names in EXPERIMENT_OPTIONS.items():
        for name in options.given().keys() & names if other != options.experiment else ():
            raise InputError(f"--{name} belongs to the experiment {other}, not {options.experiment}. Leave it out.")
    _check_trained_or_given(options)
    if options.model and options.experiment not in _TAKE_A_MODEL:
        raise InputError(f"{options.experiment} trains its models. Give your network as --backbone, and not --model.")
    if options.model and options.experiment == "ood" and not options.other:
        raise InputError("A trained model has seen all its classes. Give unfamiliar images with --other DATA.")
    if not any(options.rates or [True]):
        raise InputError("--rates flips nothing. Give a share above 0, such as 0.3.")
    THREATS[options.norm or DEFAULT_THREAT].check(options.eps or ())
