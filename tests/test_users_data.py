"""Data as users keep it gives what a clean copy gives, or a message that names the cause."""

import gc
import io
import json
import shutil
import struct
import unicodedata
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image
from pyarrow import parquet
from torch import nn
from torch.utils.data import DataLoader
from toys import linear, save_picture, write_user_files

import robust_cusp
from robust_cusp import InputError
from robust_cusp.config.options import OPTIONS, Options
from robust_cusp.data.in_memory import read_python_data
from robust_cusp.data.options import DataOptions
from robust_cusp.data.sources import load_dataset
from robust_cusp.report import fonts

GREY = np.random.default_rng(0).integers(0, 256, (8, 7, 5), dtype=np.uint8)
GREY[:, 0, 0] = 255
LABELS = np.arange(8) // 2 % 2
IMAGES = GREY[:, None].astype(np.float32) / 255
TRAIN, TEST = slice(0, 4), slice(4, 8)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_folders(root, rows=TEST, names=("0", "1")):
    for row in range(8)[rows]:
        save_picture(IMAGES[row], Path(root, names[LABELS[row]], f"{row}.png"))


def assert_is(split, rows=TEST):
    np.testing.assert_array_equal(split.images(), IMAGES[rows])
    np.testing.assert_array_equal(split.labels, LABELS[rows])


def encoded(pixels, kind="PNG"):
    Image.fromarray(pixels).save(file := io.BytesIO(), kind)
    return file.getvalue()


def by_route(route, pixels, **options):
    if route == "npz":
        np.savez("d.npz", x=pixels, y=LABELS)
        return load_dataset("d.npz", **options).test
    if route == "python":
        return read_python_data([(Image.fromarray(image), 0) for image in pixels], DataOptions(**options))
    Path("d/0").mkdir(parents=True, exist_ok=True)
    for row, image in enumerate(pixels):
        Path(f"d/0/{row}.{route}").write_bytes(encoded(image, route))
    return load_dataset("d", **options).test


@pytest.mark.parametrize("route", ["png", "tiff", "npz", "python"])
def test_deep_pixels_have_one_reading(route):
    deep = GREY.astype(np.uint16)
    for pixels in (deep, deep * 257, *([deep.astype(np.int32), (GREY / 255).astype(np.float32)] * (route != "png"))):
        np.testing.assert_array_equal(by_route(route, pixels).images(), IMAGES)
    twelve = np.rint(GREY / 255 * 4095).astype(np.uint16)
    np.testing.assert_array_equal(by_route(route, twelve, bit_depth=12).images(), IMAGES)
    assert by_route(route, twelve, bit_depth=16).images().max() == np.float32(16 / 255)
    for options, said in (({}, "--bit-depth 12 makes 4,095 white"), ({"bit_depth": 10}, "more than --bit-depth 10")):
        with pytest.raises(InputError, match=said):
            by_route(route, twelve, **options)


def test_twelve_bits_in_a_16_bit_colour_png_are_not_crushed():
    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    colour = GREY[:3].transpose(1, 2, 0)
    rows = b"".join(b"\0" + row.tobytes() for row in np.rint(colour / 255 * 4095).astype(">u2"))
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 5, 7, 16, 2, 0, 0, 0))
    Path("d/0").mkdir(parents=True)
    Path("d/0/a.png").write_bytes(
        b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    )
    with pytest.raises(InputError, match="12-bit"):
        load_dataset("d")
    np.testing.assert_array_equal(load_dataset("d", bit_depth=12).test.images()[0], IMAGES[:3, 0])


@pytest.mark.parametrize("route", ["png", "python"])
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("ink", [0, 255])
def test_a_drawing_on_a_transparent_ground_stays_visible(route, channels, ink):
    drawing = np.stack([np.full_like(GREY, ink)] * channels + [GREY], axis=3)
    expected = np.repeat(IMAGES if ink else 1 - IMAGES, channels, axis=1)
    np.testing.assert_allclose(by_route(route, drawing).images(), expected, atol=1e-6)


