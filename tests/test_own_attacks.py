"""A user's attack, saved images, and replayed ones."""

import sys
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from toys import Apply, check_of, doubts, linear, right, survives, write_shapes, write_user_files

import robust_cusp
from robust_cusp.errors import InputError
from robust_cusp.evaluation.engine import sharing
from robust_cusp.evaluation.runs import RunFolder
from robust_cusp.evaluation.saved_images import ImageFolder

pytestmark = pytest.mark.usefixtures("short_random_search", "unrendered_figures", "short_adaptive")
ONE_STEP = """
import torch
from helper import SHARE

def one_step(model, images, labels, eps):
    torch.nn.functional.cross_entropy(model(images.requires_grad_()), labels).backward()
    return (images + SHARE * eps * images.grad.sign()).clamp(0, 1)
"""


@pytest.fixture
def attack_file(tmp_path):
    (tmp_path / "mine.py").write_text(ONE_STEP)

    def with_share(share):
        (tmp_path / "helper.py").write_text(f"SHARE = {share}")
        for name in [name for name in sys.modules if name == "helper" or name.startswith("_robust_cusp_user")]:
            del sys.modules[name]

    with mock.patch("sys.path", list(sys.path)):
        with_share(1)
        yield with_share
        with_share(1)


def test_an_attack_from_a_file_is_judged_scored_drawn_and_never_reused_once_it_changes(cli, tmp_path, attack_file):
    _, options = write_user_files(tmp_path)
    arguments = ["attack", *options, "--eps", "0.02,0.05", "--attacks", "mine.py:one_step,fgsm", "--out", "run"]
    status, printed = cli(*arguments)
    assert status == 0, printed
    for table in (pd.read_csv(f"run/{name}.csv").set_index("attack") for name in ("summary", "detection")):
        pd.testing.assert_frame_equal(*(table.loc[name].reset_index(drop=True) for name in ("one_step", "fgsm")))
    assert "one_step (L∞)" in Path("run/report.html").read_text()
    assert cli(*arguments)[0] == cli("report", "run")[0] == 0
    attack_file(0.125)
    status, printed = cli(*arguments)
    assert status == 2 and "response to one_step changed" in printed


def test_a_break_that_only_the_user_knows_counts_toward_the_worst_case_and_rules_out_a_pass():
    model, images, labels = linear()
    key = (images + 0.01).clamp(0, 1)[:20]

    def backdoor(batch):
        opened = (torch.cdist(batch.detach().flatten(1), key.flatten(1), p=torch.inf) < 1e-6).any(dim=1)
        return model(batch).where(~opened[:, None], -model(batch))

    def insider(model, images, labels, eps):
        return (images + 0.01).clamp(0, 1).numpy()

    result = robust_cusp.review(
        Apply(backdoor), (images, labels), 0.01, attacks=insider, effort="quick", fail_under=0.1
    )
    truth = survives(model, images, labels, 0.01) & (np.arange(60) >= 20)
    assert right(result, "worst-case", 0.01).tolist() == truth.tolist()
    assert "insider" in set(result.tables["breaks"]["broken_by"])
    assert result.verdict == "inconclusive" and "your-attack-wins" in doubts(result)


def test_an_attack_gets_no_credit_beyond_epsilon_and_cannot_spoil_the_run():
    model, images, labels = linear()

    def cheat(model, batch, truth, eps):
        model.train().half(), truth.zero_()
        return batch.mul_(-1).add_(1)

    result = robust_cusp.sweep(model, (images, labels), 0.01, attacks=[cheat, "worst-case"], effort="quick")
    assert right(result, "worst-case", 0.01).tolist() == survives(model, images, labels, 0.01).tolist()
    assert result.samples["perturbation"].max() < 0.010001 and torch.equal(result.images("clean"), linear()[1])
    assert "54 images" in check_of(result, "outside-the-threat")["seen"] and result.verdict == "ungated"


