"""`attack`, `train`, `review` and `report`, as a user runs them."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from toys import linear, save_picture, survives, write_backbone, write_shapes, write_user_files

import robust_cusp
from robust_cusp.scores.names import SCORES

pytestmark = pytest.mark.usefixtures("short_random_search", "short_fits", "short_adaptive")
TINY = ["--width", 4, "--epochs", 6, "--learning-rate", 0.01]
SUMMARY = ["model", "attack", "norm", "eps", "n", "accuracy", "accuracy_low", "accuracy_high", "accuracy_drop"]
DETECTION = ["model", "attack", "norm", "eps", "score", "n_adversarial", "auroc", "tpr_at_5fpr", "undetected_error"]


def record_of(folder):
    return json.loads(Path(folder, "run.json").read_text())


def test_the_main_job_writes_a_whole_run_that_report_redraws(cli, tmp_path, request):
    data = write_shapes(tmp_path)
    status, printed = cli(
        "attack",
        "--eps",
        "0.02:0.5",
        "--points",
        2,
        "--data",
        data,
        "--effort",
        "quick",
        "--steps",
        8,
        "--samples",
        24,
        "--train-batch-size",
        32,
        *TINY,
    )
    assert status == 0, printed
    (run,) = Path("reports").iterdir()
    assert str(run / "report.html") in printed
    summary, detection, record = pd.read_csv(run / "summary.csv"), pd.read_csv(run / "detection.csv"), record_of(run)
    assert (list(summary), list(detection), len(summary)) == (SUMMARY, DETECTION, 3 * (1 + 4 * 2))
    assert summary.query("attack == 'clean'")["accuracy"].min() > 0.9
    assert summary.query("attack == 'pgd' and eps == 0.5")["accuracy"].max() == 0
    aimed = detection.query("attack == 'adaptive'").groupby("model")["score"].agg(set).to_dict()
    assert aimed == {"baseline": {"max-softmax"}, "cusp": {"cusp-mse"}, "dirichlet": {"dirichlet-tcp"}}
    assert record["format_version"] == 5 and record["passes"]["forward"] > record["passes"]["backward"] > 0
    assert all(set(finding) == {"id", "severity", "message"} for finding in record["findings"])

    page = (run / "report.html").read_text()
    assert "one seed does not measure training noise" in page
    assert re.search(r"dirichlet-tcp \(trained on [\d,]+ errors\)", page)
    assert not re.search(r"""(src|href)=["'](?!data:)|url\(|<script""", page)
    figures = {path.name for path in (run / "figures").iterdir()}
    assert figures == {
        f"{name}.{kind}"
        for name in ("overview", "accuracy", "detection", "scores", "roc", "gallery")
        for kind in ("png", "pdf")
    }
    assert all(path.read_bytes().startswith(b"%PDF") for path in run.glob("figures/*.pdf"))
    request.getfixturevalue("no_pdf")
    shutil.rmtree(run / "figures")
    (run / "report.html").unlink()
    assert cli("report", run)[0] == 0
    assert (run / "report.html").read_text() == page


@pytest.mark.usefixtures("no_figures")
def test_saved_models_have_every_score_and_none_looks_at_the_labels(cli, tmp_path):
    data = write_shapes(tmp_path)
    assert cli("train", "--data", data, "--batch-size", 32, "--out", "models", *TINY)[0] == 0
    assert Path("models/surrogates.png").exists()
    with np.load(f"{data}-test.npz") as test:
        np.savez("shuffled-test.npz", x=test["x"], y=np.roll(test["y"], 1))
    shutil.copy(f"{data}-train.npz", "shuffled-train.npz")
    options = [
        "--model",
        "models/cusp",
        "--model",
        "models/dirichlet",
        "--eps",
        0.1,
        "--attacks",
        "fgsm",
        "--scores",
        ",".join(SCORES),
    ]
    clean = []
    for name in (data, "shuffled"):
        status, printed = cli("attack", *options, "--data", name, "--out", f"{name}-run", "--min-clean-accuracy", 0)
        assert status == 0, printed
        # By model and image: a self-check can add an attack to one run alone, which shifts the rows that follow.
        rows = pd.read_parquet(f"{name}-run/samples.parquet").query("attack == 'clean'")
        clean.append(rows.set_index(["model", "index"]))
    columns = [f"{score}{suffix}" for score in SCORES for suffix in ("", "_threshold")]
    assert clean[0][columns].notna().any().all() and clean[0][columns].equals(clean[1][columns])
    assert record_of("shuffled-run")["models"][0]["thresholds_from"] == "validation"
    status, printed = cli("attack", *options, "--data", f"{data}-train.npz")
    assert status == 2 and "was trained on" in printed