@pytest.mark.parametrize(("suffix", "name"), [("HEIC", "HEIC"), ("dcm", "DICOM")])
def test_a_set_mostly_in_an_unread_format_is_refused_by_name(suffix, name):
    write_folders("d")
    for number in range(5):
        Path(f"d/0/{number}.txt").touch()
    Path(f"d/1/0.{suffix}").touch()
    assert "Left out: 6 file(s)" in load_dataset("d").notes[-1]
    for number in range(5):
        Path(f"d/1/{number}.{suffix}").touch()
    with pytest.raises(InputError, match=name):
        load_dataset("d")


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("Training", "Testing"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("archive/data/TRAIN", "archive/data/valid"),
        ("training_set", "test set"),
        ("traindata", "testdata"),
    ],
)
def test_splits_are_known_by_their_usual_names(train, test):
    write_folders(f"d/{train}", TRAIN), write_folders(f"d/{test}")
    if "seg" in train:
        save_picture(IMAGES[0], Path("d/seg_pred/seg_pred/0.png"))
    dataset = load_dataset("d")
    assert_is(dataset.test), assert_is(dataset.train, TRAIN)
    assert f"the 4 in {test.split('/')[-1]!r}" in dataset.notes[0]


def test_a_wrapper_is_no_class_and_a_class_may_be_called_train():
    write_folders("d/pets", names=("car", "train"))
    assert_is(load_dataset("d").test)
    write_folders("e", names=("bullet_train", "tram"))
    assert_is(load_dataset("e").test)
    write_folders("f", names=("negative_test", "positive_test"))
    for side_file in (
        "features.npy",
        "labels.npy",
        "metadata.parquet",
        *(f"negative_test/{row}.npy" for row in (4, 5)),
    ):
        Path("f", side_file).touch()
    assert_is(load_dataset("f").test)


def test_folders_that_are_no_classes_do_not_become_any():
    write_folders("d/train", TRAIN, ("cat", "dog")), write_folders("d/test", TRAIN, ("images", "masks"))
    for flat in ("pred", "sample", "unlabeled"):
        save_picture(IMAGES[0], Path("d", flat, "0.png"))
    assert load_dataset("d").only_training == "train"
    write_folders("d/val", names=("cat", "dog"))
    assert_is(load_dataset("d").test)


@pytest.mark.usefixtures("no_figures")
@pytest.mark.parametrize("unlabelled", ["test/0.png", "test/images/0.png"])
def test_training_images_are_reviewed_only_on_request(cli, tmp_path, unlabelled):
    (model, images, labels), options = write_user_files(tmp_path)
    for number, (image, label) in enumerate(zip(images, labels, strict=True)):
        save_picture(image, Path("d/train", str(int(label)), f"{number}.png"))
    save_picture(images[0], Path("d", unlabelled))
    words = ["attack", *options[:4], "--data", "d", "--eps", 0.03, "--attacks", "fgsm", "--out", "run"]
    status, printed = cli(*words)
    assert status == 2 and "insist with --split train" in printed
    with pytest.raises(InputError, match="--split train"):
        robust_cusp.sweep(model, "d", 0.03)
    status, printed = cli(*words, "--split", "train")
    assert status == 0
    for shown in (printed, Path("run/summary.md").read_text(), Path("run/report.html").read_text()):
        assert "The test images are the 60 in" in shown and "(no labels)" in shown


def write_table(header, cells, encoding="utf-8", folder="images"):
    for row in range(8):
        save_picture(IMAGES[row], Path(folder, f"{row}.png"))
    Path("t.csv").write_text("\n".join([header, *(cells(row, LABELS[row]) for row in range(8))]), encoding=encoding)


@pytest.mark.parametrize(
    ("title", "train", "test"),
    [
        ("split", "train", "test"),
        ("Usage", "Training", "PublicTest"),
        ("data set", "train", "valid"),
        ("is_valid", False, True),
        ("is_train", "Y", "N"),
        ("train", 1, 0),
        ("part_name", "train", "test"),
    ],
)
def test_a_csvs_test_rows_are_taken(title, train, test):
    write_table(f"file,label,{title}", lambda row, label: f"images/{row}.png,{label},{train if row < 4 else test}")
    assert_is(load_dataset("t.csv").test), assert_is(load_dataset("t.csv", split="train").test, TRAIN)


