import gzip
import io
import pickle
import struct
import zipfile

import numpy as np
import pytest
import scipy.io
from PIL import Image
from torchvision import datasets
from toys import save_picture, shapes_data

from robust_cusp import InputError
from robust_cusp.data.partition import partition
from robust_cusp.data.pictures import preprocessed
from robust_cusp.data.preprocessing import Preprocessing
from robust_cusp.data.sources import load_dataset

PIXELS = np.random.default_rng(0).integers(0, 256, (12, 7, 5, 3), dtype=np.uint8)
LABELS = np.arange(12) % 3
EXPECTED = PIXELS.transpose(0, 3, 1, 2).astype(np.float32) / 255


def from_arrays(tmp_path, x, y=LABELS, **options):
    np.savez_compressed(tmp_path / "data.npz", x=x, y=y)
    return load_dataset(str(tmp_path / "data.npz"), **options).test


@pytest.mark.parametrize(
    "x",
    [
        *(PIXELS.astype(kind) for kind in (np.uint8, np.int16, np.int64, ">i4", np.float32)),
        *((PIXELS / 255).astype(kind) for kind in (np.float16, np.float32, np.float64)),
        PIXELS.transpose(0, 3, 1, 2),
        np.asfortranarray(PIXELS),
        PIXELS.astype(np.uint16) * 257,
        PIXELS / 255 - 3e-8,
    ],
)
def test_every_number_type_and_layout_gives_the_same_images(tmp_path, x):
    np.testing.assert_array_equal(from_arrays(tmp_path, x).images(), EXPECTED)


@pytest.mark.parametrize("y", [LABELS.astype(np.uint8), LABELS.astype(float), LABELS[:, None], np.eye(3)[LABELS]])
def test_every_form_of_labels_gives_the_same_labels(tmp_path, y):
    split = from_arrays(tmp_path, PIXELS[..., 0], y)
    np.testing.assert_array_equal(split.labels, LABELS)
    np.testing.assert_array_equal(split.images(), EXPECTED[:, :1])


@pytest.mark.parametrize(
    ("x", "y", "cause"),
    [
        ((PIXELS / 255 - 0.5) / 0.25, LABELS, "--mean and --std"),
        (PIXELS.astype(np.uint16) * 16, LABELS, "--bit-depth 12"),
        (PIXELS.astype(np.int32) * 1000, LABELS, "Scale them"),
        (PIXELS % 2, LABELS, "white could be"),
        (np.where(PIXELS > 250, np.nan, 0.5), LABELS, "NaN"),
        (PIXELS[:, :3], LABELS, "--layout"),
        (PIXELS.reshape(12, -1), LABELS, "Reshape"),
        (PIXELS[:0], LABELS[:0], "no images"),
        (PIXELS, LABELS[:5], "one label"),
        (PIXELS, LABELS - 1, "whole numbers"),
        (PIXELS, LABELS + 0.5, "whole numbers"),
        (PIXELS, np.full((12, 3), 1 / 3), "one-hot"),
        (PIXELS.astype(object), LABELS, "could run code"),
    ],
)
def test_bad_arrays_are_refused_with_their_cause(tmp_path, x, y, cause):
    with pytest.raises(InputError, match=cause):
        from_arrays(tmp_path, x, y)


def test_an_ambiguous_layout_can_be_stated(tmp_path):
    np.testing.assert_array_equal(from_arrays(tmp_path, PIXELS[:, :3], layout="nhwc").images(), EXPECTED[:, :, :3])


def test_damaged_and_oversized_archives_are_refused(tmp_path):
    path = tmp_path / "data.npz"
    np.savez(path, x=PIXELS, y=LABELS)
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(InputError, match="cannot be read"):
        load_dataset(str(path))
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "|u1", "fortran_order": False, "shape": (10**6, 999, 999)})
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("x.npy", header.getvalue())
        archive.writestr("y.npy", b"")
    with pytest.raises(InputError, match="limit"):
        load_dataset(str(path))


def write_idx(folder, compress):
    folder.mkdir(parents=True, exist_ok=True)
    for part in ("train", "t10k"):
        for name, array in (("images-idx3", PIXELS[..., 0]), ("labels-idx1", LABELS.astype(np.uint8))):
            content = struct.pack(f">3sB{array.ndim}I", b"\0\0\x08", array.ndim, *array.shape) + array.tobytes()
            (folder / f"{part}-{name}-ubyte{'.gz' * compress}").write_bytes(
                gzip.compress(content) if compress else content
            )


