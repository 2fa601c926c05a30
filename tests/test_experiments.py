"""Each experiment on a case whose answer is known."""

import json
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from scipy.special import expit
from sklearn.covariance import EmpiricalCovariance
from sklearn.decomposition import PCA
from sklearn.neighbors import NearestNeighbors
from toys import shapes_data, write_backbone, write_shapes

from robust_cusp.config.requests import read_request
from robust_cusp.data.damage import class_pairs, corrupt, flip_elsewhere, flip_labels
from robust_cusp.data.named import NAMED
from robust_cusp.data.sources import load_dataset
from robust_cusp.evaluation import metrics
from robust_cusp.evaluation.records import StudyRecord
from robust_cusp.evaluation.results import Study
from robust_cusp.models.output import Output
from robust_cusp.report.study_findings import STUDIES, _rise_in_words
from robust_cusp.scores import features
from robust_cusp.studies.label_flip import rises_by_group, training_noise
from robust_cusp.studies.setup import over_seeds

TINY = ["--width", 4, "--epochs", 6, "--learning-rate", 0.01, "--train-batch-size", 32]


@pytest.fixture
def experiment(cli, tmp_path, no_pdf, request):
    def run(name, *options, data=None):
        status, printed = cli(
            "experiment", name, "--data", data or write_shapes(tmp_path), *TINY, *options, "--out", "run"
        )
        assert status == 0, printed
        page = Path("run/report.html").read_text()
        request.getfixturevalue("unrendered_figures")
        assert (
            cli("report", "run")[0] == 0 and Path("run/report.html").read_text().count("<img") == page.count("<img") > 0
        )
        return lambda table: pd.read_csv(f"run/{table}.csv")

    return run


def test_flips_hit_the_stated_share_of_the_stated_classes():
    train = load_dataset(None).train
    pairs = class_pairs(train.class_names)
    few, many = (flip_labels(train, pairs, rate, seed=0).labels for rate in (0.1, 0.3))
    assert pd.crosstab(train.labels, many).to_numpy()[tuple(zip(*pairs, strict=True))].tolist() == [360] * 3
    assert (many != train.labels).sum() == 1080 and (few == many)[few != train.labels].all()
    assert class_pairs(tuple("0123456789")) == [(1, 7), (4, 9), (3, 8)]


def test_label_flip_raises_uncertainty_on_the_flipped_class(experiment, tmp_path):
    options = ["--pairs", "0>1", "--methods", "baseline,cusp", "--rates", 0.4, *write_backbone(tmp_path)]
    # The rise is tested against how much trainings differ, which is little only after many epochs, over many classes.
    options += ["--epochs", 15]
    table = experiment("label-flip", *options, data=write_shapes(tmp_path, train=960, test=160, classes=8))
    rises = table("rises").query("classes == 'flipped from'").set_index("model")
    # The best that a model can do is to give the other label the flipped share.
    assert rises.loc["baseline", "rise"] == pytest.approx(0.4, abs=0.2)
    assert len(rises) == 2 and (rises["rise"] > 2 * rises["rise_elsewhere"].abs()).all()
    assert (rises["auroc"] > 0.9).all() and (rises["p"] < 1e-3).all()
    assert (table("finding")["auroc_given_label"] > 0.85).all()


def simulated_rise(generator, gap, slope=1, shift=0, rise=0, scatter=0.0):
    """Ten classes, of which the affected five are harder. Noisy labels anywhere stretch and shift all log-odds."""
    labels = np.arange(400) // 40
    hard, difficulty = labels < 5, generator.normal(-14 + gap * (labels < 5), 2)
    before, retrained, after, control = (
        generator.normal(difficulty, 0.5) + generator.normal(0, scatter, 10)[labels] for _ in range(4)
    )
    noise = training_noise(expit(before), expit(retrained), labels)
    after, control = expit(slope * after + shift + rise * hard), expit(slope * control + shift)
    (row,) = rises_by_group(expit(before), after, control, noise, {"affected": hard})
    return row


