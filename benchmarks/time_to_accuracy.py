"""The whole `train` command on Fashion-MNIST at width 16, in each version, trained to about 92.5%."""

import argparse
import tempfile
from pathlib import Path

import release
import torch
from common import print_table, run_measured
from reference_models import first_images

import robust_cusp
from robust_cusp.models.networks.recipe import METHODS
from robust_cusp.runtime.devices import choose_device
from robust_cusp.runtime.storage import CACHE_VARIABLE

EPOCHS = {"0.2.0": 4, "now": 2}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fashion", default="fashion-mnist", help="as for --data")
    data, rows = parser.parse_args().fashion, []
    images, labels = first_images(data, 10_000)
    with tempfile.TemporaryDirectory() as scratch:
        commands = release.commands(Path(scratch))
        for method in METHODS:
            seconds, accuracies = [], []
            for version, command in commands.items():
                out, recipe = f"{scratch}/{version}-{method}", f"--width 16 --epochs {EPOCHS[version]} --shift 1"
                arguments = [*command, "train", "--data", data, "--methods", method, *recipe.split(), "--out", out]
                seconds.append(run_measured(arguments, {CACHE_VARIABLE: scratch}).seconds)
                network = robust_cusp.load_model(Path(out, method)).requires_grad_(False)
                answers = torch.cat([network(batch).prediction for batch in images.split(100)])
                accuracies.append(f"{(answers == labels).float().mean():.2%}")
            rows.append([method, *(f"{one:.0f}" for one in seconds), f"{seconds[0] / seconds[1]:.2f}", *accuracies])
    header = ["Method", "Seconds, 0.2.0", "Seconds now", "Times as fast", "Test accuracy, 0.2.0", "Test accuracy now"]
    print_table(header, rows, choose_device())


if __name__ == "__main__":
    main()