@pytest.mark.parametrize("compress", [True, False])
def test_idx_folders_are_read_and_checked(tmp_path, compress):
    write_idx(tmp_path, compress)
    np.testing.assert_array_equal(load_dataset(str(tmp_path)).train.images(), EXPECTED[:, :1])
    damaged = next(tmp_path.glob("t10k-images*"))
    damaged.write_bytes(damaged.read_bytes()[:100])
    with pytest.raises(InputError, match="damaged"):
        load_dataset(str(tmp_path))


@pytest.fixture
def offline_cache(tmp_path, monkeypatch):
    def refuse(*arguments, **options):
        raise OSError("no network")

    monkeypatch.setenv("ROBUST_CUSP_CACHE", str(tmp_path))
    monkeypatch.setattr(datasets.utils, "_urlretrieve", refuse)
    monkeypatch.setattr(datasets.utils, "_get_redirect_url", refuse)
    return tmp_path / "data"


@pytest.mark.parametrize("name", ["mnist", "fashion-mnist", "cifar10", "cifar100", "svhn"])
def test_offline_the_error_says_where_to_put_the_files(offline_cache, name):
    with pytest.raises(InputError, match=r"Put .* in") as refused:
        load_dataset(name)
    assert str(offline_cache) in str(refused.value)


def test_named_sets_are_read_from_the_cache(offline_cache, monkeypatch):
    write_idx(offline_cache / "MNIST" / "raw", compress=True)
    assert len(load_dataset("mnist").train) == 12

    pixels = np.random.default_rng(0).integers(0, 256, (3, 3, 32, 32), dtype=np.uint8)
    for module in (datasets.cifar, datasets.svhn):
        monkeypatch.setattr(module, "check_integrity", lambda *arguments: True)
    monkeypatch.setattr(datasets.svhn, "download_url", lambda *arguments: None)
    (folder := offline_cache / "cifar-100-python").mkdir()
    (folder / "meta").write_bytes(pickle.dumps({"fine_label_names": list("abcde"), "coarse_label_names": ["x", "y"]}))
    for part in ("train", "test"):
        batch = {"data": pixels.reshape(3, -1), "fine_labels": [4, 0, 2], "coarse_labels": [1, 0, 1]}
        (folder / part).write_bytes(pickle.dumps(batch))
        scipy.io.savemat(
            offline_cache / f"{part}_32x32.mat", {"X": pixels.transpose(2, 3, 1, 0), "y": [[10], [1], [9]]}
        )
    for name, labels in (("cifar100", [4, 0, 2]), ("cifar100-coarse", [1, 0, 1]), ("svhn", [0, 1, 9])):
        split = load_dataset(name).test
        assert split.labels.tolist() == labels
        np.testing.assert_array_equal(split.images(), pixels / np.float32(255))


def test_the_sample_is_balanced_and_its_parts_never_mix():
    dataset = load_dataset(None)
    assert np.bincount(dataset.train.labels).tolist() == [1200] * 10
    assert np.bincount(dataset.test.stratified(500, seed=3).labels).tolist() == [50] * 10
    parts = partition(dataset)
    images = [{image.tobytes() for image in split.images()} for split in (parts.train, parts.validation, parts.test)]
    assert len(set.union(*images)) == sum(map(len, images)) > 13_990


def test_copies_of_held_out_images_are_dropped_from_training(tmp_path):
    images, labels = shapes_data(120)
    np.savez(tmp_path / "twice.npz", x=np.concatenate([images, images]), y=np.tile(labels, 2))
    parts = partition(load_dataset(str(tmp_path / "twice.npz")))
    images = [{image.tobytes() for image in split.images()} for split in (parts.train, parts.validation, parts.test)]
    assert len(set.union(*images)) == sum(map(len, images)) == 120


def test_numeric_folders_are_labels_even_with_one_absent_and_clutter_around(tmp_path):
    for label in set(range(12)) - {4}:
        save_picture(EXPECTED[label], tmp_path / str(label) / ("image.JPG" if label % 2 else "image.png"))
    for clutter in (
        ".DS_Store",
        "3/._image.png",
        "3/Thumbs.db",
        ".ipynb_checkpoints/x.png",
        "__MACOSX/1/x.png",
        "5/notes.txt",
    ):
        (tmp_path / clutter).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / clutter).write_text("clutter")
    dataset = load_dataset(str(tmp_path))
    assert dataset.test.labels.tolist() == [0, 1, 2, 3, 5, 6, 7, 8, 9, 10, 11]
    np.testing.assert_array_equal(dataset.test.images(), EXPECTED[dataset.test.labels])
    assert "notes.txt" in dataset.notes[-1]