def test_a_csvs_parts_may_be_those_of_its_pictures_folders():
    save_picture(IMAGES[0], Path("test/new.png"))
    write_table("id,label", lambda row, label: f"{row},{label}", folder="train")
    assert load_dataset("t.csv").only_training == "train"
    write_table("id,label", lambda row, label: f"{'train' if row < 4 else 'test'}/{row},{label}", folder="test")
    assert_is(load_dataset("t.csv").test)


def test_arrays_and_parquet_may_have_a_split_column():
    parts = ["train"] * 4 + ["test"] * 4
    np.savez("d.npz", x=GREY, y=LABELS, split=parts, class_names=np.array(["cat", "dog"])[LABELS])
    parquet.write_table(pa.table({"image": list(map(encoded, GREY)), "label": LABELS, "split": parts}), "d.parquet")
    for dataset in map(load_dataset, ("d.npz", "d.parquet")):
        assert_is(dataset.test), assert_is(dataset.train, TRAIN)
        assert dataset.test.class_names == ("0", "1")


def test_a_csv_without_labelled_or_evident_test_rows_asks():
    write_table("file,label,split", lambda row, label: f"{row}.png," + (f"{label},train" if row < 4 else ",test"))
    assert load_dataset("t.csv").only_training == "train"
    write_table("file,label,split", lambda row, label: f"{row}.png,{label},{row // 4}")
    with pytest.raises(InputError, match="--split"):
        load_dataset("t.csv")
    assert_is(load_dataset("t.csv", split="1").test)


@pytest.mark.parametrize(
    ("header", "line"),
    [
        ("id,label", "{row},{label}"),
        ("image_id,target", "images/{row},{label}"),
        ("img_path,class", "images/{row}.png,{label}"),
        ("id,filepaths,labels", "9{row},images/{row}.png,{label}"),
        ("name,file,label", "picture {row},{row}.png,{label}"),
    ],
)
def test_the_usual_headers_and_names_without_an_extension_are_read(header, line):
    write_table(header, lambda row, label: line.format(row=row, label=label))
    assert_is(split := load_dataset("t.csv").test, slice(None))
    assert split.class_names == ("0", "1")


def test_a_name_that_fits_two_files_and_an_unknown_label_column_ask():
    write_table("id,breed", lambda row, label: f"{row},{label}")
    with pytest.raises(InputError, match=r"breed.*--label-column"):
        load_dataset("t.csv")
    assert_is(load_dataset("t.csv", label_column="breed").test, slice(None))
    shutil.copy("images/3.png", "images/3.jpg")
    with pytest.raises(InputError, match="Give the extension"):
        load_dataset("t.csv", label_column="breed")
    shutil.copytree("images", "masks")
    with pytest.raises(InputError, match="in both"):
        load_dataset("t.csv", label_column="breed")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_asked_for_and_then_read(encoding):
    write_table("file\tlabel", lambda row, label: f"{row}.png\t{('café', 'thé')[label]}", encoding)
    Path("classes.txt").write_text("thé\ncafé", encoding=encoding)
    for read in (lambda: load_dataset("t.csv"), lambda: Options.read({"classes": "classes.txt"}, OPTIONS)):
        with pytest.raises(InputError, match=f"--encoding {encoding}"):
            read()
    options = Options.read({"classes": "classes.txt", "encoding": encoding}, OPTIONS)
    assert load_dataset("t.csv", **options.given()).test.labels.tolist() == (1 - LABELS).tolist()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        *(
            ("c.txt", text)
            for text in (
                "\ufeffb 2\r\n\r\n a \r\n", "b 2, a", "0 b 2\n1 a", "1: 'a',\n0: 'b 2',", 'class\n"b 2";\na;',
                "ClassId,SignName\n0,b 2\n1,a", "a,1\nb 2,0", "0 - b 2\n1 - a", "# classes\nb 2\na",
                "{0: 'b 2',\n 1: 'a'}",
            )
        ),
        *(("c.json", text) for text in ('["b 2", "a"]', '{"a": 1, "b 2": 0}', '{"id2label": {"1": "a", "0": "b 2"}}')),
    ],
)  # fmt: skip
def test_a_classes_file_is_read_as_it_is_usually_written(name, text):
    Path(name).write_text(text, encoding="utf-8")
    assert Options.read({"classes": name}, OPTIONS).classes == ("b 2", "a")


