"""Each image gets the label of the output that its class name means, or the run stops."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image
from pyarrow import parquet
from torch import nn

from robust_cusp import InputError
from robust_cusp.config.values import class_names
from robust_cusp.data.sources import load_dataset
from robust_cusp.evaluation.preparation.preflight import with_model_classes
from robust_cusp.evaluation.preparation.targets import target_class
from robust_cusp.models.loading.loaded import LoadedModel

LEAVES = ("leaf, rust", "leaf, healthy", "root", "leaf")
BIRDS = ("crane", "tench, Tinca tinca", "crane", "cardigan", "Cardigan, Cardigan Welsh corgi")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def written(form, labels):
    """One image for each label, whose brightness is ten times its place in the list."""
    images = np.stack([np.full((2, 2), 10 * place + 10, np.uint8) for place in range(len(labels))])
    files = [Path("d", str(label), f"{place}.png") for place, label in enumerate(labels)]
    for file, image in zip(files, images, strict=True):
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(file)
    np.savez("d.npz", x=images, y=labels)
    parquet.write_table(pa.table({"image": [file.read_bytes() for file in files], "label": labels}), "d.parquet")
    rows = (f'"{file.as_posix()}","{label}"\n' for file, label in zip(files, labels, strict=True))
    Path("d.csv").write_text("file,label\n" + "".join(rows))
    return form


def outputs_of(data, own, outputs=None, classes=()):
    dataset, model = load_dataset(data, classes), LoadedModel("net", "net", nn.Module(), class_names=own)
    split = with_model_classes(dataset.test, dataset, model, outputs or len(own), bool(classes))
    return split.labels[split.images()[:, 0, 0, 0].argsort()].tolist()


@pytest.mark.parametrize("form", ["d", "d.csv", "d.npz", "d.parquet"])
@pytest.mark.parametrize(
    ("own", "labels", "wanted"),
    [
        (LEAVES, ["leaf, healthy", "leaf, rust", "root", "leaf"], [1, 0, 2, 3]),
        (LEAVES, ["LEAF", "Leaf,  Rust"], [3, 0]),
        (BIRDS, ["tench", "cardigan"], [1, 3]),
        (("1", "10", "2"), ["1", "2", "10"], [0, 2, 1]),
        (("0", "1", "10", "2", *"3456789"), ["02", "10", "0"], [3, 2, 0]),
        (("1", "2", "3"), ["2", "1"], [1, 0]),
        (("1", "10", "2"), ["0", "1", "2"], [0, 1, 2]),
        (("dog", "1", "cat", "3"), ["ant", "bee", "cat", "dog"], [1, 3, 2, 0]),
        (("dog", "cat", "birds"), ["bird", "cat", "dog"], [2, 1, 0]),
        (("1,5 mm", "0,5 mm"), ["0", "1"], [0, 1]),
        (("Hund", "Katze"), ["cat", "dog"], [0, 1]),
    ],
)
def test_names_find_their_outputs(form, own, labels, wanted):
    assert outputs_of(written(form, labels), own) == wanted


@pytest.mark.parametrize("form", ["d.npz", "d.parquet"])
def test_whole_numbers_in_arrays_stay_output_numbers(form):
    assert outputs_of(written(form, [1, 2]), ("1", "10", "2")) == [1, 2]


@pytest.mark.parametrize(
    ("own", "labels", "cause"),
    [
        (BIRDS, ["crane", "tench"], r"'crane' could be the model's output 0 \('crane'\) or 2"),
        (BIRDS, ["Cardigan", "tench"], "could be the model's output 3 .* or 4"),
        (LEAVES[:3], ["leaf", "root", "stem"], "'leaf, rust'.* or .*'leaf, healthy'"),
        (("leaf, rust", "green"), ["leaf", "leaf, rust"], "both match"),
        (("healthy", "rusts", "blights"), ["blight", "healthy", "rust"], "no class called 'blight'"),
        (("dog", "cat", "bird"), ["cat", "dgo"], "no class called 'dgo'"),
        (("ant", "cat", "dog"), ["Hund", "Katze", "ant"], "no class called 'Hund'"),
    ],
)
def test_a_name_that_leaves_the_output_open_stops_the_run(own, labels, cause):
    with pytest.raises(InputError, match=cause):
        outputs_of(written("d", labels), own)


@pytest.mark.parametrize(
    ("own", "wanted"),
    [(("crane", "tench", "crane"), [0, 1, 2]), (("crane", "x", "crane", "tench, T."), [0, 3, 2]), ("abc", [0, 1, 2])],
)
def test_where_the_data_has_numbers_and_names_the_names_decide_and_the_numbers_settle_ties(own, wanted):
    images = np.arange(2, 14, dtype=np.uint8).reshape(3, 2, 2)
    np.savez("d.npz", x=images, y=[0, 1, 2], classes=["crane", "tench", "crane"])
    assert outputs_of("d.npz", tuple(own)) == wanted


def test_a_whole_name_outweighs_a_number_and_an_unknown_name_hides_no_contradiction():
    images = np.arange(2, 14, dtype=np.uint8).reshape(3, 2, 2)
    np.savez("d.npz", x=images, y=[0, 1, 2], classes=["apple", "apple, rotten", "pear"])
    assert outputs_of("d.npz", ("apple, rotten", "apple", "pear")) == [1, 0, 2]
    assert outputs_of("d.npz", ("apple", "apple, rotten", "pears")) == [0, 1, 2]
    with pytest.raises(InputError, match="no class called 'pear'"):
        outputs_of("d.npz", ("apple, rotten", "apple", "pears"))


@pytest.mark.parametrize(
    ("own", "outputs", "first"),
    [((), 1000, 0), ((), 1001, 1), (("background", "tench"), 1001, 1), (("tench, Tinca tinca",), 1001, 0)],
)
def test_wordnet_identifiers_pass_over_an_output_for_the_background(own, outputs, first):
    own = own and (*own, *(f"class {output}" for output in range(len(own), outputs)))
    assert outputs_of(written("d", ["n01440764", "n15075141"]), own, outputs) == [first, first + 999]


def test_a_list_of_classes_may_repeat_a_name_that_the_data_does_not_use():
    Path("classes.txt").write_text("\n".join(BIRDS))
    classes = class_names("classes.txt")
    assert outputs_of(written("d", ["tench", "cardigan"]), (), 5, classes) == [1, 3]
    assert outputs_of(written("d.npz", [2, 0]), (), 5, classes) == [2, 0]
    with pytest.raises(InputError, match="could be"):
        outputs_of(written("d.npz", ["crane", "tench"]), (), 5, classes)
    with pytest.raises(InputError, match="twice"):
        class_names("cat,dog,cat")


def test_a_target_is_matched_as_a_class_is():
    assert [target_class(typed, LEAVES) for typed in ("leaf", "Leaf, healthy", "2")] == [3, 1, 2]
    assert target_class("tench", BIRDS) == 1
    with pytest.raises(InputError, match="names the classes 0, 2"):
        target_class("crane", BIRDS)
