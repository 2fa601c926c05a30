"""Gates, the first screen, JUnit XML and `compare`, on linear models whose right figures are known."""

import copy
import json
import re
import shutil
import zipfile
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
import torch
from toys import Apply, linear, save_picture, survives, write_user_files

import robust_cusp
from robust_cusp.evaluation.engine import sharing

pytestmark = pytest.mark.usefixtures("no_figures", "short_random_search", "short_adaptive")
EPSILONS = (0.01, 0.03, 0.1)
STORED = Path(__file__).parent / "stored"


def first_screen(folder):
    page = Path(folder, "report.html").read_text()
    return re.sub(r"<[^>]+>", " ", page[page.index('<section class="first">') : page.index("</section>")])


def junit_cases(folder):
    cases = ElementTree.parse(f"{folder}/junit.xml").iter("testcase")
    return {case.get("name"): next((one.get("type") for one in case.iter("failure")), "pass") for case in cases}


def masked(model):
    return torch.nn.Sequential(model, Apply(lambda logits: 10.0 * (logits == logits.amax(dim=1, keepdim=True))))


def test_a_gate_is_held_at_the_epsilon_that_it_names(cli, tmp_path):
    toy, options = write_user_files(tmp_path)
    near, far = (survives(*toy, eps).mean() for eps in (0.02, 0.1))
    assert far < 0.3 < near
    options += ["--eps", "0.01,0.1", "--effort", "quick"]
    assert cli("review", *options, "--fail-under", 0.3)[0] == 1
    assert cli("review", *options, "--fail-under", "0.3@0.02", "--out", "pass")[0] == 0
    assert f"{near:.1%}" in first_screen("pass") and junit_cases("pass") == {"--fail-under 0.3@0.02": "pass"}
    assert cli("review", *options, "--fail-under", "0.3@0.02", "--fail-under", "0.3@0.1", "--out", "fail")[0] == 1
    gates = json.loads(Path("fail/run.json").read_text())["gates"]
    assert [(gate["eps"], gate["value"], gate["status"]) for gate in gates] == [
        (0.02, near, "pass"),
        (0.1, far, "fail"),
    ]
    assert list(junit_cases("fail").values()) == ["pass", "fail"] and f"{far:.1%}" in first_screen("fail")
    assert cli("report", "fail")[0] == 0


@pytest.mark.parametrize(
    "gate", ["0,5", "0,1", "0.5@", "0.5@0.01:0.1", "50@0.1", "0.5@0", "0.5@8", "@0.1", "0.5@0.01,2/255"]
)
def test_a_gate_that_makes_no_sense_is_refused(gate):
    model, images, labels = linear()
    with pytest.raises(robust_cusp.InputError):
        robust_cusp.review(model, (images, labels), 0.1, fail_under=gate)


def test_only_a_claimed_detector_is_critical():
    model, images, labels = linear()
    for scores, severity in ((None, "info"), ("max-softmax", "critical")):
        result = robust_cusp.review(model, (images, labels), 0.1, scores=scores, effort="quick")
        assert [finding["severity"] for finding in result.findings if finding["id"] == "detector"] == [severity]


def test_the_page_names_the_halving_change_the_effort_and_the_threat(tmp_path):
    model, images, labels = linear()
    epsilons = np.arange(1, 9) / 100
    halving = next(eps for eps in epsilons if survives(model, images, labels, eps).mean() <= 0.9 / 2)
    page = robust_cusp.review(model, (images, labels), epsilons, effort="quick").save(tmp_path / "plain").read_text()
    assert f"ε ≤ {halving:g}" in first_screen(tmp_path / "plain") and "alarm" not in first_screen(tmp_path / "plain")
    assert all(words in page for words in ("quick effort", "AML.T0043.000", "NISTAML.022")) and "T0043.001" not in page
    robust_cusp.review(model, (images, labels), 0.05, max_undetected=0.1).save(tmp_path / "claimed")
    assert "Wrong with no alarm" in first_screen(tmp_path / "claimed")