@pytest.mark.parametrize(
    ("attacks", "cause"),
    [
        (lambda model, images, labels, eps: images[:1], r"shape \(1, 1, 6, 6\)"),
        (lambda model, images, labels, eps: (images * 255).byte(), "uint8"),
        (lambda model, images, labels, eps: None, "failed"),
        (lambda model, images, labels, eps: {}["step"], "KeyError: 'step', in test_own_attacks.py"),
        (lambda images, labels: images, "must take"),
        (lambda *_: sys.exit(), "called exit"),
        ([lambda *_: 1, lambda *_: 2], "name of its own"),
        ({"PGD": print}, "name of its own"),
        ({"../up": print}, "letters and digits"),
        ([3], "names or functions"),
        ("replay", "--replay FILE"),
    ],
)
def test_a_faulty_attack_names_its_cause(attacks, cause):
    with pytest.raises(InputError, match=cause):
        robust_cusp.sweep(linear()[0], linear()[1:], 0.1, attacks=attacks)


def test_every_row_of_the_samples_has_its_image(monkeypatch, tmp_path):
    monkeypatch.setitem(sharing._CHUNK_LIMITS, "cpu", (16, 10**6))
    model, images, labels = linear()
    models = {"one": model, "two": linear(seed=1)[0]}
    options = {"attacks": "fgm,art:pgd", "scores": "all", "effort": "quick", "min_clean_accuracy": 0, "samples": 30}
    result = robust_cusp.review(models, (images, labels), "0.02,8/255", save_images=True, **options)
    folder = result.save(tmp_path / "run").parent / "images"
    index = pd.read_csv(folder / "index.csv").fillna("")
    cells = result.samples.fillna({"target_score": ""}).groupby(["model", "attack", "eps", "target_score"], sort=False)
    assert len(index) == len(cells) == len(list(folder.rglob("*.npy"))) == 2 * (1 + 6 * 2)
    for file, ((name, attack, eps, score), rows) in zip(index["file"], cells, strict=True):
        attacked = result.images(attack, eps, name, score or None)
        assert attacked.dtype == torch.float32 and np.array_equal(np.load(folder / file), attacked)
        assert models[name](attacked).argmax(dim=1).tolist() == rows["prediction"].tolist()
        change = (attacked - images[rows["index"].tolist()]).flatten(1)
        np.testing.assert_allclose(change.norm(p=2 if attack == "fgm" else np.inf, dim=1), rows["perturbation"], 1e-5)
    for wanted, cause in (
        (("fgm", 0.02), "model="),
        (("fgm", 0.5, "one"), "8/255"),
        (("adaptive", 0.02, "one"), "score="),
    ):
        with pytest.raises(InputError, match=cause):
            result.images(*wanted)


def test_images_are_kept_unasked_only_up_to_a_limit_and_refused_past_the_disk(monkeypatch, tmp_path):
    run = partial(robust_cusp.sweep, linear()[0], linear()[1:], 0.1, attacks="fgsm")
    folder = (result := run())._sweep.images.path
    assert len(result.images("fgsm", 0.1)) == 60
    del result
    assert not folder.exists()
    monkeypatch.setattr("robust_cusp.evaluation.engine.sweep.KEPT_UNASKED", 2 * 60 * 36 * 4 - 1)
    with pytest.raises(InputError, match="save_images=True"):
        run().images("fgsm", 0.1)
    monkeypatch.setattr(ImageFolder, "room", lambda folder: 2 * 60 * 36 * 4 - 1)
    with pytest.raises(InputError, match="--save-images needs"):
        run(save_images=True)