@pytest.mark.parametrize("scatter", [0, 0.5])
@pytest.mark.parametrize(("gap", "slope", "shift"), [(0, 1, 0), (3, 1, 1), (6, 0.7, 0), (8, 1.3, -2), (8, 1.3, 2)])
def test_a_change_of_confidence_everywhere_is_no_rise_on_the_hard_classes(gap, slope, shift, scatter):
    generator = np.random.default_rng(0)
    p_values = np.array([simulated_rise(generator, gap, slope, shift, scatter=scatter)["p"] for _ in range(200)])
    assert np.mean(p_values < 0.05) <= 0.05 and 0.4 < np.median(p_values) < 0.6
    assert stats.kstest(2 * p_values[p_values < 0.5], "uniform", alternative="greater").pvalue > 0.01


@pytest.mark.parametrize("scatter", [0, 0.5])
def test_a_class_that_was_the_most_uncertain_already_can_rise(scatter):
    row = simulated_rise(np.random.default_rng(0), gap=8, rise=6, scatter=scatter)
    assert row["auroc"] > 0.95 and row["p"] < 1e-6


@pytest.mark.parametrize(("pairs", "sources"), [("0:6,2:4,7:9", [1, 3, 5, 8]), ("0:1,2:3,4:5,6:7", [8, 9])])
def test_the_control_flips_as_many_labels_as_it_can_and_only_in_other_classes(pairs, sources):
    train = load_dataset(None).train
    pairs = class_pairs(train.class_names, [pair.split(":") for pair in pairs.split(",")])
    flipped = flip_elsewhere(train, pairs, 0.3, seed=0).labels != train.labels
    assert np.unique(train.labels[flipped]).tolist() == sources and flipped.sum() == min(
        360 * len(pairs), 600 * len(sources)
    )
    assert flip_elsewhere(train, [(label, label + 1) for label in range(7)], 0.3, seed=0) is None