@pytest.mark.parametrize("names", [("1 star", "2 stars"), ("1.0", "2.0"), ("label", "logo"), ("20 km/h", "30 km/h")])
def test_names_that_only_look_numbered_or_like_a_header_stay(names):
    Path("c.txt").write_text("\n".join(names))
    assert Options.read({"classes": "c.txt"}, OPTIONS).classes == names


def test_spellings_of_one_class_are_one_class_but_letters_are_not():
    spellings = ["café", "CAFÉ", unicodedata.normalize("NFD", "café"), "café"]
    write_table("file,label", lambda row, label: f"{row}.png,{'dog' if label else spellings[row // 4 * 2 + row % 2]}")
    assert_is(split := load_dataset("t.csv").test, slice(None))
    assert split.class_names == ("café", "dog")
    assert load_dataset("t.csv", ("Dog", "Café")).test.labels.tolist() == (1 - LABELS).tolist()
    write_table("file,label", lambda row, label: f"{row}.png,{'Aa'[label]}")
    assert_is(load_dataset("t.csv").test, slice(None))


def test_names_decide_when_a_csv_has_numbers_too():
    write_table("file,label,name", lambda row, label: f"{row}.png,{label},{('cat', 'dog')[label]}")
    assert load_dataset("t.csv", ("Dog", "bird", "cat")).test.labels.tolist() == (2 - 2 * LABELS).tolist()
    assert_is(load_dataset("t.csv", ("Katze", "Hund")).test, slice(None))
    with pytest.raises(InputError, match="lacks its class 'cat'"):
        load_dataset("t.csv", ("dog", "cats"))
    Path("t.csv").write_text(Path("t.csv").read_text().replace("cat", "kat", 1))
    with pytest.raises(InputError, match="label 0 2 different names"):
        load_dataset("t.csv")


@pytest.mark.parametrize("keys", ["x_{} y_{}", "X_{} Y_{}", "{}_images {}_labels", "{}X {}Y", "x{} y{}"])
@pytest.mark.parametrize("packed", [True, False])
def test_arrays_are_paired_by_their_names(keys, packed):
    arrays = {
        key.format(part): values[rows]
        for part, rows in (("train", TRAIN), ("test", TEST))
        for key, values in zip(keys.split(), (GREY, LABELS), strict=True)
    }
    if packed:
        np.savez("d.npz", **arrays)
    for name, values in () if packed else arrays.items():
        np.save(name, values)
    dataset = load_dataset("d.npz" if packed else ".")
    assert_is(dataset.test), assert_is(dataset.train, TRAIN)
    if not packed:
        assert_is(load_dataset(keys.split()[0].format("test") + ".npy").test)


@pytest.mark.parametrize("keys", [("X", "y"), ("images", "labels"), ("data", "target"), ("arr_0", "arr_1")])
def test_one_pair_of_arrays_may_have_names_for_labels(keys):
    np.savez("d.npz", **dict(zip(keys, (GREY[TEST], np.array(["cat", "dog"])[LABELS[TEST]]), strict=True)))
    assert_is(load_dataset("d.npz").test)


def test_a_zip_is_read_like_its_folder_and_leaves_nothing_behind(tmp_path, monkeypatch):
    write_folders("d/pets/train", TRAIN), write_folders("d/pets/test"), write_folders("d/__MACOSX/pets", TRAIN)
    shutil.make_archive("d", "zip", "d")
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    split = load_dataset("d.zip").test
    gc.collect()
    assert_is(split)
    del split
    gc.collect()
    assert not list(scratch.iterdir())


