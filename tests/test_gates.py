"""A pass rests on enough distinct images, and everything that tells the verdict tells the same one."""

import json
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from torch import nn
from toys import Apply, finding_ids, linear, survives, write_user_files

import robust_cusp
from robust_cusp import InputError
from robust_cusp.evaluation.metrics import paired_interval
from robust_cusp.evaluation.sample_size import drop_shortage, share_shortage

pytestmark = pytest.mark.usefixtures("no_figures", "short_random_search", "short_adaptive")


def brightness(count, weak=0):
    """Two classes by the first pixel. At epsilon 0.1 the first `weak` images fall, and no others."""
    images, labels = torch.rand(count, 1, 2, 2, generator=torch.Generator().manual_seed(0)), torch.arange(count) % 2
    images[:, 0, 0, 0] = 0.5 + (2 * labels - 1) * torch.where(torch.arange(count) < weak, 0.05, 0.3)
    return images, labels


def gate_of(data, **options):
    model = Apply(lambda images: 10 * (images[:, 0, 0, 0] - 0.5))
    result = robust_cusp.sweep(model, data, 0.1, attacks="worst-case", effort="quick", **options)
    (gate,) = result.record["gates"]
    assert result.verdict == gate["status"] and result.passed == gate["passed"]
    return result, gate


@pytest.mark.parametrize(("limit", "fewest"), [(0.5, 5), (0.9, 29), (0.99, 299)])
def test_a_perfect_result_passes_from_the_count_at_which_it_clears_the_gate(limit, fewest):
    bounds = [stats.binomtest(n, n, alternative="greater").proportion_ci().low for n in (fewest - 1, fewest)]
    assert bounds[0] < limit <= bounds[1]
    result, gate = gate_of(brightness(fewest - 1), fail_under=limit)
    assert (gate["status"], gate["images_needed"]) == ("inconclusive", fewest) and f"{fewest} would" in repr(result)
    assert gate_of(brightness(fewest), fail_under=limit)[0].passed


def test_a_target_gate_needs_as_many_images_of_the_other_classes():
    statuses = [gate_of(brightness(count), target=1, max_target_rate=0.1)[1]["status"] for count in (56, 58)]
    assert statuses == ["inconclusive", "pass"]


def test_too_few_images_can_still_fail():
    assert gate_of(brightness(4, weak=2), fail_under=0.9)[1]["status"] == "fail"


def test_the_whole_test_set_decides_by_its_share_and_a_sample_by_its_bound():
    data = brightness(200, weak=18)
    assert gate_of(data, fail_under=0.9)[0].passed and gate_of(data, fail_under=0.5, samples=40)[0].passed
    statuses = {gate_of(data, fail_under=0.92, samples=40, seed=seed)[1]["status"] for seed in range(5)}
    assert statuses == {"fail", "inconclusive"}


@pytest.mark.parametrize(("population", "drawn", "limit"), [(200, 40, 0.9), (10_000, 100, 0.5), (1000, 900, 0.8)])
def test_a_sample_of_a_test_set_that_just_misses_the_gate_seldom_passes(population, drawn, limit):
    counts = np.arange(drawn + 1)
    passes = [
        count >= limit * drawn and not share_shortage(counts[1:] <= count, limit, population - drawn)
        for count in counts
    ]
    chances = stats.hypergeom.pmf(counts, population, round(limit * population) - 1, drawn)
    assert 0 < chances[passes].sum() <= 0.05


def test_the_count_that_is_said_to_settle_a_gate_does():
    shortage = share_shortage(np.arange(100) < 92, 0.9, 9900)
    good = np.arange(shortage.needed) < 0.92 * shortage.needed - 0.999
    assert 100 < shortage.needed < 1000 and share_shortage(good, 0.9, 10_000 - shortage.needed) is None


