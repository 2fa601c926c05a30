"""A new attack, threat or model format is one file and one line in a table."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from extensions import matrix_file
from toys import affine, linear, survives, write_user_files

import robust_cusp
from robust_cusp.attacks.registry import ATTACKS, Attack
from robust_cusp.errors import InputError
from robust_cusp.models.loading import formats
from robust_cusp.models.loading.formats import Format
from robust_cusp.threats.registry import THREATS, Threat


@pytest.mark.usefixtures("unrendered_figures")
def test_a_toy_attack_reaches_the_tables_and_the_page(cli, tmp_path, monkeypatch):
    monkeypatch.setitem(ATTACKS, "brighten", Attack("brighten", "extensions.brighten:run"))
    (model, images, labels), options = write_user_files(tmp_path)
    status, printed = cli("attack", *options, "--eps", 0.3, "--attacks", "brighten", "--out", "run")
    assert status == 0, printed
    right = [model(batch).argmax(dim=1) == labels for batch in (images, (images + 0.3).clamp(0, 1))]
    summary = pd.read_csv("run/summary.csv").set_index("attack")["accuracy"]
    assert summary["clean"] > summary["brighten"] == pytest.approx(float((right[0] & right[1]).float().mean()))
    assert set(pd.read_csv("run/detection.csv")["attack"]) == {"brighten"}
    assert "brighten (L∞)" in Path("run/report.html").read_text()


@pytest.mark.usefixtures("unrendered_figures")
def test_a_toy_threat_gets_an_exact_review(cli, tmp_path, monkeypatch):
    monkeypatch.setitem(THREATS, "dark", Threat("Dark", "extensions.darkening:Darkening", "darken pixels by {eps}"))
    (model, images, labels), options = write_user_files(tmp_path)
    arguments = [*options, "--eps", "0.05,0.1", "--norm", "dark", "--effort", "quick"]
    status, printed = cli("review", *arguments, "--attacks", "pgd", "--out", "run")
    assert status == 0, printed
    (weight, bias), pixels = affine(model), images.flatten(1).numpy()[:, None]
    toward = weight[None] - weight[labels][:, None]
    for row in pd.read_csv("run/summary.csv").query("attack == 'worst-case'").itertuples():
        lead = ((pixels - row.eps * (toward < 0)).clip(0) * toward).sum(axis=2) + bias - bias[labels][:, None]
        assert (row.norm, row.accuracy) == ("dark", pytest.approx((lead.max(axis=1) <= 0).mean()))
        assert row.accuracy_drop > 0
    page = Path("run/report.html").read_text()
    assert "may darken pixels by 0.1 (Dark ε = 0.1)" in page and len(pd.read_csv("run/evidence/index.csv"))
    assert "only with --norm linf or l2" in cli("attack", *arguments, "--attacks", "art:pgd")[1]


@pytest.mark.usefixtures("no_figures")
def test_a_toy_format_needs_no_module_and_is_never_taken_for_unchanged(cli, tmp_path, monkeypatch):
    toy = Format("a matrix", lambda source: source.path.name == "matrix.npz", matrix_file.load)
    monkeypatch.setattr(formats, "FORMATS", [toy, *formats.FORMATS])
    (model, images, labels), options = write_user_files(tmp_path, count=20)
    np.savez("matrix.npz", **dict(zip(("weight", "bias"), affine(model), strict=True)))
    arguments = ["attack", "--model", "matrix.npz", *options[4:], "--eps", 0.03, "--attacks", "worst-case"]
    status, printed = cli(*arguments, "--effort", "quick", "--out", "run")
    assert status == 0, printed
    assert pd.read_csv("run/summary.csv")["accuracy"][1] == survives(model, images, labels, 0.03).mean()
    status, printed = cli(*arguments, "--effort", "quick", "--out", "run")
    assert status == 2 and "no weights to recognise it by" in printed


@pytest.mark.parametrize(("option", "name"), [("attacks", "brighten"), ("norm", "dark")])
def test_a_name_that_is_not_registered_is_an_error(option, name):
    model, images, labels = linear()
    with pytest.raises(InputError, match=f"Unknown .* '{name}'"):
        robust_cusp.sweep(model, (images, labels), 0.1, **{option: name})
    with pytest.raises(InputError, match=f"Unknown .* '{name}'"):
        robust_cusp.attack(model, images, labels, 0.1, **{option.replace("attacks", "method"): name})
