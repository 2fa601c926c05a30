"""From parsed options to checked settings, before anything heavy is imported."""

from dataclasses import replace

from robust_cusp.cli.options import OPTIONS, Options
from robust_cusp.epsilon import parse_eps
from robust_cusp.errors import InputError
from robust_cusp.settings import CUSP_SCORES, METHODS, SweepSettings
from robust_cusp.training.recipe import Recipe

QUICK_WIDTH, QUICK_EPOCHS, QUICK_SAMPLES = 16, 5, 500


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
        needed = "cusp" if name in CUSP_SCORES else "dirichlet" if name == "dirichlet-tcp" else None
        if needed and needed not in options.get("methods", METHODS):
            raise InputError(f"The score {name} needs a {needed} model. Add {needed} to --methods.")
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