def test_a_gate_on_the_drop_needs_images_too():
    few, many = np.ones(20, bool), np.ones(149, bool)
    assert drop_shortage(few, few, 0.02, 0).needed == 149 and drop_shortage(many, many, 0.02, 0) is None
    some = np.arange(20) < 10
    assert drop_shortage(some, some, 0.02, 0).needed == 149 and drop_shortage(some, some, 0, 0).cause == "unprovable"
    assert drop_shortage(some, few, 0, 0) is None  # a clear gain


def test_copies_count_once_in_intervals_and_toward_a_pass():
    images, labels = brightness(5)
    result, gate = gate_of((images.repeat(60, 1, 1, 1), labels.repeat(60)), fail_under=0.95)
    assert (gate["status"], gate["images_needed"]) == ("inconclusive", 59) and "copies" in finding_ids(result)
    lowest = stats.binomtest(5, 5).proportion_ci(method="wilson").low
    assert result.summary["accuracy_low"].tolist() == pytest.approx([lowest] * len(result.summary))


def test_copies_of_the_strong_images_cannot_lift_a_model_over_the_gate():
    images, labels = brightness(40, weak=20)
    rows = torch.cat([torch.arange(40), torch.arange(20, 40).repeat(5)])
    assert gate_of((images[rows], labels[rows]), fail_under=0.8)[1]["status"] == "inconclusive"


def test_a_run_with_no_gate_is_ungated_and_exits_with_0(cli, tmp_path):
    toy, options = write_user_files(tmp_path, classes=3, count=20)
    status, printed = cli("review", *options, "--eps", 0.3, "--effort", "quick", "--out", "run")
    assert status == 0 and "Verdict: ungated" in printed and "no doubt" not in printed
    result = robust_cusp.sweep(toy[0], toy[1:], 0.3, attacks="pgd")
    assert (result.verdict, result.passed) == ("ungated", False)


def test_clean_accuracy_covers_the_images_of_the_target_class(cli):
    model, images, labels = linear(classes=3, count=90)
    never = nn.Sequential(model, Apply(lambda logits: logits - torch.tensor([0, 0, 100.0])))
    for name, subject in (("old", model), ("new", never)):
        result = robust_cusp.sweep(subject, (images, labels), 0.01, attacks="pgd", target=2, out=name)
        clean = result.summary.query("attack == 'clean'").iloc[0]
        truth = (subject(images).argmax(dim=1) == labels).float().mean().item()
        assert (clean["n"], clean["accuracy"]) == (90, pytest.approx(truth))
    status, printed = cli("compare", "old", "new", "--max-drop", "0.1@0")
    assert status == 1 and "Verdict: failed" in printed


@pytest.mark.parametrize("more", ['fail-under = "0.1@0.01"', "fail-under = 0.01", 'max-undetected = "0.99@0.01"'])
def test_one_more_gate_on_a_threat_leaves_the_overall_gate_as_it_was(more, cli, tmp_path):
    toy, options = write_user_files(tmp_path, classes=3, count=40)
    assert survives(*toy, 0.1).mean() < 0.4 < survives(*toy, 0.01).mean()
    Path("suite.toml").write_text(f'fail-under = 0.4\neffort = "quick"\n[[threats]]\neps = "0.01,0.1"\n{more}\n')
    assert cli("review", *options, "--config", "suite.toml", "--out", "run")[0] == 1
    assert pd.read_csv("run/all_threats.csv")["accuracy"].item() == pytest.approx(survives(*toy, 0.1).mean())


def threats(*bodies):
    return 'effort = "quick"\n' + "".join(f"[[threats]]\n{body}\n" for body in bodies)


