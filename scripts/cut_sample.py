"""Cut the embedded sample from Fashion-MNIST: python scripts/cut_sample.py FOLDER_OF_IDX_FILES"""

import sys
from pathlib import Path

import numpy as np

from robust_cusp.data.idx import FASHION_CLASSES, idx_files, read_idx

IMAGES_PER_CLASS = {"train": 1200, "test": 200}
SAMPLE_FOLDER = Path(__file__).parents[1] / "robust_cusp" / "data" / "sample"


def cut_sample(folder: Path) -> None:
    files = idx_files(folder)
    for part, count in IMAGES_PER_CLASS.items():
        images, labels = read_idx(files[part, "images"]), read_idx(files[part, "labels"])
        rows = np.sort(np.concatenate([np.flatnonzero(labels == label)[:count] for label in np.unique(labels)]))
        target = SAMPLE_FOLDER / f"fashion-{part}.npz"
        np.savez_compressed(target, x=images[rows], y=labels[rows], classes=FASHION_CLASSES)


if __name__ == "__main__":
    cut_sample(Path(sys.argv[1]))
