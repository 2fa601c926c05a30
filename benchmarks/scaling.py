"""Time and peak memory of whole commands on a user's colour images, and on ten times as many."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
from common import print_table, run_measured
from PIL import Image
from torch import nn

SIDE = 96


def build() -> nn.Module:
    """Small, so that the data's memory is not hidden behind the model's."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 8, 8, stride=8), nn.ReLU(), nn.Flatten(), nn.Linear(8 * (SIDE // 8) ** 2, 4))


def write_data(folder: Path, count: int) -> None:
    images = np.random.default_rng(0).integers(0, 256, (count, SIDE, SIDE, 3), dtype=np.uint8)
    with torch.no_grad():
        model = build()
        labels = torch.cat(
            [model(part.permute(0, 3, 1, 2) / 255).argmax(dim=1) for part in torch.from_numpy(images).split(100)]
        )
    np.savez_compressed(folder / "data.npz", x=images, y=labels)
    for number, (image, label) in enumerate(zip(images, labels.tolist(), strict=True)):
        (folder / "folders" / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / "folders" / str(label) / f"{number}.png", compress_level=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=430)
    few, rows = parser.parse_args().images, []
    jobs = {
        "review, class folders": ("folders", ["review", "--eps", "8/255", "--effort", "quick"]),
        "attack with pgd, .npz": ("data.npz", ["attack", "--eps", "1/255,8/255", "--attacks", "pgd"]),
        "the same with --save-images": (
            "data.npz",
            ["attack", "--eps", "1/255,8/255", "--attacks", "pgd", "--save-images"],
        ),
    }
    with tempfile.TemporaryDirectory() as scratch:
        for count in (few, 10 * few):
            Path(scratch, str(count)).mkdir()
            write_data(Path(scratch, str(count)), count)
        for number, (name, (data, command)) in enumerate(jobs.items()):
            shared = ["-m", "robust_cusp", *command, "--model", f"{__file__}:build", "--device", "cpu"]
            small, large = (
                run_measured(
                    [*shared, "--data", f"{scratch}/{count}/{data}", "--out", f"{scratch}/{count}/run{number}"]
                )
                for count in (few, 10 * few)
            )
            seconds = f"{small.seconds:.0f} / {large.seconds:.0f} ({large.seconds / small.seconds:.1f}×)"
            peaks = (
                f"{small.peak_bytes / 1e9:.2f} / {large.peak_bytes / 1e9:.2f} "
                f"({large.peak_bytes / small.peak_bytes:.2f}×)"
            )
            rows.append([name, seconds, peaks])
    print_table(["Job", f"Seconds, {few:,} / {10 * few:,} images", "Peak GB"], rows, torch.device("cpu"))


if __name__ == "__main__":
    main()