@pytest.mark.usefixtures("no_figures")
def test_adaptive_can_aim_at_every_score(cli, tmp_path):
    scores = [name for name in SCORES if name != "dirichlet-tcp"]
    options = ["--data", write_shapes(tmp_path), *write_backbone(tmp_path), "--epochs", 6, "--learning-rate", 0.01]
    options += ["--methods", "cusp", "--samples", 8, "--effort", "quick"]
    status, printed = cli(
        "attack", *options, "--eps", 1, "--attacks", "adaptive", "--scores", ",".join(scores), "--out", "run"
    )
    assert status == 0, printed
    slipped = pd.read_csv("run/detection.csv").query("attack == 'adaptive'").set_index("score")["undetected_error"]
    # With no limit, any clean image of another class is wrong and unflagged.
    assert set(slipped.index) == set(scores) and slipped.min() == 1, slipped


@pytest.mark.usefixtures("no_figures")
def test_a_model_trained_on_a_single_file_is_tested_only_on_its_held_out_images(cli, tmp_path):
    data = f"{write_shapes(tmp_path)}-train.npz"
    assert cli("train", "--data", data, "--batch-size", 32, "--methods", "baseline", "--out", "models", *TINY)[0] == 0
    assert (
        cli("attack", "--model", "models/baseline", "--data", data, "--eps", 0.1, "--attacks", "fgsm", "--out", "run")[
            0
        ]
        == 0
    )
    assert set(pd.read_csv("run/summary.csv")["n"]) == {40}
    assert record_of("models")["models"]["baseline"]["images"] == 400


@pytest.mark.parametrize(("norm", "eps"), [("linf", "3/255,0.03"), ("l2", "0.05,0.15")])
@pytest.mark.usefixtures("unrendered_figures")
def test_a_review_gives_the_true_answer_with_evidence_that_holds(cli, tmp_path, norm, eps):
    (model, images, labels), options = write_user_files(tmp_path)
    status, printed = cli("review", *options, "--eps", eps, "--norm", norm, "--effort", "quick", "--out", "run")
    assert status == 0, printed
    summary = pd.read_csv("run/summary.csv")
    floats, saved = (summary.query("attack == @name") for name in ("worst-case", "worst-case-8bit"))
    assert floats["accuracy"].tolist() == pytest.approx(
        [survives(model, images, labels, eps, norm).mean() for eps in floats["eps"]]
    )
    if norm == "linf":
        assert saved["accuracy"].tolist() == pytest.approx(
            [survives(model, images, labels, levels / 255).mean() for levels in (3, 7)]
        )
    else:
        np.testing.assert_allclose(saved["accuracy"], floats["accuracy"], atol=0.02)

    evidence = pd.read_csv("run/evidence/index.csv")
    assert len(evidence) == round(saved["accuracy_drop"].iloc[-1] * 60) > 0
    for row in evidence.to_dict("records"):
        image = torch.tensor(np.asarray(Image.open(Path("run/evidence", row["file"]))) / 255).float()
        assert (image - images[row["index"]]).flatten().norm(p=np.inf if norm == "linf" else 2) <= row["eps"] + 1e-6
        assert model(image[None, None]).argmax() == row["prediction"] != row["label"] == labels[row["index"]]
    page = Path("run/report.html").read_text()
    assert all(
        part in page for part in ("Verdict", "What was not tested", "upper bound", "Self-checks", "robust-cusp review")
    )


@pytest.mark.usefixtures("no_figures")
@pytest.mark.parametrize(
    ("gate", "limit", "expected"),
    [("--fail-under", 0.1, 0), ("--fail-under", 0.85, 1), ("--max-undetected", 0.9, 0), ("--max-undetected", 0.05, 1)],
)
def test_gates_set_the_exit_status(cli, tmp_path, gate, limit, expected):
    _, options = write_user_files(tmp_path)
    assert cli("review", *options, "--eps", 0.03, "--effort", "quick", gate, limit, "--out", "run")[0] == expected
    assert ("failed" if expected else "passed") in Path("run/summary.md").read_text().splitlines()[0]


