"""The whole `attack` command on a user's torchvision ResNet-18, beside a whole script that uses torchattacks."""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import torchvision

EPSILONS, STEPS = (0.5 / 255, 2 / 255), 20


def build() -> torch.nn.Module:
    return torchvision.models.resnet18(num_classes=10)


def peer_script(folder: Path, batch_size: int, steps: int = STEPS) -> None:
    import torchattacks

    model, device = build().eval(), "cuda" if torch.cuda.is_available() else "cpu"
    model.load_state_dict(torch.load(folder / "weights.pt"))
    model.to(device)
    with np.load(folder / "data.npz") as data:
        images, labels = torch.from_numpy(data["x"]).to(device) / 255, torch.from_numpy(data["y"]).to(device)
    accuracies = []
    for eps in EPSILONS:
        attack, right = torchattacks.PGD(model, eps, 2.5 * eps / steps, steps), 0
        for batch, truth in zip(images.split(batch_size), labels.split(batch_size), strict=True):
            attacked = attack(batch, truth)
            with torch.no_grad():
                right += int((model(attacked).argmax(dim=1) == truth).sum())
        accuracies.append(right / len(labels))
    np.save(folder / "peer.npy", accuracies)


def write_files(folder: Path, count: int, side: int) -> None:
    """Random weights with batch norm fitted to the images, which are labelled by the model itself."""
    from robust_cusp.data.sources import load_dataset

    torch.manual_seed(0)
    images = torch.nn.functional.interpolate(
        torch.from_numpy(load_dataset(None).test[:count].images()), side, mode="bilinear"
    )
    pixels, model = (images.expand(-1, 3, -1, -1) * 255).round().byte(), build()
    with torch.no_grad():
        for batch in (pixels / 255).split(16):
            model(batch)
        labels = torch.cat([model.eval()(batch).argmax(dim=1) for batch in (pixels / 255).split(64)])
    torch.save(model.state_dict(), folder / "weights.pt")
    np.savez(folder / "data.npz", x=pixels, y=labels)


def main() -> None:
    import time

    import pandas as pd
    from common import print_table, run_measured

    from robust_cusp.runtime.devices import choose_device

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=512)
    parser.add_argument("--side", type=int, default=64)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_files(folder, options.images, options.side)

        def trial(batch_size: int) -> float:
            started = time.perf_counter()
            peer_script(folder, batch_size, steps=1)
            return time.perf_counter() - started

        trial(64)
        size = min((32, 64, 128, 256), key=trial)
        theirs = run_measured([__file__, "peer", scratch, str(size)])
        files = ["--weights", f"{scratch}/weights.pt", "--data", f"{scratch}/data.npz", "--out", f"{scratch}/run"]
        attack = ["--attacks", "pgd", "--eps", ",".join(map(str, EPSILONS))]
        ours = run_measured(["-m", "robust_cusp", "attack", "--model", f"{__file__}:build", *files, *attack])
        results = {
            f"torchattacks, batch {size}": (theirs, np.load(folder / "peer.npy")),
            "robust-cusp, with its report": (ours, pd.read_csv(folder / "run/summary.csv")["accuracy"][1:]),
        }
    rows = [
        [
            name,
            f"{run.seconds:.0f}",
            f"{theirs.seconds / run.seconds:.2f}",
            ", ".join(f"{100 * a:.1f}" for a in accuracies),
        ]
        for name, (run, accuracies) in results.items()
    ]
    print_table(["Tool", "Seconds", "Times torchattacks", "Accuracy, %"], rows, choose_device())


if __name__ == "__main__":
    # The peer's process imports nothing of ours, so that it pays only for its own start.
    peer_script(Path(sys.argv[2]), int(sys.argv[3])) if sys.argv[1:2] == ["peer"] else main()
