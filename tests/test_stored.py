"""What a released version saved must keep opening."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from toys import write_shapes

import robust_cusp
from robust_cusp.evaluation.runs import read_run

STORED = Path(__file__).parent / "stored"


@pytest.mark.parametrize("version", sorted(STORED.iterdir()), ids=lambda path: path.name)
@pytest.mark.usefixtures("unrendered_figures")
def test_stored_models_give_their_stored_scores_and_runs_redraw(version, cli):
    run = read_run(version / "run")
    for number, name in enumerate(run.models):
        output = robust_cusp.load_model(STORED / "format-1" / name)(
            torch.from_numpy(run.gallery[f"{number}/clean/images"]).float()
        )
        assert output.prediction.tolist() == run.gallery[f"{number}/clean/predictions"].tolist()
        if output.confidence is not None:
            assert (-output.confidence).tolist() == pytest.approx(
                run.gallery[f"{number}/clean/scores"].tolist(), abs=0.02
            )
    for table in ("summary", "detection"):
        pd.testing.assert_frame_equal(
            run.tables()[table], pd.read_csv(version / "run" / f"{table}.csv"), check_dtype=False
        )
    shutil.copytree(version / "run", "run")
    assert cli("report", "run")[0] == 0


@pytest.mark.usefixtures("no_figures")
def test_a_pass_of_0_2_0_on_masked_gradients_is_redrawn_as_inconclusive(cli):
    shutil.copytree(STORED / "format-1" / "masked-run", "run")
    stored = Path("run/run.json").read_text()
    assert [gate["passed"] for gate in json.loads(stored)["gates"]] == [True]
    assert cli("report", "run")[0] == 0
    summary = Path("run/summary.md").read_text()
    assert summary.startswith("## Verdict: inconclusive") and "made by robust-cusp 0.2.0" in summary
    assert Path("run/run.json").read_text() == stored


def test_damage_to_a_run_without_checksums_is_noticed(cli):
    shutil.copytree(STORED / "format-1" / "run", "run")
    samples = pd.read_parquet("run/samples.parquet")
    samples.assign(prediction=samples["label"]).to_parquet("run/samples.parquet")
    status, printed = cli("report", "run")
    assert status == 2 and "disagree" in printed


VERDICTS_OF_0_5_0 = {
    "review": "Verdict: passed, by the weaker checks of robust-cusp 0.5.0",
    "suite": "Verdict: inconclusive",
    "comparison": "Verdict: passed, by the weaker checks of robust-cusp 0.5.0",
    "hardening": "Trained, and the self-checks hold",
    "seeds": "Verdict: ungated",
    "own-backbone-run": "Verdict: ungated",
}


@pytest.mark.parametrize("name", VERDICTS_OF_0_5_0)
@pytest.mark.usefixtures("unrendered_figures")
def test_each_kind_of_run_of_0_5_0_gives_its_tables_and_its_verdict(name, cli):
    shutil.copytree(STORED / "format-4" / name, "run")
    record = Path("run/run.json").read_text()
    tables = read_run(Path("run")).tables()
    assert tables.keys() == {file.stem for file in Path("run").glob("*.csv")}
    for title, table in tables.items():
        stored = pd.read_csv(f"run/{title}.csv").select_dtypes("number")
        if title == "against_softmax":  # whose intervals covered too little
            assert (table["low"] <= stored.pop("low") + 1e-12).all() and (
                table["high"] >= stored.pop("high") - 1e-12
            ).all()
        np.testing.assert_allclose(table[stored.columns].astype(float), stored.astype(float), atol=1e-12)
    assert cli("report", "run")[0] == 0
    assert Path("run/summary.md").read_text().startswith(f"## {VERDICTS_OF_0_5_0[name]}")
    assert Path("run/run.json").read_text() == record


def test_a_stored_model_with_its_own_backbone_gives_its_stored_scores(monkeypatch):
    monkeypatch.chdir(STORED / "format-4")
    shown = read_run(Path("own-backbone-run")).gallery_of(0)["clean"]
    output = robust_cusp.load_model("own-backbone", trust_model=True)(torch.from_numpy(shown["images"]).float())
    assert output.prediction.tolist() == shown["predictions"].tolist()
    np.testing.assert_allclose(output.surrogate.sigmoid().detach(), shown["surrogates"], atol=0.01)


@pytest.mark.usefixtures("no_figures")
def test_stored_hardened_weights_load_and_still_know_their_training_images(cli, tmp_path):
    stored = STORED / "format-4"
    model = ["--model", f"{stored / 'net.py'}:build", "--weights", stored / "hardening" / "weights.safetensors"]
    words = ["attack", *model, "--data", write_shapes(tmp_path, test=40), "--eps", 0.1, "--attacks", "fgsm"]
    assert cli(*words, "--out", "run")[0] == 0
    then, now = (read_run(folder).samples for folder in (stored / "hardening", Path("run")))
    clean = "attack == 'clean' and model != 'before'"
    np.testing.assert_allclose(now.query(clean)["max-softmax"], then.query(clean)["max-softmax"], atol=1e-3)
    status, printed = cli(*words, "--split", "train")
    assert status == 2 and "was hardened on" in printed