@pytest.mark.usefixtures("short_fits")
def test_ood_is_at_chance_for_the_same_data_and_perfect_for_the_oracle_on_other_data(experiment, cli):
    # Features grow with contrast, so any network puts bold noise far from faint shapes.
    for part, count, seed in (("train", 480, 0), ("test", 80, 1)):
        images, labels = shapes_data(count, seed)
        np.savez(f"faint-{part}.npz", x=images // 16, y=labels)
    np.savez("noise.npz", x=np.random.default_rng(0).integers(0, 256, (80, 20, 20, 3), dtype=np.uint8), y=np.zeros(80))
    options = ["--methods", "baseline,cusp", "--patterns", "digits", "--epochs", 3]
    scores = experiment("ood", *options, "--other", "noise.npz", data="faint")("ood").set_index("score")["auroc"]
    assert (
        len(scores) == 14
        and scores["oracle"] > 0.97
        and scores["distance"] > 0.9
        and abs(scores["random"] - 0.5) < 0.15
    )
    np.savez("noise.npz", x=np.zeros((80, 12, 12)), y=np.zeros(80))
    again = cli("experiment", "ood", "--data", "faint", *TINY, *options, "--other", "noise.npz", "--out", "run")
    assert again[0] == 2 and "the other data was" in again[1]
    assert cli("experiment", "ood", "--data", "faint", *TINY, *options, "--other", "faint", "--out", "same")[0] == 0
    assert pd.read_csv("same/ood.csv").query("score != 'oracle'")["auroc"].tolist() == pytest.approx([0.5] * 13)


def test_ood_holds_classes_out_of_training(experiment):
    table = experiment("ood", "--methods", "cusp", "--patterns", "orthogonal", "--seeds", 2)("ood")
    held_out = json.loads(Path("run/run.json").read_text())["held_out_classes"]
    assert [len(names) for names in held_out.values()] == [2, 2]
    assert (table["accuracy"] > 0.95).all() and table["auroc_sd"].notna().all()


def test_failure_finds_errors_on_images_that_show_no_class(experiment, tmp_path):
    for part, count, seed in (("train", 720, 0), ("test", 200, 1)):
        images, labels = shapes_data(count, seed, side=16)
        blank = np.random.default_rng(seed).random(count) < 0.25
        images[blank] = np.random.default_rng(seed).integers(0, 120, images[blank].shape)
        np.savez(f"foggy-{part}.npz", x=images, y=labels)
    table = experiment("failure", "--backbone", "lenet", "--learning-rate", 0.003, data="foggy")("failure").set_index(
        "detector"
    )
    assert len(table) == 14 and table["accuracy"].between(0.72, 0.9).all()
    assert (table.loc[["CE-MCP", "CE-TCP", "IAD-MCP", "IAD-TCP", "CUSP MSE", "CUSP CNN"], "auroc"] > 0.88).all()


def test_failure_measures_on_a_case_worked_out_directly():
    scores, wrong = np.array([0.1, 0.2, 0.3, 0.4, 0.5]), np.array([False, False, True, False, True])
    expected = {
        "auroc": 5 / 6,
        "auprc_success": (1 + 1 + 3 / 4) / 3,
        "auprc_error": (1 + 2 / 3) / 2,
        "fpr_at_85tpr": 0.5,
    }
    assert metrics.failure_measures(scores, wrong) == pytest.approx(expected | {"aurc": (1 / 3 + 1 / 4 + 2 / 5) / 5})


def test_feature_scores_match_scikit_learn():
    generator = torch.Generator().manual_seed(0)
    train, test = (
        torch.randn(count, 6, generator=generator) * torch.tensor([9, 5, 3, 0.5, 0.2, 0.1]) for count in (300, 9)
    )
    labels, output = torch.arange(300) % 2, Output(torch.tensor([[1.0, 0]] * 9), test)
    nearest = [
        NearestNeighbors(n_neighbors=1).fit(rows).kneighbors(test)[0][:, 0] for rows in (train, train[::2], train[1::2])
    ]
    np.testing.assert_allclose(features.nearest_distance(train)(output), nearest[0], rtol=1e-3)
    np.testing.assert_allclose(features.trust(train, labels)(output), np.log(nearest[1] / nearest[2]), atol=1e-3)
    components = PCA(0.95).fit(train.numpy())
    rebuilt = components.inverse_transform(components.transform(test.numpy()))
    np.testing.assert_allclose(features.pca(train)(output), ((test.numpy() - rebuilt) ** 2).sum(axis=1), rtol=1e-3)
    moment = EmpiricalCovariance(assume_centered=True).fit(np.vstack([train, np.eye(6)]))
    np.testing.assert_allclose(features.covariance(train)(output), moment.mahalanobis(test.numpy()) / 306, rtol=1e-3)
    assert features.geometrical(torch.tensor([[3.0, 0], [0, 4.0]]))(output).tolist() == pytest.approx([-0.2] * 9)


def test_corruptions_do_what_they_say():
    images = np.random.default_rng(0).uniform(0.4, 0.6, (50, 1, 14, 14)).astype(np.float32)
    np.testing.assert_allclose(corrupt(images, "rotation", 180, 0), images[..., ::-1, ::-1], atol=1e-5)
    assert (corrupt(images, "erasure", 21 / 49, 0) == 0).mean() == pytest.approx(21 / 49)
    assert (corrupt(images, "noise", 0.1, 0) - images).std() == pytest.approx(0.1, rel=0.03)


def test_corruption_raises_uncertainty(experiment, tmp_path):
    """Only a network that has converged is surest of the clean images."""
    table = experiment("corruption", *write_backbone(tmp_path), "--epochs", 12)
    assert (table("levels").query("level == 0")["auroc"] == 0.5).all()
    assert (table("following").query("corruption == 'noise'")["rank_correlation"] > 0.4).all()


def test_hardening_teaches_a_model_to_ignore_a_fragile_feature(experiment):
    """A faint tint gives the class away on every image, and a bold bar on nine in ten. Only the bar is robust."""
    for part, count, seed in (("train", 720, 0), ("test", 60, 1)):
        generator, labels = np.random.default_rng(seed), np.arange(count) % 2
        images = 0.5 + 0.03 * (2 * labels[:, None, None] - 1) + generator.normal(0, 0.005, (count, 16, 16))
        images[:, 6:10] = (labels ^ (np.arange(count) % 20 < 2))[:, None, None]
        np.savez(f"tinted-{part}.npz", x=images, y=labels)
    options = [
        "--methods",
        "baseline",
        "--backbone",
        "lenet",
        "--learning-rate",
        0.003,
        "--adversarial-training",
        0.1,
        "--eps",
        0.1,
    ]
    table = experiment("hardening", *options, "--effort", "quick", data="tinted")("hardening").set_index("training")
    assert table.loc["plain", "clean_accuracy"] > 0.95 and table.loc["plain", "worst_case_accuracy"] < 0.2
    assert table.loc["hardened", "worst_case_accuracy"] == pytest.approx(0.9, abs=0.02)


@pytest.mark.parametrize(
    ("last_seed", "doubted", "wins"), [(0.05, [], True), (0.5, [], False), (0.05, ["cusp dissolving"], False)]
)
def test_a_model_beats_adversarial_training_only_in_every_seed_and_beyond_doubt(last_seed, doubted, wins):
    columns = ["seed", "model", "training", "undetected_error", "p_holm"]
    rows = [(seed, "baseline", "hardened", 0.25, np.nan) for seed in range(3)]
    rows += [(seed, "cusp", "dissolving", share, 1e-5) for seed, share in enumerate((0.05, 0.05, last_seed))]
    table = pd.DataFrame(rows, columns=columns).assign(eps=0.05)
    tables = {"hardening": over_seeds(table, ["model", "training", "eps"]), "hardening_by_seed": table}
    *_, sentence = STUDIES["hardening"][2](
        Study(StudyRecord.model_construct(norm="linf", inconclusive=doubted), tables)
    )
    assert ("Significantly fewer" in sentence) == wins


@pytest.mark.parametrize(
    "recipe", sorted((Path(__file__).parents[1] / "experiments").rglob("*.toml")), ids=lambda path: path.stem
)
def test_the_shipped_recipes_are_valid(recipe):

    assert tomllib.loads(recipe.read_text())["data"] in (*NAMED, "tiny-imagenet")
    if "experiment =" in recipe.read_text():
        assert read_request("experiment", {"config": str(recipe)}).experiment in recipe.stem
    else:
        assert read_request("attack", {"config": str(recipe)}).eps


@pytest.mark.usefixtures("no_figures")
@pytest.mark.parametrize("name", STUDIES)
@pytest.mark.usefixtures("short_fits")
def test_models_at_chance_give_no_conclusion(name, cli):
    images, labels = shapes_data(400)
    np.savez("noise.npz", x=images, y=np.random.default_rng(0).permutation(labels))
    own = {"label-flip": ["--pairs", "0:1"], "hardening": ["--effort", "quick", "--samples", 4, "--eps", 0.5]}
    options = ["--data", "noise.npz", "--methods", "baseline", "--width", 2, "--epochs", 1, *own.get(name, [])]
    status, printed = cli("experiment", name, *options, "--out", "run")
    findings = {finding["id"] for finding in json.loads(Path("run/run.json").read_text())["findings"]}
    assert status == 0 and "No conclusion" in printed and name not in findings


@pytest.mark.parametrize(
    ("rise", "p", "words"),
    [(0.2, 1e-5, "instead (p < 0.001)"), (-0.01, 1e-5, "mixed"), (0.2, 0.3, "not clearly"), (0.2, np.nan, "cannot")],
)
def test_the_sentence_on_a_rise_agrees_with_its_figures(rise, p, words):
    sentence = _rise_in_words({"rise": rise, "p": p})
    assert words in sentence and ("not clearly" in sentence) == (p > 0.05)
