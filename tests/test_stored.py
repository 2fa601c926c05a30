"""What a released version saved must keep opening."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch

import robust_cusp
from robust_cusp.runs import read_run

STORED = Path(__file__).parent / "stored"


@pytest.mark.parametrize("version", sorted(STORED.iterdir()), ids=lambda path: path.name)
def test_stored_models_give_their_stored_scores_and_runs_redraw(version, cli):
    run = read_run(version / "run")
    for number, name in enumerate(run.models):
        output = robust_cusp.load_model(version / name)(torch.from_numpy(run.gallery[f"{number}/clean/images"]).float())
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
