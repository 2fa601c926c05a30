"""Stored work is used again only if it is whole, and of a model that still behaves the same."""

import json
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from toys import Apply, linear, write_shapes, write_user_files

import robust_cusp
from robust_cusp import InputError
from robust_cusp.evaluation.runs import RunFolder
from robust_cusp.models.loading.weights import read_weights
from robust_cusp.models.networks.saving import weights_hash
from robust_cusp.training.loop import Trainer

pytestmark = pytest.mark.usefixtures("no_figures", "short_random_search", "short_adaptive")
NET = """
import helper
from torch import nn

class Net(nn.Sequential):
    def forward(self, x):
        return helper.after(super().forward(helper.before(x)))

def build():
    return Net(nn.Flatten(), nn.Linear(36, 10))

def score(output):
    return helper.score(output.logits)
"""
HELPER = {"before": "x", "after": "x", "score": "-x.logsumexp(1)"}


@pytest.fixture
def project(cli, tmp_path, monkeypatch):
    """Runs a command on a model and a score that both import a helper, with these of its functions changed."""
    _, options = write_user_files(tmp_path)
    Path("net.py").write_text(NET)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*more, out="run", **changes):
        functions = "".join(f"def {name}(x):\n    return {body}\n" for name, body in (HELPER | changes).items())
        Path("helper.py").write_text(f"import sys, torch\n{functions}")
        for name in [name for name in sys.modules if name == "helper" or name.startswith("_robust_cusp_user")]:
            del sys.modules[name]
        settings = ["--eps", 0.03, "--effort", "quick", "--scores", "net.py:score", "--fail-under", 0.1]
        return cli("review", *options, *settings, *more, "--out", out)

    return run


def flip_a_bit(path, at=0.5):
    content = bytearray(Path(path).read_bytes())
    content[int(at * len(content))] ^= 1
    Path(path).write_bytes(content)


def interrupted(run):
    with mock.patch.object(RunFolder, "write_results", side_effect=OSError("full")):
        assert run()[0] == 2


def test_a_finished_run_is_refused_once_an_imported_file_changes_what_it_does(project):
    assert project()[0] == project()[0] == project("--batch-size", 7)[0] == project(after="x + 0")[0] == 0
    only_when_attacked = "x + 0.01 * ((x * 255 - (x * 255).round()).abs() > 0.01)"
    for change in (
        {"after": "x.roll(1, 1) * 0.01 + x"},
        {"before": only_when_attacked},
        {"before": "x.detach()"},
        {"score": "-x.amax(1)"},
    ):
        status, printed = project(**change)
        assert status == 2 and "no longer the same" in printed, change


def test_an_interrupted_run_keeps_its_work_only_for_the_same_model(project):
    change = {"before": "x + 0.3 * (x - x.mean((2, 3), keepdim=True))"}
    interrupted(project)
    with mock.patch("robust_cusp.evaluation.engine.chunk.ChunkSweep", side_effect=AssertionError):
        interrupted(project)
    assert project(**change)[0] == project(out="fresh", **change)[0] == 0
    assert Path("run/samples.parquet").read_bytes() == Path("fresh/samples.parquet").read_bytes()


@pytest.mark.filterwarnings("ignore")
def test_packed_weights_are_hashed():
    packed = [torch.ao.quantization.quantize_dynamic(linear(seed=seed)[0]) for seed in (0, 0, 1)]
    assert weights_hash(packed[0]) == weights_hash(packed[1]) != weights_hash(packed[2])


@pytest.mark.parametrize("code", ["", "0", "1", "'bye'"])
@pytest.mark.parametrize("place", ["after", "score"])
def test_an_exit_in_the_users_code_is_bad_input(project, place, code):
    status, printed = project(**{place: f"sys.exit({code}) if x.requires_grad else {HELPER[place]}"})
    assert status == 2 and "helper.py, line" in printed and not Path("run").exists()


