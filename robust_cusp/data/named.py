"""The embedded sample, and the data sets that torchvision downloads."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np

from robust_cusp.data.array_files import read_npz
from robust_cusp.data.arrays import ArrayImages
from robust_cusp.data.idx import idx_files, read_idx_folder
from robust_cusp.data.options import DataOptions
from robust_cusp.data.split import Dataset, Split
from robust_cusp.errors import InputError, first_line
from robust_cusp.runtime.storage import cache_folder

_IDX = "train-images-idx3-ubyte.gz, train-labels-idx1-ubyte.gz, t10k-images-idx3-ubyte.gz and t10k-labels-idx1-ubyte.gz"
# Name: torchvision's class, the folder in which it looks, and the files it needs there.
NAMED = {
    "mnist": ("MNIST", "MNIST/raw", _IDX),
    "fashion-mnist": ("FashionMNIST", "FashionMNIST/raw", _IDX),
    "cifar10": ("CIFAR10", "", "cifar-10-python.tar.gz"),
    "cifar100": ("CIFAR100", "", "cifar-100-python.tar.gz"),
    "cifar100-coarse": ("CIFAR100", "", "cifar-100-python.tar.gz"),
    "svhn": ("SVHN", "", "train_32x32.mat and test_32x32.mat"),
}


def embedded_sample() -> Dataset:
    folder = Path(__file__).parent / "sample"
    test, train = (read_npz(folder / f"fashion-{part}.npz", DataOptions()).test for part in ("test", "train"))
    return Dataset("Fashion-MNIST sample", test, train, is_sample=True)


def read_named(name: str) -> Dataset:
    class_name, subfolder, files = NAMED[name]
    root = cache_folder() / "data"
    folder = root / subfolder
    # Our own reader takes IDX files that were recompressed, which torchvision's checksums turn down.
    if subfolder and len(idx_files(folder)) == 4:
        return read_idx_folder(folder, name, DataOptions())

    from torchvision import datasets

    parts: list[dict[str, Any]] = (
        [{"split": "test"}, {"split": "train"}] if name == "svhn" else [{"train": False}, {"train": True}]
    )
    try:
        test, train = (getattr(datasets, class_name)(str(root), download=True, **part) for part in parts)
    except (OSError, RuntimeError) as error:
        raise InputError(
            f"{name} could not be downloaded ({first_line(error)}). Put {files} in {folder} and run again, "
            "or give --data the path of your own copy."
        ) from error
    if subfolder:
        return read_idx_folder(folder, name, DataOptions())
    return Dataset(name, _as_split(test, name), _as_split(train, name))


def _as_split(loaded: Any, name: str) -> Split:
    source = ArrayImages(loaded.data, name, DataOptions())
    if name == "svhn":
        return Split.whole(source, loaded.labels.astype(np.int64))
    labels, names = loaded.targets, loaded.classes
    if name == "cifar100-coarse":
        # torchvision has checked these pickles against the official checksums, but reads only the fine labels.
        folder = Path(loaded.root) / loaded.base_folder
        labels = pickle.loads((folder / ("train" if loaded.train else "test")).read_bytes(), encoding="latin1")
        labels = labels["coarse_labels"]
        names = pickle.loads((folder / "meta").read_bytes(), encoding="latin1")["coarse_label_names"]
    return Split.whole(source, np.array(labels, dtype=np.int64), tuple(names))
