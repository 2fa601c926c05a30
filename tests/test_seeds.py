"""Conclusions about methods: the interval by simulation, and `attack --seeds` from end to end."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import expit
from sklearn.metrics import roc_auc_score
from toys import write_backbone, write_shapes

from robust_cusp.attacks.checks.kinds import Check
from robust_cusp.config.requests import base_recipe, read_request
from robust_cusp.evaluation.engine import sharing
from robust_cusp.evaluation.intervals import Measure, lead, mean_share
from robust_cusp.evaluation.runs import read_run
from robust_cusp.report.leads import _masking
from robust_cusp.training.loop import Trainer

pytestmark = pytest.mark.usefixtures("short_random_search")
EPSILONS = 8


def simulated_verdicts(generator, seeds, effect, by_seed, by_image, images=200):
    """At each epsilon. The method's gain in log-odds varies with the training, and with the image in every seed."""
    verdicts = []
    for _ in range(EPSILONS):
        difficulty, suits = generator.normal(0, 2, images), generator.normal(0, by_image, images)
        gains = effect + generator.normal(0, by_seed, (seeds, 1)) + suits
        first, second = (generator.random((seeds, images)) < expit(difficulty + side * gains / 2) for side in (1, -1))
        differences = [Measure.of(one) - Measure.of(other) for one, other in zip(first, second, strict=True)]
        verdicts.append(lead(differences, EPSILONS)["verdict"])
    return verdicts


@pytest.mark.parametrize("seeds", [2, 3, 10])
@pytest.mark.parametrize(("by_seed", "by_image"), [(0, 0), (1, 0), (0, 2), (0.3, 2)])
def test_equal_methods_are_seldom_told_apart_at_any_epsilon(seeds, by_seed, by_image):
    generator = np.random.default_rng(0)
    alarms = [{"better", "worse"} & set(simulated_verdicts(generator, seeds, 0, by_seed, by_image)) for _ in range(150)]
    assert sum(map(bool, alarms)) <= 13  # 5%, within the error of 150 draws


def test_one_seed_would_often_tell_equal_methods_apart():
    assert {"better", "worse"} & set(simulated_verdicts(np.random.default_rng(0), 1, 0, 1, 0, images=2000))


@pytest.mark.parametrize(
    ("seeds", "effect", "by_seed", "images", "verdict"),
    [
        (10, 0.8, 0.3, 200, "better"),
        (10, -0.8, 0.3, 200, "worse"),
        (10, 0, 0.1, 2000, "equal"),
        (2, 0.8, 1, 2000, "undecided"),
    ],
)
def test_the_verdict_has_power(seeds, effect, by_seed, images, verdict):
    generator = np.random.default_rng(0)
    found = [simulated_verdicts(generator, seeds, effect, by_seed, 0.5, images) for _ in range(10)]
    assert np.mean(np.array(found) == verdict) > 0.85


def test_a_few_images_that_agree_do_not_make_methods_equal():
    assert lead([Measure.of(np.zeros(30))] * 10)["verdict"] == "undecided"
    assert lead([Measure.of(np.zeros(3))] * 10)["verdict"] == "too few cases"


def test_the_parts_of_an_auroc_give_its_value_and_its_error():
    generator, values, errors = np.random.default_rng(0), [], []
    for _ in range(400):
        clean = generator.normal(size=300).round(1)
        broken = generator.random(300) < expit(clean - 1)
        attacked = (clean + generator.normal(0.5, 0.5, 300))[broken].round(1)
        parts = Measure.auroc(attacked, broken, clean, np.ones(300, bool)).parts
        values.append(parts.mean())
        errors.append(parts.std() / 300**0.5)
    assert values[-1] == pytest.approx(roc_auc_score(np.arange(300 + len(attacked)) >= 300, [*clean, *attacked]))
    assert np.mean(errors) == pytest.approx(np.std(values), rel=0.1)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("low", "high", "worst", "words"),
    [
        (0.01, 0.03, "ahead", "The lead survives"),
        (-0.01, 0.01, "equal", "is gradient masking"),
        (-0.002, 0.042, "equal", "undecided"),
        (np.nan, np.nan, None, "run worst-case"),
    ],
)
def test_a_lead_under_one_step_is_set_beside_the_worst_case(low, high, worst, words, sign):
    ahead, (low, high) = "better" if sign > 0 else "worse", (sign * low, sign * high)[::sign]
    curve = pd.DataFrame({"attack": "fgsm", "eps": [0.1, 0.2], "verdict": ["equal", ahead], "difference": 0.02 * sign})
    curve = curve.assign(
        low_worst_case=low, high_worst_case=high, verdict_worst_case=ahead if worst == "ahead" else worst
    )
    assert words in _masking(curve) and not _masking(curve[:1])


def test_a_share_near_one_is_no_surer_than_wilson_says():
    hits = np.arange(20) > 0
    assert mean_share([Measure.of(hits)] * 3)[1] <= stats.binomtest(19, 20).proportion_ci(method="wilson").low + 1e-9


@pytest.fixture
def attack(cli, tmp_path):
    options = ["--data", write_shapes(tmp_path), *write_backbone(tmp_path), "--epochs", 3]
    options += ["--learning-rate", 0.01, "--train-batch-size", 32]
    return lambda *more: cli("attack", *options, "--eps", "0.05,0.3", "--effort", "quick", *more)