def test_an_exit_in_a_builder_or_from_python_is_bad_input(cli, tmp_path):
    toy, options = write_user_files(tmp_path)
    Path("net.py").write_text("def build():\n    raise SystemExit\n")
    assert cli("review", *options, "--eps", 0.1)[0] == 2
    write_user_files(tmp_path)
    Path("mine.py").write_text(
        "import typer\ndef quit(x):\n    if len(x.logits) > 20:\n        raise typer.Exit\n    return x.logits[:, 0]\n"
    )
    assert cli("review", *options, "--scores", "mine.py:quit", "--eps", 0.1)[0] == 2
    with pytest.raises(InputError, match="called exit"):
        robust_cusp.review(Apply(lambda _: sys.exit()), toy[1:], 0.1)


@pytest.mark.parametrize("pattern", ["*-*.piece", "probes.piece", "identity"])
@pytest.mark.parametrize("damage", [flip_a_bit, lambda path: path.write_bytes(b"")])
def test_damaged_unfinished_work_is_done_again(project, pattern, damage):
    interrupted(project)
    (file,) = Path("run/.unfinished").glob(pattern)
    damage(file)
    assert project()[0] == project(out="fresh")[0] == 0
    assert Path("run/samples.parquet").read_bytes() == Path("fresh/samples.parquet").read_bytes()


def test_a_damaged_finished_run_is_refused(project, cli):
    assert project()[0] == 0
    record = json.loads(Path("run/run.json").read_text())
    edits = [record | {"verdict": "fail"}, record | {"format_version": 1}, {"format_version": 2}, {"format_version": 1}]
    for name, damage in (
        *((name, flip_a_bit) for name in ("samples.parquet", "gallery.npz", "probes.npz", "run.json")),
        *(("run.json", lambda path, edit=edit: path.write_text(json.dumps(edit))) for edit in (*edits, [], None)),
        ("samples.parquet", Path.unlink),
    ):
        whole = (path := Path("run", name)).read_bytes()
        damage(path)
        assert cli("report", "run")[0] == project()[0] == 2, name
        path.write_bytes(whole)
    Path("run/run.json").write_text(json.dumps(record, indent=4).replace("\n", "\r\n"), encoding="utf-8-sig")
    assert cli("report", "run")[0] == 0


def test_damaged_tables_and_pages_are_written_anew(project):
    assert project()[0] == 0
    whole = {name: Path("run", name).read_text() for name in ("summary.csv", "summary.md", "report.html")}
    for name in whole:
        Path("run", name).write_text("mine")
    assert project()[0] == 0
    assert all(Path("run", name).read_text() == text for name, text in whole.items())
    assert Path("run/summary.csv.changed").read_text() == "mine"


def test_a_damaged_training_checkpoint_costs_only_time(cli, tmp_path, monkeypatch):
    arguments = ["train", "--data", write_shapes(tmp_path), "--methods", "cusp", "--width", 2, "--epochs", 2, "--out"]
    monkeypatch.setenv("ROBUST_CUSP_CACHE", "first")
    assert cli(*arguments, "unbroken")[0] == 0
    monkeypatch.setenv("ROBUST_CUSP_CACHE", "second")
    with mock.patch("robust_cusp.training.store.save_model", side_effect=OSError("full")):
        assert cli(*arguments, "run")[0] == 2
    flip_a_bit(next(Path("second/models").glob("*.checkpoint")), at=0.2)
    with mock.patch.object(Trainer, "train_epoch", autospec=True, side_effect=Trainer.train_epoch) as epochs:
        assert cli(*arguments, "run")[0] == 0
    assert epochs.call_count == 2
    assert Path("run/cusp/weights.safetensors").read_bytes() == Path("unbroken/cusp/weights.safetensors").read_bytes()
    flip_a_bit("run/cusp/weights.safetensors", at=0.9)
    assert cli(*arguments, "run")[0] == 2


def test_a_flipped_bit_in_a_users_weights_is_noticed(tmp_path):
    weights, path = linear(shape=(3, 32, 32))[0].state_dict(), tmp_path / "net.pt"
    torch.save(weights, path)
    flip_a_bit(path)
    with pytest.raises(InputError, match="checksum"):
        read_weights(path)
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        torch.save(weights, path)
    torch.testing.assert_close(read_weights(path).entries, dict(weights))
