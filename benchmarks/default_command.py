"""Time and memory of the main job from an empty cache, with the accuracies it must reach."""

import argparse
import json
import tempfile
from pathlib import Path

import pandas as pd
import torch
from common import print_table, run_measured

from robust_cusp.runtime.storage import CACHE_VARIABLE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, help="keep the run in this folder")
    with tempfile.TemporaryDirectory() as scratch:
        out = parser.parse_args().out or Path(scratch, "run")
        command = ["-m", "robust_cusp", "attack", "--eps", "0.01:0.3", "--out", str(out)]
        measured = run_measured(command, {CACHE_VARIABLE: scratch})
        summary, samples = pd.read_csv(out / "summary.csv"), pd.read_parquet(out / "samples.parquet")
        device = torch.device(json.loads((out / "run.json").read_text())["device"])
    rows = []
    for model, own in summary.groupby("model", sort=False):
        clean = samples[(samples["model"] == model) & (samples["attack"] == "clean")]
        recall = (clean["prediction"] == clean["label"]).groupby(clean["label"]).mean()
        shares = own["accuracy"].iloc[0], recall.min(), own.loc[own["attack"] == "pgd", "accuracy"].iloc[-1]
        rows.append([model, *(f"{share:.1%}" for share in shares)])
    print_table(["Model", "Clean accuracy", "Lowest class recall", "PGD at 0.3"], rows, device)
    print(f"\n{measured.seconds:.0f} s, {measured.peak_bytes / 1e9:.2f} GB at the peak")


if __name__ == "__main__":
    main()
