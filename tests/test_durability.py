"""Runs that are killed, that share folders, or that are spread over processes."""

import json
import re
import signal
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from toys import survives, write_shapes, write_user_files

from robust_cusp import InputError
from robust_cusp.evaluation.runs import RunFolder, claimed
from robust_cusp.training.loop import Trainer

TRAINED = [
    "--methods",
    "dirichlet",
    "--width",
    2,
    "--epochs",
    3,
    "--eps",
    0.1,
    "--steps",
    3,
    "--attacks",
    "pgd",
    "--samples",
    60,
]


@pytest.mark.parametrize(
    "changes", [[], ["--methods", "cusp", "--attacks", "worst-case,adaptive", "--effort", "quick"]]
)
def test_a_run_killed_again_and_again_gives_the_same_tables_and_repeats_no_work(launcher, tmp_path, changes):
    arguments = ["attack", "--data", write_shapes(tmp_path), *TRAINED, *changes, "--out"]
    unbroken = launcher.start(*arguments, "unbroken", fresh=True, ROBUST_CUSP_CACHE="first")
    work = []
    # In training, in the attacks, and with everything done but run.json.
    for die_at, how in ((2, signal.SIGKILL), (2, signal.SIGINT), (2, signal.SIGKILL), (-1, 0)):
        finish = launcher.start(*arguments, "broken", ROBUST_CUSP_CACHE="second", DIE_AT=die_at, SIGNAL=int(how))
        status, did, printed = finish()
        assert (status == 0) == (how == 0) == (tmp_path / "broken" / "run.json").exists(), printed
        assert "Traceback" not in printed
        work += did
    assert work == unbroken()[1] == ["train_epoch"] * 3 + ["run"] * 3 + ["finish"]
    for name in ("summary.csv", "detection.csv", "samples.parquet"):
        assert (tmp_path / "broken" / name).read_bytes() == (tmp_path / "unbroken" / name).read_bytes()
    assert not list((tmp_path / "broken").glob(".*"))


def test_two_runs_that_share_a_cache_train_once(launcher, tmp_path):
    arguments = ["attack", "--data", write_shapes(tmp_path), *TRAINED]
    results = [finish() for finish in [launcher.start(*arguments, ROBUST_CUSP_CACHE="shared") for _ in range(2)]]
    assert [status for status, _, _ in results] == [0, 0]
    assert sum(did.count("train_epoch") for _, did, _ in results) == 3
    first, second = (path.read_text() for path in tmp_path.glob("reports/*/summary.csv"))
    assert first == second


@pytest.mark.usefixtures("no_figures")
def test_a_full_disk_is_reported_and_the_run_resumes(cli, tmp_path, monkeypatch):
    _, options = write_user_files(tmp_path, count=600)
    arguments, store = ["attack", *options, "--eps", 0.03, "--attacks", "pgd", "--out"], RunFolder.store

    def store_one(folder, key, content):
        if any(folder.unfinished.glob("*.piece")):
            raise OSError(28, "No space left on device")
        store(folder, key, content)

    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "store", store_one)
        status, printed = cli(*arguments, "run")
    assert status == 2 and "No space left" in printed
    assert "--steps was None and is now 3" in cli(*arguments, "run", "--steps", 3)[1]
    assert cli(*arguments, "run")[0] == cli(*arguments, "unbroken")[0] == 0
    assert Path("run/samples.parquet").read_bytes() == Path("unbroken/samples.parquet").read_bytes()


def test_a_disk_that_fills_during_training_loses_no_stored_epoch(cli, tmp_path, monkeypatch):
    arguments = ["train", "--data", write_shapes(tmp_path), "--methods", "cusp", "--width", 2, "--epochs", 3, "--out"]
    write = Path.write_bytes

    def write_half_of_the_second(path, content):
        if not any(tmp_path.glob("small/models/cusp-*.checkpoint")):
            return write(path, content)
        write(path, content[: len(content) // 2])
        raise OSError(28, "No space left on device")

    monkeypatch.setenv("ROBUST_CUSP_CACHE", "roomy")
    assert cli(*arguments, "unbroken")[0] == 0
    monkeypatch.setenv("ROBUST_CUSP_CACHE", "small")
    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", write_half_of_the_second)
        assert "No space left" in cli(*arguments, "run")[1]
    with mock.patch.object(Trainer, "train_epoch", autospec=True, side_effect=Trainer.train_epoch) as epochs:
        assert cli(*arguments, "run")[0] == 0
    assert epochs.call_count == 2
    for name in ("weights.safetensors", "history.safetensors"):
        assert Path("run/cusp", name).read_bytes() == Path("unbroken/cusp", name).read_bytes()


def test_two_runs_cannot_share_a_folder(tmp_path):
    with claimed(tmp_path, "attack", {}) as folder:
        folder.store("piece", b"work")
        with pytest.raises(InputError, match="Another run"), claimed(tmp_path, "attack", {}):
            pass
        assert folder.load("piece") == b"work"


def torchrun(launcher, *arguments, fresh=False):
    status, did, printed = launcher.torchrun(*arguments, "--device", "cpu", "--out", "run", fresh=fresh)()
    assert status == 0, printed
    return did, printed


def test_two_processes_count_every_image_once(launcher, tmp_path):
    toy, options = write_user_files(tmp_path, count=37)
    options += ["--eps", 0.04, "--attacks", "worst-case", "--effort", "quick", "--save-images"]
    did, _ = torchrun(launcher, "attack", *options, fresh=True)
    assert did.count("finish") == 1
    rows = pd.read_parquet(tmp_path / "run/samples.parquet").query("attack == 'worst-case'")
    assert rows["index"].tolist() == list(range(37))
    saved = torch.from_numpy(np.load(tmp_path / "run/images/model-0/worst-case/0.04.npy"))
    assert toy[0](saved).argmax(dim=1).tolist() == rows["prediction"].tolist()
    assert (rows["prediction"] == rows["label"]).tolist() == survives(*toy, 0.04).tolist()


def test_two_processes_train_one_model_though_one_is_short_of_memory(launcher, tmp_path):
    settings = ["--methods", "dirichlet", "--width", 4, "--epochs", 5, "--batch-size", 33, "--learning-rate", 0.01]
    _, printed = torchrun(launcher, "train", "--data", write_shapes(tmp_path), *settings)
    after_each_epoch = Counter(re.findall(r"WEIGHTS (-?[\d.]+)", printed))
    assert list(after_each_epoch.values()) == [2] * 5  # both processes hold the same weights
    record = json.loads((tmp_path / "run/run.json").read_text())
    assert record["processes"] == 2 and record["models"]["dirichlet"]["validation_accuracy"] > 0.9