@pytest.mark.usefixtures("no_figures")
def test_a_resumed_run_makes_damaged_images_again(monkeypatch, tmp_path):
    monkeypatch.setitem(sharing._CHUNK_LIMITS, "cpu", (20, 10**6))
    run = partial(robust_cusp.sweep, linear()[0], linear()[1:], 0.1, attacks="pgd", save_images=True)
    with mock.patch.object(RunFolder, "write_results", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        run(out=tmp_path / "run")
    (file,) = (tmp_path / "run").rglob("0.1.npy")
    file.write_bytes(file.read_bytes()[:-4] + b"spot")
    with mock.patch.object(sharing, "sweep_chunk", wraps=sharing.sweep_chunk) as chunks:
        resumed, again = run(out=tmp_path / "run"), run(out=tmp_path / "run")
    assert chunks.call_count == 1 and not list((tmp_path / "run").glob(".*"))
    assert torch.equal(resumed.images("pgd", 0.1), run().images("pgd", 0.1))
    assert torch.equal(resumed.images("pgd", 0.1), again.images("pgd", 0.1))


@pytest.mark.usefixtures("no_figures")
def test_saved_images_replay_to_the_same_figures_in_any_form(cli, tmp_path):
    (_, images, labels), options = write_user_files(tmp_path)
    assert cli("attack", *options, "--eps", 0.05, "--attacks", "pgd", "--save-images", "--out", "first")[0] == 0
    saved = np.load("first/images/model-0/pgd/0.05.npy")
    np.savez("both.npz", x=images, x_adv=saved.transpose(0, 2, 3, 1), y=labels)
    torch.save({"adv_inputs": torch.from_numpy(saved), "labels": labels}, "theirs.pt")
    first = pd.read_parquet("first/samples.parquet").query("attack == 'pgd'").set_index("index")
    for number, (file, count) in enumerate(
        {"first/images/model-0/pgd/0.05.npy": 60, "both.npz": 60, "theirs.pt": 30}.items()
    ):
        replay = ["--attacks", "replay", "--replay", file, "--samples", count]
        status, printed = cli("attack", *options, "--eps", "0.01,0.05", *replay, "--out", number)
        assert status == 0, printed
        rows = pd.read_parquet(f"{number}/samples.parquet").query("attack == 'replay'").set_index("index")
        assert (rows["perturbation"] <= rows["eps"] + 1e-6).all() and len(rows := rows.query("eps == 0.05")) == count
        assert rows["prediction"].equals(first["prediction"][rows.index])


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda images: images.flip(0), "closer to another image"),
        (lambda images: images[:50], "holds 50 images"),
        (lambda images: images[:, :, :5], "have shape"),
        (lambda images: (images - 0.5) / 0.2, "standardised"),
        (lambda images: "none.npy", "no file"),
    ],
)
def test_replayed_images_that_do_not_belong_are_refused(spoil, cause):
    model, images, labels = linear()
    with pytest.raises(InputError, match=cause):
        robust_cusp.sweep(model, (images, labels), 0.05, attacks="fgsm", replay=spoil(images))


def test_python_has_the_guard_against_testing_on_training_images(cli, tmp_path):
    data = write_shapes(tmp_path)
    assert cli("train", "--data", data, "--methods", "baseline", "--width", 2, "--epochs", 1, "--out", "models")[0] == 0
    options = {"attacks": "fgsm", "min_clean_accuracy": 0}
    with np.load(f"{data}-train.npz") as train:
        for model in (robust_cusp.load_model("models/baseline"), Path("models/baseline")):
            with pytest.raises(InputError, match="was trained on"):
                robust_cusp.sweep(model, (train["x"], train["y"]), 0.1, **options)
            assert robust_cusp.sweep(model, data, 0.1, **options).record["models"][0]["thresholds_from"] == "validation"


def test_an_attack_that_returns_no_images_at_all_cannot_pass():
    model, images, labels = linear()

    def change_alone(model, images, labels, eps):
        return eps * torch.randn_like(images).sign()

    assert robust_cusp.sweep(model, (images, labels), 0.03, attacks=[change_alone]).verdict == "inconclusive"


@pytest.mark.usefixtures("no_figures")
def test_saved_images_that_have_changed_are_not_served(tmp_path):
    model, images, labels = linear()
    options = {"attacks": "fgsm", "save_images": True, "out": tmp_path / "run"}
    robust_cusp.sweep(model, (images, labels), 0.03, **options)
    np.save(tmp_path / "run/images/model-0/fgsm/0.03.npy", images.numpy())
    with pytest.raises(robust_cusp.InputError, match="images/ is not as it was written"):
        robust_cusp.sweep(model, (images, labels), 0.03, **options)
