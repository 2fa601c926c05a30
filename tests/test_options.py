import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from robust_cusp.attacks.libraries import LibraryAttack
from robust_cusp.attacks.registry import ATTACKS
from robust_cusp.config.requests import read_request, sweep_settings
from robust_cusp.config.suites import threat_requests
from robust_cusp.threats.epsilon import parse_eps


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("8/255", [8 / 255]),
        (" 0.3, .1,0.1 ,", [0.1, 0.3]),
        ("0.01:0.3", np.geomspace(0.01, 0.3, 8)),
        ("0:0.7", np.linspace(0, 0.7, 8)),
        ("0.1:0.3:0.1", [0.1, 0.2, 0.3]),
        ("1/255:8/255:1/255", np.arange(1, 9) / 255),
        ("0.001:1:0.001", np.arange(1, 1001) / 1000),
    ],
)
def test_forms_of_epsilon(text, expected):
    np.testing.assert_allclose(parse_eps(text), expected, rtol=1e-11)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--eps 8", "did you mean 8/255?"),
        ("--eps 2 --norm l2 --attacks fgsm", "did you mean 2/255?"),
        ("--eps=-0.1", "negative"),
        ("--eps nan", "finite"),
        ("--eps 1/0", "finite"),
        ("--eps 0,03", "decimal comma"),
        ("--eps 0.3:0.01", "backwards"),
        ("--eps 0:1:1e-300", "1,000 points"),
        ("--eps 0.1:0.2 --points 1001", "1,000"),
        ("", "--eps is missing"),
        ("--eps 0.1 --attacks pdg", "pgd"),
        ("--eps 0.1 --attacks art:AutoAttack", "weaker"),
        ("--eps 0.1 --methods cups", "Did you mean 'cusp'"),
        ("--eps 0.1 --methods baseline --scores cusp-mse", "needs a cusp model"),
        ("--eps 0.1 --samples 0", "'all'"),
        ("--eps 0.1 --fail-under 50", "0.5 for 50%"),
        ("--eps 0.1 --weights net.pt", "needs --model"),
        ("--eps 0.1 --model net.py:build --epochs 3", "is for training"),
        ("--eps 0.1 --config none.toml", "cannot be read"),
        ("--eps 0.1 --data cifar", "cifar10"),
        ("--eps 0.1 --data none.npz", "does not exist"),
        ("--eps 0.1 --model none.py:build", "does not exist"),
        ("--eps 0.1 --patterns digit", "digits"),
        ("--eps 0.1 --device tpu", "--device cpu"),
        ("--eps 0.1 --out file/run", "Cannot write"),
        ("--eps 0.1 --out .", "never overwrites"),
    ],
)
def test_bad_input_exits_2_before_training_and_leaves_nothing(cli, monkeypatch, arguments, cause):
    monkeypatch.setattr("robust_cusp.training.loop.Trainer.train_epoch", lambda *_: pytest.fail("started training"))
    Path("file").write_text("mine")
    status, printed = cli("attack", *arguments.split())
    assert (status, cause in printed, "Traceback" in printed) == (2, True, False), printed
    assert [path for path in Path().rglob("*") if path.name != "reports"] == [Path("file")]


@pytest.mark.parametrize("arguments", [["--help"], ["attack", "--help"], ["attack", "--eps", "8"]])
def test_help_and_typing_errors_need_no_heavy_import(arguments):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "robust_cusp", *arguments], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported and not imported & {"torch", "pandas", "numpy"}


def test_a_config_file_saved_on_windows_is_read_and_the_command_line_wins(tmp_path):
    text = '\ufeffeps = [0.1, "8/255"]\r\nattacks = ["PGD", "fgsm"]\r\nsteps = 7\r\nmean = [0.1, 0.2, 0.3]\r\n'
    (path := tmp_path / "suite.toml").write_bytes(text.encode())
    options = read_request("attack", {"config": str(path), "steps": "9", "model": "net.py:build"})
    assert options.eps == (8 / 255, 0.1)
    assert (list(options.attacks), options.steps, options.mean) == (["pgd", "fgsm"], 9, ((0.1, 0.2, 0.3),))


@pytest.mark.parametrize(
    "suite", sorted((Path(__file__).parents[1] / "attacks").glob("*.toml")), ids=lambda path: path.name
)
def test_the_shipped_suites_are_valid(suite):
    is_review = "[[threats]]" in suite.read_text()
    request = read_request("review" if is_review else "attack", {"config": str(suite), "model": "net.py:build"})
    for own in threat_requests(request).values() if is_review else [request]:
        settings = sweep_settings(own, review=is_review)
        for name in (name for name in settings.attacks if ATTACKS[name].is_library):
            LibraryAttack(name, 1, settings.attack_settings.get(name, {}))
        assert settings.eps and settings.attacks