def test_named_folders_go_alphabetically_unless_an_order_is_given(tmp_path):
    for name in ("dog", "cat"):
        save_picture(EXPECTED[0], tmp_path / name / "1.png")
    assert load_dataset(str(tmp_path)).test.class_names == ("cat", "dog")
    assert load_dataset(str(tmp_path), ("dog", "bird", "cat")).test.labels.tolist() == [0, 2]
    with pytest.raises(InputError, match="'dog'"):
        load_dataset(str(tmp_path), ("cat", "bird"))


def test_grey_rgba_16_bit_palette_and_rotated_files_give_the_upright_picture(tmp_path):
    (folder := tmp_path / "0").mkdir()
    grey = Image.fromarray(PIXELS[0, ..., 0])
    for mode in ("L", "RGBA", "P", "LA"):
        grey.convert(mode).save(folder / f"{mode}.png")
    Image.fromarray(PIXELS[0, ..., 0].astype(np.uint16) * 257).save(folder / "deep.png")
    exif = Image.Exif()
    exif[0x0112] = 6
    grey.transpose(Image.Transpose.ROTATE_90).save(folder / "turned.png", exif=exif)
    np.testing.assert_array_equal(load_dataset(str(tmp_path)).test.images(), np.tile(EXPECTED[0, :1], (6, 3, 1, 1)))


def test_mixed_sizes_need_a_resize_which_matches_torchvision(tmp_path):
    from torchvision import transforms

    pictures = [Image.fromarray(PIXELS[0]).resize(size) for size in ((40, 31), (23, 50))]
    (tmp_path / "0").mkdir()
    for number, picture in enumerate(pictures):
        picture.save(tmp_path / "0" / f"{number}.png")
    split = load_dataset(str(tmp_path)).test
    with pytest.raises(InputError, match="--resize"):
        split.images()
    theirs = transforms.Compose([transforms.Resize(20), transforms.CenterCrop(17), transforms.ToTensor()])
    np.testing.assert_allclose(
        preprocessed(split, Preprocessing(20, (17, 17)))[0].images(), [theirs(p).numpy() for p in pictures]
    )


def test_huge_and_damaged_pictures_are_refused_by_name(tmp_path):
    (tmp_path / "0").mkdir()
    (tmp_path / "0" / "bad.ppm").write_bytes(b"P6 10000 10000 255\n")
    with pytest.raises(InputError, match=r"bad\.ppm has more than"):
        load_dataset(str(tmp_path))
    (tmp_path / "0" / "bad.ppm").write_text("<html>")
    with pytest.raises(InputError, match=r"bad\.ppm cannot be read"):
        load_dataset(str(tmp_path))


@pytest.fixture
def read_table(tmp_path):
    for number in range(2):
        save_picture(EXPECTED[number], tmp_path / "in" / f"{number}.png")

    def read(text):
        (tmp_path / "labels.csv").write_bytes(text.encode())
        return load_dataset(str(tmp_path)).test

    return read


@pytest.mark.parametrize(
    "text",
    [
        "file,label\nin/0.png,2\nin/1.png,0\n",
        "\ufeffFile;Label\r\nin/0.png;2\r\n;\r\n\r\nin\\1.png;0\r\n;\r\n",
        'sep=;\nMy test set\n\nLABEL ; File Name ;note\n2,0; "in/0.png";a, b\n0;in/1.png ;\n',
        "file,label\nin/0.png,2.00E+00\nin/1.png,0.000000e+00\n",
        ",filename,class\n0,in/0.png,2.0\n1,in/1.png,00",
    ],
)
def test_a_spreadsheets_csv_gives_the_same_as_a_clean_one(read_table, text):
    split = read_table(text)
    assert split.labels.tolist() == [2, 0]
    np.testing.assert_array_equal(split.images(), EXPECTED[:2])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("in/0.png,2\n", "header"),
        ("file,label\nin/9.png,2\n", "Line 2"),
        ("file,label\nin/0.png,\n", "no label"),
        ("file,label\nin/0.png,1\nin/0.png,2\n", "both list"),
        ("file,label\nin/0.png,1\nin/1.png,cat\n", "both numbered"),
    ],
)
def test_a_bad_csv_names_its_fault(read_table, text, cause):
    with pytest.raises(InputError, match=cause):
        read_table(text)


def test_classes_reorder_data_that_names_its_own(tmp_path):
    np.savez(tmp_path / "named.npz", x=PIXELS, y=LABELS, classes=["a", "b", "c"])
    assert load_dataset(str(tmp_path / "named.npz"), ("c", "a", "b")).test.labels[:3].tolist() == [1, 2, 0]
    assert load_dataset(str(tmp_path / "named.npz"), ("x", "y", "z")).test.labels[:3].tolist() == [0, 1, 2]
