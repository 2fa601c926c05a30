"""Time and memory of the main job from an empty cache, beside version 0.2.0, with the accuracies that it reaches."""

import argparse
import json
import tempfile
from pathlib import Path

import pandas as pd
import release
from common import ARITHMETICS, print_table, run_measured

from robust_cusp.runtime.devices import choose_device
from robust_cusp.runtime.storage import CACHE_VARIABLE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpus", nargs="+", choices=list(ARITHMETICS), default=list(ARITHMETICS))
    parser.add_argument("--versions", nargs="+", choices=["0.2.0", "now"], default=["0.2.0", "now"])
    parser.add_argument("--out", type=Path, help="keep the runs in this folder")
    options, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as scratch:
        commands = release.commands(Path(scratch))
        for cpu, version in ((cpu, version) for cpu in options.cpus for version in options.versions):
            out = Path(options.out or scratch, f"{version}, {cpu}")
            environment = {CACHE_VARIABLE: f"{scratch}/cache {out.name}", **ARITHMETICS[cpu]}
            measured = run_measured([*commands[version], "attack", "--eps", "0.01:0.3", "--out", str(out)], environment)
            clean = pd.read_csv(out / "summary.csv").query("attack == 'clean'")["accuracy"]
            gradients = json.loads((out / "run.json").read_text())["passes"]["backward"]
            rows.append([cpu, version, f"{measured.seconds:.0f}", f"{measured.peak_bytes / 1e9:.2f}", f"{gradients:,}"])
            rows[-1].append(f"{clean.min():.1%}")
    print_table(["CPU", "Version", "Seconds", "Peak GB", "Gradients", "Lowest clean accuracy"], rows, choose_device())


if __name__ == "__main__":
    main()
