"""What a released version saved must keep opening."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch

import robust_cusp
from robust_cusp.evaluation.runs import read_run

STORED = Path(__file__).parent / "stored"


@pytest.mark.parametrize("version", sorted(STORED.iterdir()), ids=lambda path: path.name)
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