GATE, DOUBT = "eps = 0.01\nfail-under = 0.1", "eps = 0.01\nqueries = 20"
OUTSIDE = "access = 'labels'\n"
OUTCOMES = {
    "two equal gates": (threats(GATE, "norm = 'l2'\n" + GATE), "pass", 0),
    "a gate beside a doubt": (
        OUTSIDE + threats("norm = 'spatial'\neps = 1\nfail-under = 0.1", DOUBT),
        "inconclusive",
        1,
    ),
    "a gate beside none": (threats(GATE, "norm = 'l2'\neps = 0.1"), "pass", 0),
    "a failed gate": ("eps = 0.3\nfail-under = 0.5\neffort = 'quick'", "fail", 1),
    "too few images": ("eps = 0.001\nfail-under = 0.8\nsamples = 5\neffort = 'quick'", "inconclusive", 1),
    "a doubt and no gate": (OUTSIDE + DOUBT, "inconclusive", 1),
    "no gate": ("eps = 0.3\neffort = 'quick'", "ungated", 0),
}
WORDS = {"pass": "passed", "fail": "failed"}


@pytest.mark.parametrize("name", OUTCOMES)
def test_the_exit_status_the_junit_file_the_record_and_the_page_agree(name, cli, tmp_path):
    config, verdict, expected = OUTCOMES[name]
    _, options = write_user_files(tmp_path, classes=3, count=40)
    Path("review.toml").write_text(config)
    status, printed = cli("review", *options, "--config", "review.toml", "--out", "run")
    heading = f"Verdict: {WORDS.get(verdict, verdict)}"
    assert status == expected and json.loads(Path("run/run.json").read_text())["verdict"] == verdict, printed
    assert all(
        heading in text
        for text in (printed, *(Path("run", file).read_text() for file in ("report.html", "summary.md")))
    )
    junit = ElementTree.parse("run/junit.xml").getroot()
    tests = junit.findall(".//testcase")
    assert bool(junit.findall(".//failure")) == bool(int(junit.get("failures"))) == bool(status)
    assert len({test.get("name") for test in tests}) == len(tests) > 0
    assert all(float(test.get("time")) > 0 for test in tests)


@pytest.mark.parametrize(("norm", "attack"), [("l0", "fgsm"), ("l1", "fgm"), ("patch", "fgsm"), ("spatial", "fgsm")])
def test_an_attack_of_another_norm_cannot_stand_in_for_the_one_that_was_asked(norm, attack):
    model, *data = linear()
    with pytest.raises(InputError, match=attack):
        robust_cusp.sweep(model, data, 1, norm=norm, attacks=attack)


@pytest.mark.parametrize("count", [20, 100, 500])
@pytest.mark.parametrize(("better", "worse"), [(0, 0.005), (0, 0.02), (0, 0.1), (0.002, 0.03), (0.1, 0.2)])
def test_the_paired_interval_covers_95_percent_where_changes_are_rare(better, worse, count):
    drawn = np.random.default_rng(0).multinomial(count, [better, worse, 1 - better - worse], 20_000)
    outcomes, times = np.unique(drawn[:, :2], axis=0, return_counts=True)
    low, high = np.array([paired_interval(up, down, count) for up, down in outcomes]).T
    assert times[(low <= better - worse) & (better - worse <= high)].sum() / times.sum() >= 0.95
    assert np.average(high - low, weights=times) < 5 * np.sqrt((better + worse) / count) + 10 / count


def test_the_paired_interval_is_tangos_widened_by_half_an_image():
    """At each end the score statistic is 1.96, with the likeliest shares found by brute force."""
    better, worse, count = 20, 12, 161
    for end, side in zip(paired_interval(better, worse, count), (1, -1), strict=True):
        shares = np.linspace(max(0, -end), (1 - end) / 2, 100_001)[1:-1]
        likelihood = stats.multinomial.logpmf(
            [better, worse, count - better - worse], count, np.stack([shares + end, shares, 1 - 2 * shares - end], 1)
        )
        variance = count * (2 * shares[likelihood.argmax()] + end * (1 - end))
        assert (side * (better - worse - count * end) - 0.5) / np.sqrt(variance) == pytest.approx(1.96, abs=1e-3)