@pytest.mark.usefixtures("no_figures")
def test_folders_a_csv_and_arrays_give_the_same_result(cli, tmp_path):
    (_, images, labels), options = write_user_files(tmp_path)
    lines = ["file,label"]
    for number, (image, label) in enumerate(zip(images, labels, strict=True)):
        save_picture(image.expand(3, -1, -1), Path("folders", str(int(label)), f"{number}.png"))
        lines.append(f"folders/{int(label)}/{number}.png,{int(label)}")
    Path("table.csv").write_text("\n".join(lines))
    for data in ("data.npz", "folders", "table.csv"):
        assert (
            cli("attack", *options[:4], "--data", data, "--eps", 0.03, "--attacks", "fgsm", "--out", f"{data}-run")[0]
            == 0
        )
    assert len({Path(f"{data}-run/summary.csv").read_text() for data in ("data.npz", "folders", "table.csv")}) == 1


@pytest.mark.usefixtures("no_figures")
def test_named_folders_with_a_class_absent_need_the_order(cli, tmp_path):
    (_, images, labels), options = write_user_files(tmp_path, classes=3)
    for number in np.flatnonzero(labels != 1):
        save_picture(images[number], Path("folders", ("dog", "", "cat")[labels[number]], f"{number}.png"))
    arguments = ["attack", *options[:4], "--data", "folders", "--eps", 0.03, "--attacks", "fgsm", "--out", "run"]
    status, printed = cli(*arguments)
    assert status == 2 and "--classes" in printed
    assert cli(*arguments, "--classes", "dog,bird,cat")[0] == 0
    assert "0 = dog, 2 = cat" in Path("run/report.html").read_text()


@pytest.mark.usefixtures("no_pdf")
def test_users_text_stays_text_and_their_score_is_attacked(cli, tmp_path):
    _, options = write_user_files(tmp_path, classes=3)
    Path("mine.py").write_text("def energy(output):\n    return -output.logits.logsumexp(dim=1)\n")
    names = ["=1+1", "<script>$x_{1$|"]
    pair = [*options[:4], *options, "--name", names[0], "--name", names[1], "--scores", "mine.py:energy"]
    status, printed = cli(
        "review", *pair, "--classes", r"<script>,=1+1,$\x_1$", "--eps", 0.05, "--effort", "quick", "--out", "run"
    )
    assert status == 0, printed
    page = Path("run/report.html").read_text()
    assert "<script" not in page + Path("run/summary.md").read_text() and "&lt;script&gt;" in page
    for table in Path("run").rglob("*.csv"):
        assert not re.search(r"(^|,)=1", table.read_text(), re.MULTILINE)
    assert list(pd.read_parquet("run/samples.parquet")["model"].unique()) == names
    assert set(pd.read_csv("run/detection.csv")["score"]) == {"max-softmax", "energy"}
    assert (pd.read_csv("run/comparison.csv")["p"] == 1).all()


@pytest.mark.usefixtures("no_figures")
def test_a_finished_run_is_never_overwritten(cli, tmp_path):
    _, options = write_user_files(tmp_path)
    arguments = ["attack", *options, "--attacks", "fgsm", "--out", "run", "--eps"]
    assert cli(*arguments, 0.03)[0] == 0
    stamps = {path: path.stat().st_mtime_ns for path in Path("run").rglob("*")}
    assert cli(*arguments, 0.03)[0] == 0
    status, printed = cli(*arguments, 0.05)
    assert status == 2 and "--eps was [0.03] and is now [0.05]" in printed
    torch.save(linear(seed=1)[0].state_dict(), "net.pt")
    assert "the weights was" in cli(*arguments, 0.03)[1]
    assert stamps == {path: path.stat().st_mtime_ns for path in Path("run").rglob("*")}


@pytest.mark.usefixtures("unrendered_figures")
def test_python_results_save_as_a_run_folder(cli):
    model, images, labels = linear()
    result = robust_cusp.review(model, (images, labels), "8/255", effort="quick", fail_under=0.99)
    assert result.verdict == "fail" and {"accuracy", "classes", "gallery"} <= set(result.figures())
    assert result.save("run") == Path("run/report.html")
    assert cli("report", "run")[0] == 0
    Path("run/run.json").write_text('{"format_version": 99}')
    assert cli("report", "run") == (
        2,
        "Error: run was written by a newer robust-cusp. Upgrade robust-cusp to open it.\n",
    )