@pytest.mark.usefixtures("no_repairs")
def test_an_inconclusive_run_shows_no_good_news_and_passes_no_comparison(cli):
    model, images, labels = linear()
    for name, one in (("sound", model), ("masked", masked(model))):
        robust_cusp.review({"a\x01<b>": one}, (images, labels), 0.01, effort="quick", fail_under=0.1, out=name)
    assert list(junit_cases("masked").values()) == ["inconclusive"]
    assert all(words in first_screen("masked") for words in ("may be far lower", "unknown", "logits"))
    for runs in (("sound", "masked"), ("masked", "sound"), ("masked", "masked")):
        for gate in ([], ["--max-drop", 0.001], ["--max-drop", 1]):
            status, printed = cli("compare", *runs, *gate)
            assert status == 1 and "Verdict: inconclusive" in printed, printed


@pytest.mark.parametrize("data", ["pictures", "pictures.zip"])
def test_evidence_and_examples_name_their_files_and_classes(cli, tmp_path, monkeypatch, data):
    monkeypatch.setitem(sharing._CHUNK_LIMITS, "cpu", (10, 10**6))
    (_, images, labels), options = write_user_files(tmp_path, classes=4)
    with zipfile.ZipFile("pictures.zip", "w") as archive:
        for number, (image, label) in enumerate(zip(images, labels, strict=True)):
            save_picture(image, file := Path("pictures", "abcd"[label], f"{number}.png"))
            archive.write(file)
    assert cli("review", *options[:4], "--data", data, "--eps", "0.1,0.4", "--effort", "quick", "--out", "run")[0] == 0
    evidence = pd.read_csv("run/evidence/index.csv")
    assert len(evidence) == 54
    for row in evidence.itertuples():
        source = Path(row.source_file)
        assert source.parts[0] == data and source.parent.name == row.label_name == "abcd"[labels[int(source.stem)]]
        assert row.prediction_name == "abcd"[row.prediction] != row.label_name
    assert sorted(re.findall(r"✓ (\w)", first_screen("run"))) == list("abcd")


@pytest.fixture
def releases(cli):
    model, images, labels = linear(count=200)
    worse = copy.deepcopy(model)
    # Large weights on a pixel that is always the same change no clean answer.
    images[:, 0, 0, 0] = 0.6
    for one, weight in ((model, 0), (worse, 30)):
        with torch.no_grad():
            one[1].weight[:, 0] = weight * torch.linspace(-1, 1, 10)
            one[1].bias -= 0.6 * one[1].weight[:, 0]
    for name, one in (("old", model), ("new", worse)):
        robust_cusp.sweep(one, (images, labels), EPSILONS, attacks="worst-case", out=name)
    return model, worse, images, labels


def test_compare_equals_the_closed_form(cli, releases):
    old, new, images, labels = releases
    was, now = (np.array([survives(model, images, labels, eps) for eps in (0, *EPSILONS)]) for model in (old, new))
    drops = was.mean(axis=1) - now.mean(axis=1)
    assert cli("compare", "old", "new", "--max-drop", drops.max() - 0.001, "--out", "run")[0] == 1
    table = pd.read_csv("run/difference.csv")
    np.testing.assert_allclose(table["difference"], -drops, atol=1e-12)
    assert table["worse"].tolist() == (was & ~now).sum(axis=1).tolist() and table["verdict"][drops.argmax()] == "worse"
    assert set(pd.read_csv("run/worse_images.csv")["index"]) == set(np.flatnonzero((was & ~now).any(axis=0)))
    classes = pd.read_csv("run/classes.csv").sort_values("class_name")
    np.testing.assert_allclose(classes["new_accuracy"], pd.Series(now[drops.argmax()]).groupby(labels.numpy()).mean())
    assert list(junit_cases("run").values()) == ["fail"]
    page = Path("run/report.html").read_text()
    assert cli("report", "run")[0] == 0 and Path("run/report.html").read_text() == page
    for arguments in (["--max-drop", round(drops.max(), 3)], ["--max-drop", "0.1@0"], []):
        assert cli("compare", "old", "new", *arguments)[0] == 0
    assert cli("compare", "new", "old", "--max-drop", 0.02)[0] == 0
    assert cli("compare", "old", "new", "--max-drop", "0.1@0.2")[0] == 2