@pytest.mark.usefixtures("no_pdf")
def test_seeds_are_pooled_compared_and_redrawn(attack, cli, request):
    status, printed = attack("--seeds", 2, "--methods", "baseline,cusp", "--fail-under", 0, "--out", "run")
    assert status == 0 and "cusp against baseline, over 2 seeds" in printed and "largest softmax" in printed
    keys, record = ["model", "attack", "eps"], json.loads(Path("run/run.json").read_text())
    summary, each, methods = (pd.read_csv(f"run/{name}.csv") for name in ("summary", "summary_by_seed", "methods"))
    means = each.groupby(keys, sort=False)["accuracy"].mean()
    pd.testing.assert_series_equal(summary.set_index(keys)["accuracy"], means)
    differences = methods[methods["measure"] == "accuracy"].set_index(keys[1:])["difference"]
    np.testing.assert_allclose(differences, means["cusp"] - means["baseline"], atol=1e-12)
    assert {"auroc", "tpr_at_5fpr", "undetected_error"} < set(methods["measure"]) and "worst-case" in set(
        each["attack"]
    )
    assert len({model["weights_sha256"] for models in record["models_by_seed"].values() for model in models}) == 4
    assert [gate["model"] for gate in record["gates"]][1::2] == ["cusp, seed 0", "cusp, seed 1"]
    page = Path("run/report.html").read_text()
    Path("run/figures/difference.png").unlink()
    request.getfixturevalue("unrendered_figures")
    assert (
        cli("report", "run")[0] == 0
        and Path("run/report.html").read_text().count("<img") == page.count("<img") == 4 + 2 * 4
    )


@pytest.mark.usefixtures("no_figures")
def test_seeds_resume_and_more_of_them_reuse_the_models(attack, monkeypatch):
    options, chunks, trained = ["--attacks", "fgsm", "--methods", "baseline", "--seed", 20], [], []
    sweep_chunk, train_epoch = sharing.sweep_chunk, Trainer.train_epoch

    def interrupted(*arguments):
        chunks.append(arguments)
        if len(chunks) == 2:
            raise OSError("No space left on device")
        return sweep_chunk(*arguments)

    monkeypatch.setattr(sharing, "sweep_chunk", interrupted)
    monkeypatch.setattr(
        Trainer, "train_epoch", lambda self, *more: (trained.append(self.recipe.seed), train_epoch(self, *more))
    )
    assert [attack(*options, "--seeds", 2, "--out", "two")[0] for _ in range(3)] == [2, 0, 0] and len(chunks) == 3
    assert attack(*options, "--seeds", 3, "--out", "three")[0] == 0 and trained == [20] * 3 + [21] * 3 + [22] * 3
    two, three = (pd.read_csv(f"{run}/summary_by_seed.csv") for run in ("two", "three"))
    assert three[three["seed"] < 22].equals(two)


@pytest.mark.usefixtures("no_figures")
def test_methods_are_compared_by_their_own_scores_and_a_score_in_doubt_gets_no_lead(attack):
    options = ["--attacks", "adaptive", "--methods", "baseline,cusp", "--scores", "max-softmax,cusp-mse"]
    assert attack(*options, "--seeds", 2, "--out", "run")[0] == 0
    assert set(pd.read_csv("run/methods.csv")["score"].dropna()) == {"cusp-mse"}
    for doubts, verdict in (([], "better"), ([Check("wrong-score-gradient", "So.", score="cusp-mse")], "inconclusive")):
        sweep = read_run(Path("run"))
        sweep.samples["cusp-mse_threshold"] = -1.0
        for number, models in enumerate(sweep.record.models_by_seed.values()):
            models[1].checks = doubts * number
        sweep.samples["max-softmax_threshold"] = np.inf
        assert sweep.against_softmax.query("measure == 'tpr_at_5fpr'")["verdict"].iloc[-1] == verdict


@pytest.mark.usefixtures("no_figures")
def test_one_seed_speaks_only_of_its_networks(attack):
    printed = " ".join(attack("--attacks", "fgsm", "--methods", "baseline,cusp", "--out", "run")[1].split())
    assert "This cusp network against this baseline network" in printed and "--seeds 5" in printed
    assert "significantly more" not in printed


@pytest.mark.parametrize("option", [["--save-images"], ["--model", "net.py:build"]])
def test_seeds_are_refused_where_they_make_no_sense(cli, option):
    status, printed = cli("attack", "--eps", 0.1, "--seeds", 3, *option)
    assert status == 2 and "--seeds" in printed


@pytest.mark.parametrize(
    ("given", "flip", "shift"),
    [
        ({"data": "CIFAR10"}, True, 2),
        ({"data": "cifar100", "no_flip": True, "shift": 4}, False, 4),
        ({"data": "svhn"}, False, 2),
        ({"data": "mnist"}, False, 1),
        ({"data": "my/folder"}, False, 1),
    ],
)
def test_a_named_data_set_brings_its_recipe_unless_told_otherwise(given, flip, shift):
    recipe = base_recipe(read_request("train", given), "train")
    assert (recipe.flip, recipe.shift, recipe.width) == (flip, shift, 64)
