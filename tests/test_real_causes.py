"""Input that is incomplete or unclear stops a run before any work, with its real cause."""

import errno
import io
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from PIL import Image
from pyarrow import parquet
from torch import nn
from toys import linear, write_user_files

import robust_cusp
from robust_cusp import InputError
from robust_cusp.data.in_memory import read_python_data
from robust_cusp.data.options import DataOptions
from robust_cusp.data.sources import load_dataset

BITS = np.random.default_rng(0).integers(0, 2, (4, 5, 5), dtype=np.uint8)
BITS[0] = 0
CONTROLS = "\x1b]0;x\x07\x9b2J\r\u202e"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_pictures(images, mode="L"):
    Path("d/0").mkdir(parents=True, exist_ok=True)
    for number, image in enumerate(images):
        Image.fromarray(image).convert(mode).save(f"d/0/{number}.png")
    return "d"


def write_parquet(path, images=BITS * 255):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    files = [io.BytesIO() for _ in images]
    for file, image in zip(files, images, strict=True):
        Image.fromarray(image).save(file, "PNG")
    parquet.write_table(pa.table({"image": [file.getvalue() for file in files], "label": [0, 1, 0, 1]}), path)
    return path


@pytest.mark.parametrize("form", ["L", "RGB", "P", "parquet"])
def test_pictures_of_zero_and_one_need_their_bit_depth(form):
    data = write_parquet("d.parquet", BITS) if form == "parquet" else write_pictures(BITS, form)
    with pytest.raises(InputError, match="--bit-depth 1 or --bit-depth 8"):
        load_dataset(data)
    for depth, white in ((1, 1), (4, 15), (8, 255)):
        np.testing.assert_allclose(load_dataset(data, bit_depth=depth).test.images()[:, 0], BITS / white, rtol=1e-6)


def test_pictures_that_show_their_white_need_no_bit_depth():
    for depth in (None, 1):
        np.testing.assert_array_equal(
            load_dataset(write_pictures(BITS * 255, "1"), bit_depth=depth).test.images()[:, 0], BITS
        )
    last_is_bright = BITS * np.uint8([1, 1, 1, 200])[:, None, None]
    np.testing.assert_allclose(load_dataset(write_pictures(last_is_bright)).test.images()[:, 0], last_is_bright / 255)
    with pytest.raises(InputError, match="reach 200, more than --bit-depth 4"):
        load_dataset("d", bit_depth=4)


@pytest.mark.parametrize("name", ["data/test-{:05}-of-00003", "test/{:04}-of-0003-5f2c", "part_{}_of_3"])
@pytest.mark.parametrize("first", [0, 1])
def test_some_of_the_shards_are_not_taken_for_the_whole_set(name, first):
    files = [f"d/{name.format(first + number)}.parquet" for number in range(3)]
    for present, file in enumerate(files[:0:-1], 1):
        write_parquet(file)
        with pytest.raises(InputError, match=f"only {present} of the 3 shards"):
            load_dataset("d")
        assert len(load_dataset(file).test) == 4
    write_parquet(files[0])
    assert len(load_dataset("d").test) == 12


def test_shards_may_be_missing_from_a_part_that_is_not_read():
    write_parquet("d/test-00000-of-00001.parquet"), write_parquet("d/train-00000-of-00009.parquet")
    assert len(load_dataset("d", with_training=False).test) == 4
    with pytest.raises(InputError, match="1 of the 9 shards"):
        load_dataset("d")


@pytest.mark.usefixtures("no_figures")
def test_control_characters_in_names_are_shown_as_text(cli, tmp_path):
    _, options = write_user_files(tmp_path, classes=2, count=8)
    names = ["--name", f"net{CONTROLS}n", "--classes", f"a{CONTROLS}a,b", "--out", f"run{CONTROLS}"]
    for more, wanted in ((["--target", "b"], 0), (["--target", "c"], 2)):
        status, printed = cli("attack", *options, "--eps", 0.1, "--attacks", "fgsm", *names, *more)
        assert status == wanted and r"\x1b]0;x\x07" in printed, printed
        assert not set(printed) & set("\x1b\x07\x9b\r\u202e")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        *((f"mean = {value}", "--mean .* is not valid") for value in ("[0.5, {a = 1}]", "[nan]", "[07:32:00]")),
        pytest.param(f"seed = {'9' * 5000}", "cannot be read", id="long number"),
        pytest.param(f"mean = {'[' * 5000}{']' * 5000}", "nests", id="deep lists"),
        pytest.param(f"mean = {'{a = ' * 5000}1{'}' * 5000}", "nests", id="deep tables"),
        pytest.param(f"mean{'.a' * 900} = 1", "nests", id="deep keys"),
    ],
)
def test_a_malformed_file_of_options_is_bad_input(line, cause):
    Path("options.toml").write_text(line)
    with pytest.raises(InputError, match=cause):
        robust_cusp.sweep(nn.Flatten(), "d", 0.1, config="options.toml")


@pytest.mark.parametrize("layer", [lambda: nn.LazyLinear(10), nn.LazyBatchNorm1d])
def test_a_lazy_layer_without_weights_is_refused(layer):
    model, images, labels = linear(count=8)
    with pytest.raises(InputError, match=r"2.weight belongs to a lazy layer that has no weights yet.*--weights"):
        robust_cusp.sweep(lazy := nn.Sequential(*model, layer()), (images, labels), 0, attacks="fgsm")
    lazy(images)
    assert len(robust_cusp.sweep(lazy, (images, labels), 0, attacks="fgsm", min_clean_accuracy=0).summary)


@pytest.mark.parametrize("form", ["d.npz", "d.zip", "d.parquet", "python"])
def test_a_full_temporary_folder_is_not_blamed_on_the_data(form, monkeypatch):
    class Full(io.BytesIO):
        def flush(self):
            raise OSError(errno.ENOSPC, "No space left on device")

    np.savez("d.npz", x=BITS * 255, y=[0] * 4), write_parquet("d.parquet")
    shutil.make_archive("d", "zip", write_pictures(BITS * 255))
    monkeypatch.setattr(tempfile, "TemporaryFile", Full)
    if form == "d.zip":
        monkeypatch.setattr(shutil, "copyfileobj", lambda *_: Full.flush(None))
    with pytest.raises(InputError, match=r"^The temporary folder .* has no room left.*TMPDIR"):
        read_python_data([(torch.rand(1, 5, 5), 0)] * 3, DataOptions()) if form == "python" else load_dataset(form)


@pytest.mark.parametrize(
    ("target", "access", "cause"),
    [("dgo", "weights", "Did you mean 'dog'"), ("dgo", "scores", "Did you mean 'dog'"), ("2", "weights", "0 to 1")],
)
def test_a_wrong_target_in_the_last_threat_stops_a_suite_before_the_first(target, access, cause, cli, tmp_path):
    _, options = write_user_files(tmp_path, classes=2, count=8)
    Path("suite.toml").write_text(f'[[threats]]\neps = 0.1\n[[threats]]\neps = 0.1\ntarget = "{target}"')
    more = ["--classes", "cat,dog", "--access", access, "--out", "run"]
    status, printed = cli("review", *options, "--config", "suite.toml", *more)
    assert status == 2 and cause in printed and not Path("run").exists(), printed