def test_a_clean_loss_fails_where_nothing_survives_either_way_and_one_step_cannot_pass(cli):
    model, images, labels = linear()
    worse = torch.nn.Sequential(model, Apply(lambda logits: logits + 2 * torch.eye(10)[0]))
    for name, one in (("old", model), ("new", worse)):
        robust_cusp.sweep(one, (images, labels), 0.5, attacks="pgd", out=name)
    robust_cusp.sweep(model, (images, labels), 0.01, attacks="fgsm", out="weak")
    for runs, words in ((("old", "new"), "on clean images"), (("weak", "weak"), "attacks alone cannot show")):
        status, printed = cli("compare", *runs, "--max-drop", 0.02)
        assert status == 1 and words in printed, printed


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"samples": 30}, "number of images"),
        ({"norm": "l2"}, "the norm"),
        ({"eps": 0.02}, "the epsilons"),
        ({"effort": "quick"}, "the effort"),
        ({"attacks": "apgd"}, "the attacks"),
        ({"data": linear(seed=1)[1:], "min_clean_accuracy": 0}, "the images or their labels"),
    ],
)
def test_runs_that_differ_are_refused(cli, changes, named):
    model, *data = linear()
    for name, own in (("old", {}), ("new", changes)):
        robust_cusp.sweep(model, **{"data": tuple(data), "eps": 0.01, "attacks": "pgd", "out": name} | own)
    status, printed = cli("compare", "old", "new")
    assert status == 2 and named in printed and not Path("reports").exists()


def test_runs_of_earlier_releases_are_compared(cli):
    shutil.copytree(STORED, "stored")
    for run in Path("stored").glob("*/run"):
        assert cli("compare", run, run, "--max-drop", 0.5, "--out", run.parent.name)[0] == 0
        assert not pd.read_csv(f"{run.parent.name}/difference.csv")["difference"].any()
    status, printed = cli("compare", *["stored/format-1/masked-run"] * 2, "--max-drop", 0.5)
    assert status == 1 and "inconclusive" in printed and "0.2.0" in printed
    status, printed = cli("compare", "stored/format-2/run", "stored/format-2/run", "--old-model", "cusp")
    assert status == 2 and "--new-model" in printed


def test_no_gain_under_attack_excuses_a_clean_loss_but_a_limit_of_its_own_does(cli):
    images, labels = (
        torch.linspace(0.3, 0.7, 400).view(-1, 1, 1, 1).expand(-1, 1, 2, 2).clone(),
        torch.arange(400) // 200,
    )
    images[:, 0, 0, 0] = 0.5 + 0.001 * (2 * labels - 1)
    readers = {"faint": (0, 0.5), "sturdy": (3, 0.52), "lopsided": (3, 0.69)}
    for name, (pixel, middle) in readers.items():
        model = Apply(lambda batch, pixel=pixel, middle=middle: batch.flatten(1)[:, pixel] - middle)
        robust_cusp.sweep(model, (images, labels), 0.12, attacks="pgd", min_clean_accuracy=0, out=name)
    status, printed = cli("compare", "faint", "sturdy", "--max-drop", 0.02)
    assert status == 1 and "5.0 points (20 of 400 images) on clean images" in printed and "0.08@0" in printed
    assert cli("compare", "faint", "sturdy", "--max-drop", 0.02, "--max-drop", "0.08@0")[0] == 0
    status, printed = cli("compare", "faint", "lopsided", "--max-drop", 0.02, "--max-drop", "0.08@0")
    assert status == 1 and "on clean images" in printed