@pytest.mark.parametrize("name", ["../../out.png", "/out.png", "0\\..\\..\\out.png", "C:\\out.png"])
def test_a_zip_cannot_write_outside_its_place(name):
    with zipfile.ZipFile("d.zip", "w") as archive:
        archive.writestr(name, encoded(GREY[0]))
    with pytest.raises(InputError, match="outside"):
        load_dataset("d.zip")


def test_a_zip_past_the_limit_is_refused_before_it_is_unpacked(monkeypatch):
    monkeypatch.setattr("robust_cusp.data.zipped.MAX_ARRAY_BYTES", 1000)
    monkeypatch.setattr(shutil, "copyfileobj", lambda *_: pytest.fail("unpacked"))
    with zipfile.ZipFile("d.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("0/a.png", bytes(1001))
    with pytest.raises(InputError, match="limit"):
        load_dataset("d.zip")
    with zipfile.ZipFile("d.zip", "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("0/a.png", b"")
    with pytest.raises(InputError, match="bzip2"):
        load_dataset("d.zip")


def write_parquet(path, rows, labels=None, column="label"):
    features = {"info": {"features": {column: {"names": ["cat", "dog"], "_type": "ClassLabel"}}}}
    cells = {"img": [{"bytes": encoded(image), "path": None} for image in GREY[rows]], column: labels or LABELS[rows]}
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    parquet.write_table(pa.table(cells, metadata={"huggingface": json.dumps(features)}), path)


def test_hugging_faces_parquet_is_read_with_its_splits_and_names():
    write_parquet("d/data/train-00000-of-00001.parquet", TRAIN)
    write_parquet("d/data/validation-00000-of-00002.parquet", slice(4, 7))
    write_parquet("d/data/validation-00001-of-00002.parquet", slice(7, 8))
    write_parquet("d/data/test-00000-of-00001.parquet", TRAIN, [-1] * 4)
    dataset = load_dataset("d")
    assert_is(dataset.test), assert_is(dataset.train, TRAIN)
    assert dataset.test.class_names == ("cat", "dog") and "'test' (no labels)" in dataset.notes[0]
    write_parquet("one.parquet", TEST, column="fine_label")
    with pytest.raises(InputError, match="--label-column"):
        load_dataset("one.parquet")
    assert load_dataset("one.parquet", ("dog", "cat"), label_column="fine_label").test.labels.tolist() == [1, 1, 0, 0]
    Path("one.parquet").write_bytes(b"PAR1")
    with pytest.raises(InputError, match="cannot be read as Parquet"):
        load_dataset("one.parquet")


@pytest.mark.parametrize("keys", [("pixel_values", "labels"), ("image", "label")])
def test_dicts_are_read_singly_or_in_batches(keys):
    items = [dict(zip(keys, pair, strict=True), y=0) for pair in zip(IMAGES[TEST], LABELS[TEST], strict=True)]
    for data in (items, DataLoader(items, batch_size=3), dict(zip(keys, (IMAGES[TEST], LABELS[TEST]), strict=True))):
        assert_is(read_python_data(data, DataOptions()))


def test_wordnet_folders_are_an_imagenet_models_classes():
    write_folders("d", names=("n01443537", "n15075141"))  # the second and the last
    model = nn.Sequential(nn.Flatten(), nn.Linear(35, 1000))
    result = robust_cusp.sweep(model, "d", 0, attacks="fgsm", min_clean_accuracy=0)
    assert result.samples.query("attack == 'clean'")["label"].tolist() == [1, 1, 999, 999]


@pytest.mark.filterwarnings("error:Glyph")
def test_a_class_name_is_drawn_in_a_font_that_has_it_or_as_its_number():
    model, images, labels = linear(classes=3, count=12)
    names = ["猫", "\U0001d49c", "\U0010fffd"]  # the second is in matplotlib's own fonts but not DejaVu Sans
    figure = robust_cusp.review(model, (images, labels), 0.03, effort="quick", classes=names).figures()["classes"]
    figure.savefig(io.BytesIO())
    shown = {label.get_text() for label in figure.axes[0].get_yticklabels()}
    assert shown == {"猫" if fonts.can_draw("猫") else "class 0", names[1], "class 2"}
