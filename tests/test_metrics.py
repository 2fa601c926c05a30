import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.metrics import roc_auc_score
from toys import linear

import robust_cusp
from robust_cusp.evaluation import metrics
from robust_cusp.models.output import Output
from robust_cusp.scores import direct


@pytest.mark.parametrize(("hits", "count"), [(0, 10), (3, 10), (499, 500), (7, 7)])
def test_intervals_match_scipy(hits, count):
    expected = stats.binomtest(hits, count).proportion_ci(method="wilson")
    assert metrics.share(np.arange(count) < hits) == pytest.approx((hits / count, *expected), abs=1e-12)


def test_auroc_matches_scikit_learn_with_ties_and_is_never_flipped():
    generator = np.random.default_rng(0)
    positives, negatives = generator.integers(0, 6, 50), generator.integers(2, 9, 80)
    expected = roc_auc_score([1] * 50 + [0] * 80, [*positives, *negatives])
    assert metrics.auroc(positives, negatives) == pytest.approx(expected) and expected < 0.5


def test_paired_test_and_holm_correction():
    first, second = np.array([True] * 9 + [False] * 2 + [True] * 20), np.array([False] * 9 + [True] * 22)
    assert metrics.paired_p_value(first, second) == pytest.approx(stats.binomtest(2, 11).pvalue)
    assert metrics.paired_p_value(first, first) == 1
    np.testing.assert_allclose(metrics.holm(np.array([0.04, 0.01, 0.03])), [0.06, 0.03, 0.06])


def test_the_threshold_holds_false_alarms_to_five_percent():
    draws = np.random.default_rng(0).normal(size=(20_000, 40))
    assert np.mean([row[-1] > metrics.alarm_threshold(row[:-1]) for row in draws]) == pytest.approx(0.05, abs=0.005)


@pytest.mark.parametrize("score", [direct.max_softmax, direct.entropy, direct.functional_margin])
def test_scores_do_not_tie_at_large_margins(score):
    margins = torch.linspace(20, 40, 50)
    values = score(Output(torch.nn.functional.pad(margins[:, None], (0, 9))))
    assert (values.diff() < 0).all()


def test_scores_match_their_definitions():
    generator = torch.Generator().manual_seed(0)
    logits, surrogate = 2 * torch.randn(20, 4, generator=generator), torch.randn(20, 1, 3, 3, generator=generator)
    patterns = torch.rand(4, 1, 3, 3, generator=generator)
    output, top = Output(logits, None, surrogate, patterns), logits.double().softmax(dim=1).topk(2).values
    drawn, expected = surrogate.sigmoid().flatten(1), patterns[logits.argmax(dim=1)].flatten(1)
    definitions = {
        direct.max_softmax: ((1 - top[:, 0]) / top[:, 0]).log(),
        direct.entropy: stats.entropy(logits.softmax(dim=1), axis=1),
        direct.functional_margin: (1 - top[:, 0] + top[:, 1]).log(),
        direct.cusp_mse: (drawn - expected).square().mean(dim=1),
        direct.cusp_bce: torch.nn.functional.binary_cross_entropy(drawn, expected, reduction="none").mean(dim=1),
    }
    for score, values in definitions.items():
        np.testing.assert_allclose(score(output), values, atol=1e-5)


def test_both_tables_follow_from_the_samples():
    model, images, labels = linear(count=200)
    result = robust_cusp.sweep(model, (images, labels), 0.05, attacks="pgd")
    clean, attacked = (result.samples.query("attack == @name").reset_index() for name in ("clean", "pgd"))
    was_right, is_right = (rows["prediction"] == rows["label"] for rows in (clean, attacked))
    assert result.summary["accuracy"].tolist() == [was_right.mean(), (was_right & is_right).mean()]
    assert result.summary["accuracy_drop"][1] == pytest.approx(was_right.mean() - is_right.mean())
    row, positives = result.detection.query("score == 'entropy'").iloc[0], attacked[was_right & ~is_right]
    quiet_clean, quiet_attacked = (rows["entropy"] <= rows["entropy_threshold"] for rows in (clean, attacked))
    assert row["auroc"] == pytest.approx(
        roc_auc_score([1] * len(positives) + [0] * 200, [*positives["entropy"], *clean["entropy"]])
    )
    assert row["tpr_at_5fpr"] == pytest.approx(1 - quiet_attacked[positives.index].mean())
    assert row["undetected_error"] == pytest.approx(((~was_right & quiet_clean) | (~is_right & quiet_attacked)).mean())


def test_no_image_sets_its_own_threshold_and_attacks_set_none():
    model, images, labels = linear(count=40)

    def thresholds(images, eps):
        result = robust_cusp.sweep(model, (images, labels), eps, attacks="fgsm", min_clean_accuracy=0)
        return result.samples.query("attack == 'fgsm'")["entropy_threshold"].to_numpy()

    before = thresholds(images, 0.01)
    np.testing.assert_array_equal(before, thresholds(images, 0.5))
    changed = images.clone()
    changed[0] = 0.5  # every logit is 0 here: the largest entropy there is
    after = thresholds(changed, 0.01)
    assert after[0] == before[0] and (after != before).sum() == 20
