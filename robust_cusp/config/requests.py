"""From parsed options to checked settings, before anything heavy is imported."""

from dataclasses import replace

from robust_cusp.config.options import OPTIONS, Options, resolve
from robust_cusp.errors import InputError, unknown_name
from robust_cusp.evaluation.settings import METHODS, SCORE_METHODS, SweepSettings
from robust_cusp.models.networks.recipe import Recipe
from robust_cusp.threats.epsilon import parse_eps

QUICK_WIDTH, QUICK_EPOCHS, QUICK_SAMPLES = 16, 5, 500
EXPERIMENT_OPTIONS = {
    "label-flip": ("rates", "pairs"),
    "ood": ("other",),
    "failure": (),
    "corruption": (),
    "hardening": ("eps", "points", "effort"),
}


def sample_count(options: Options, default: int | None) -> int | None:
    count = options.get("samples", default)
    return None if count == "all" else count


def sweep_settings(options: Options, review: bool) -> SweepSettings:
    if "eps" not in options:
        raise InputError(
            f"--eps is missing. Give the attack's size, such as --eps {'8/255' if review else '0.01:0.3'}."
        )
    panel = "Training" if "model" in options else "Your model"
    if review and "model" not in options:
        raise InputError("--model is missing. Give the model to review, such as --model net.py:build --weights net.pt.")
    for name in options.keys() - {"min_clean_accuracy"}:
        if OPTIONS[name].panel == panel:
            cause = "is for training, but --model gives trained models" if "model" in options else "needs --model"
            raise InputError(
                f"--{name.replace('_', '-')} {cause}. Leave it out, or {'drop' if 'model' in options else 'add'} "
                "--model."
            )
    scores = tuple(name for name in options.get("scores", ()) if ":" not in name)
    for name in scores if "model" not in options else ():
        able = SCORE_METHODS.get(name, METHODS)
        if not set(able) & set(options.get("methods", METHODS)):
            raise InputError(f"The score {name} needs a {able[0]} model. Add {able[0]} to --methods.")
    same = (
        "attacks",
        "norm",
        "steps",
        "effort",
        "seed",
        "min_clean_accuracy",
        "evidence",
        "fail_under",
        "max_undetected",
        "attack_settings",
    )
    return SweepSettings(
        parse_eps(options["eps"], options.get("points")),
        review=review,
        scores=scores,
        samples=sample_count(options, None if "data" in options else QUICK_SAMPLES),
        **{name: options[name] for name in same if name in options},
    )


def base_recipe(options: Options, several_patterns: bool = False) -> Recipe:
    same = (
        "backbone",
        "width",
        "epochs",
        "seed",
        "learning_rate",
        "shift",
        "flip",
        "pattern_size",
        "dirichlet_anchor",
        "dissolve",
    )
    fields = {} if "data" in options else {"width": QUICK_WIDTH, "epochs": QUICK_EPOCHS}
    fields |= {name: options[name] for name in same if name in options}
    recipe = Recipe(**fields)  # type: ignore[arg-type]
    if len(options.get("patterns", ())) > 1 and not several_patterns:
        raise InputError("--patterns takes one family here; only 'experiment ood' compares several.")
    eps, norm = options.get("adversarial_training", 0.0), options.get("norm", "linf")
    if eps > 1 and norm == "linf":
        raise InputError(
            f"--adversarial-training {eps:g} is more than the whole pixel range: did you mean {eps:g}/255?"
        )
    if recipe.dissolve and not eps:
        raise InputError("--dissolve needs attacked images to learn from. Add --adversarial-training EPS.")
    return replace(
        recipe,
        patterns=options.get("patterns", [recipe.patterns])[0],
        batch_size=options.get("train_batch_size", recipe.batch_size),
        adversarial_eps=eps,
        norm=norm if eps else recipe.norm,
    )


def experiment_request(name: str, typed: Options) -> tuple[str, Options, Recipe]:
    """`name` is an experiment, or a TOML recipe that names one."""
    if name.lower().endswith(".toml"):
        if typed.get("config"):
            raise InputError(f"{name} is already a file of options. Leave --config out.")
        typed = typed | {"config": name}
    options = resolve("experiment", typed)
    named = str(options.pop("experiment", ""))
    if name.lower().endswith(".toml") and not named:
        raise InputError(
            f'{name} names no experiment. Add a line such as experiment = "ood", or use it with attack --config.'
        )
    name = named if name.lower().endswith(".toml") else name
    if name not in EXPERIMENT_OPTIONS:
        raise unknown_name("experiment", name, EXPERIMENT_OPTIONS)
    for other, keys in EXPERIMENT_OPTIONS.items():
        for key in options.keys() & keys if other != name else ():
            raise InputError(f"--{key} belongs to the experiment {other}, not {name}. Leave it out.")
    if not any(options.get("rates", [True])):
        raise InputError("--rates flips nothing. Give a share above 0, such as 0.3.")
    if "eps" in options:
        options["eps"] = parse_eps(options["eps"], options.get("points"))
        SweepSettings(options["eps"], ("pgd",), norm=options.get("norm", "linf"))  # checks them against the norm
    return name, options, base_recipe(options, several_patterns=name == "ood")
