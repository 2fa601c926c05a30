"""Seconds for each feature, through the command line and from Python, on small and large inputs."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import reference_models
from common import print_table, run_measured
from PIL import Image
from torch import nn

import robust_cusp
from robust_cusp.config.options import EXPERIMENT_OPTIONS, flag_of
from robust_cusp.runtime.devices import choose_device
from robust_cusp.runtime.storage import CACHE_VARIABLE

COMMAND = ["-m", "robust_cusp"]
FILES = 50_000
ANY_ACCURACY = {"min_clean_accuracy": 0}


def linear() -> nn.Module:
    """So small that reading the files is most of the work."""
    return nn.Sequential(nn.Flatten(), nn.Linear(28 * 28, 10))


def sweeps(options: argparse.Namespace, scratch: Path) -> dict[str, tuple[str, dict[str, Any]]]:
    small = {
        "model": f"{reference_models.__file__}:wong_kolter",
        "weights": options.weights / "fashion-wongkolter.pt",
        "data": options.fashion,
        "eps": "0.025:0.2:0.025",
        "samples": 100,
    }
    photos = {"data": options.photos, "eps": "0.5/255,4/255"}
    resnet = photos | {"model": "timm:resnet18.a1_in1k"}
    return {
        "Review of a small CNN, 100 images, 8 epsilons": ("review", small),
        "The same, 1,000 images": ("review", small | {"samples": 1000}),
        "The same, 100 images, L2": ("review", small | {"norm": "l2", "eps": "0.25:2:0.25"}),
        "The same, 100 images, 1,000 epsilons": ("review", small | {"eps": "0.0002:0.2:0.0002"}),
        "Square, 100 images, 1 epsilon": ("attack", small | {"attacks": "square", "eps": 0.15}),
        f"FGSM on a linear model, {FILES:,} PNG files": (
            "attack",
            {"model": f"{__file__}:linear", "data": scratch / "files", "attacks": "fgsm", "eps": 0.1} | ANY_ACCURACY,
        ),
        "Review of ResNet-18, photos": ("review", resnet),
        "The same, with a target": ("review", resnet | {"target": "toaster", "eps": "0.5/255,1/255,4/255"}),
        "The same, with a patch": ("review", resnet | {"norm": "patch", "eps": "8,16,24"}),
        "Review of ViT-B/16, 4 photos": ("review", photos | {"model": "hf:google/vit-base-patch16-224", "samples": 4}),
    }


def write_files(folder: Path, data: str) -> None:
    images, labels = reference_models.first_images(data, FILES, "train")
    for number, (image, label) in enumerate(zip(np.rint(images.numpy() * 255), labels.tolist(), strict=True)):
        (folder / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image[0].astype(np.uint8)).save(folder / str(label) / f"{number}.png")


def sweep_row(kind: str, settings: dict[str, Any], out: Path) -> list[str]:
    typed = [word for name, value in settings.items() for word in (flag_of(name), str(value))]
    command = run_measured([*COMMAND, kind, *typed, "--out", str(out)]).seconds
    started = time.perf_counter()
    (robust_cusp.review if kind == "review" else robust_cusp.sweep)(**settings)
    python, record = time.perf_counter() - started, json.loads((out / "run.json").read_text())
    return [f"{command:.1f}", f"{python:.1f}", f"{sum(record['passes'].values()) / record['data']['images']:,.0f}"]


def first_output(out: Path) -> float:
    started = time.perf_counter()
    command = [sys.executable, *COMMAND, "attack", "--eps", "0.01:0.3", "--out", out]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        process.stdout.read(1)
        process.kill()
        return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", type=Path, required=True, help="the folder that holds fashion-wongkolter.pt")
    parser.add_argument("--fashion", required=True, help="a path, as for --data")
    parser.add_argument("--photos", required=True, help="a few ImageNet photos, as for --data")
    parser.add_argument("--only", nargs="+", default=[""], help="the jobs that have one of these words")
    options, rows = parser.parse_args(), []
    robust_cusp.sweep  # noqa: B018 (loads the package before any clock starts)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)

        def seconds(*words: str) -> list[str]:
            return [f"{run_measured([*COMMAND, *words], {CACHE_VARIABLE: name}).seconds:.1f}", "", ""]

        jobs = {
            "--help": lambda: seconds("--help"),
            "The default command's first output": lambda: [f"{first_output(scratch / 'first'):.1f}", "", ""],
        }
        for number, (title, job) in enumerate(sweeps(options, scratch).items()):
            jobs[title] = lambda job=job, number=number: sweep_row(*job, scratch / str(number))
        jobs["Redrawing the small CNN's report"] = lambda: seconds("report", str(scratch / "0"))
        for study in EXPERIMENT_OPTIONS:
            size = "baseline --samples 50" if study == "hardening" else "baseline,cusp --samples 500"
            recipe = f"--width 8 --epochs 1 --methods {size}"
            words = ["experiment", study, *recipe.split(), "--out", str(scratch / study)]
            jobs[f"experiment {study}"] = lambda words=words: seconds(*words)
        for title in (title for title in jobs if any(word in title for word in options.only)):
            if "PNG" in title:
                write_files(scratch / "files", options.fashion)
            rows.append([title, *jobs[title]()])
            print(*rows[-1], sep=" | ", file=sys.stderr, flush=True)
    print_table(["Job", "Command line", "Python", "Passes an image"], rows, choose_device())


if __name__ == "__main__":
    main()
