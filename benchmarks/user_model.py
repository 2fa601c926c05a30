"""The whole `attack` command on a user's torchvision ResNet-18, beside torchattacks' bare loop."""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import torchvision

EPSILONS, STEPS = (0.25 / 255, 0.5 / 255, 1 / 255, 2 / 255), 20


def build() -> torch.nn.Module:
    return torchvision.models.resnet18(num_classes=10)


def peer_script(folder: Path) -> None:
    """Only its loop is timed, at its best batch size."""
    import torchattacks

    model, device = build().eval(), "cuda" if torch.cuda.is_available() else "cpu"
    model.load_state_dict(torch.load(folder / "weights.pt"))
    model.to(device)
    with np.load(folder / "data.npz") as data:
        images, labels = torch.from_numpy(data["x"]).to(device) / 255, torch.from_numpy(data["y"]).to(device)

    def loop(batch_size: int, epsilons: tuple[float, ...] = EPSILONS[:1], steps: int = 1) -> tuple[float, list[float]]:
        started, accuracies = time.perf_counter(), []
        for eps in epsilons:
            attack, right = torchattacks.PGD(model, eps, 2.5 * eps / steps, steps), 0
            for batch, truth in zip(images.split(batch_size), labels.split(batch_size), strict=True):
                attacked = attack(batch, truth)
                with torch.no_grad():
                    right += int((model(attacked).argmax(dim=1) == truth).sum())
            accuracies.append(right / len(labels))
        return time.perf_counter() - started, accuracies

    size = min((64, 128, 256, 512), key=lambda size: min(loop(size)[0] for _ in range(2)))
    (folder / "peer.json").write_text(json.dumps(loop(size, EPSILONS, STEPS)))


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
    import pandas as pd
    from common import ARITHMETICS, print_table, run_measured

    from robust_cusp.runtime.devices import choose_device

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=512)
    parser.add_argument("--side", type=int, default=32)
    options, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as scratch:
        write_files(folder := Path(scratch), options.images, options.side)
        files = ["--model", f"{__file__}:build", "--weights", f"{scratch}/weights.pt", "--data", f"{scratch}/data.npz"]
        attack = ["-m", "robust_cusp", "attack", "--attacks", "pgd", "--eps", ",".join(map(str, EPSILONS))]
        for name, environment in ARITHMETICS.items():
            run_measured([__file__, "peer", scratch], environment)
            theirs, their_curve = json.loads((folder / "peer.json").read_text())
            ours = run_measured([*attack, *files, "--out", str(folder / name)], environment).seconds
            curves = (pd.read_csv(folder / name / "summary.csv")["accuracy"][1:], their_curve)
            rows.append([name, f"{ours:.1f}", f"{theirs:.1f}", f"{theirs / ours:.2f}"])
            rows[-1] += [", ".join(f"{100 * accuracy:.1f}" for accuracy in curve) for curve in curves]
    header = ["CPU", "Our seconds", "torchattacks'", "Times as fast", "Our accuracy, %", "Theirs"]
    print_table(header, rows, choose_device())


if __name__ == "__main__":
    peer_script(Path(sys.argv[2])) if sys.argv[1:2] == ["peer"] else main()
