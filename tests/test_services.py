"""Services that fail, stop answering, remember or give names: no answer is lost, and no verdict rests on nonsense."""

import os
import signal
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.special import softmax
from torch import nn
from toys import Apply, affine, check_of, doubts, linear, right, small_cnn, survives, write_user_files

import robust_cusp
from robust_cusp import InputError
from robust_cusp.evaluation.engine import sharing
from robust_cusp.evaluation.preparation.memory import find_crossings
from robust_cusp.models.model import Model
from robust_cusp.models.queries import meter
from robust_cusp.runtime.storage import append_entry, read_entries

pytestmark = pytest.mark.usefixtures("no_figures")
TOY = linear(classes=3, count=12)
QUERIES = 250
LIMIT = QUERIES * len(TOY[1])


class Killed(BaseException):
    """Nothing in the run can catch it, as nothing can catch a signal."""


class Service:
    """`trouble` gets the true answers of each call that ends beyond `from_query`, for as many `calls`."""

    def __init__(self, access, trouble=None, from_query=0, calls=np.inf, model=TOY[0]):
        self.access, self.affine = access, affine(model)
        self.trouble, self.from_query, self.calls = trouble, from_query, calls
        self.sent, self.answered, self.shapes = 0, Counter(), set()

    def __call__(self, images):
        self.sent += len(images)
        self.shapes.add(images.shape[1:])
        # Row by row, so that the size of a batch cannot change the rounding.
        logits = (images.reshape(len(images), 1, -1) * self.affine[0]).sum(axis=2) + self.affine[1]
        answers = logits.argmax(axis=1) if self.access == "labels" else logits
        if self.trouble and self.sent > self.from_query and self.calls > 0:
            self.calls -= 1
            return self.trouble(answers)
        self.answered.update(image.tobytes() for image in images)
        return answers


def raises(error):
    def trouble(answers):
        raise error

    return trouble


def reviewed(service, **options):
    options = {"eps": (0.02, 0.04), "access": service.access, "queries": QUERIES, "fail_under": 0.1} | options
    return robust_cusp.review(service, TOY[1:], **options)


@pytest.fixture(scope="module", autouse=True)
def two_chunks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sharing._CHUNK_LIMITS, "cpu", (6, 10**6))
        yield


@pytest.fixture(scope="module")
def unbroken():
    """For each access, the result and the service."""
    services = {access: Service(access) for access in ("scores", "labels")}
    return {access: (reviewed(service), service) for access, service in services.items()}


TROUBLES = {
    "killed": raises(Killed()),
    "errors": raises(ConnectionError("429")),
    "exits": raises(SystemExit(0)),
    "-1": lambda answers: np.full_like(answers, -1),
    "NaN": lambda answers: np.full(answers.shape, np.nan),
    "zeros": np.zeros_like,
    "nothing": lambda answers: None,
}


@pytest.mark.parametrize("seed", range(3 * len(TROUBLES)))
def test_after_any_interruption_the_run_finishes_within_the_limit_with_the_same_figures(seed, unbroken, tmp_path):
    generator = np.random.default_rng(seed)
    trouble, access = list(TROUBLES)[seed % len(TROUBLES)], str(generator.choice(list(unbroken)))
    whole, plain = unbroken[access]
    # In the set-up, anywhere, and in the very last call.
    start, stop = ((0, 160), (160, plain.sent), (plain.sent - 1, plain.sent))[seed // len(TROUBLES)]
    first, second = Service(access, TROUBLES[trouble], generator.integers(start, stop)), Service(access)
    with pytest.raises((InputError, Killed)):
        reviewed(first, out=tmp_path / "run")
    resumed = reviewed(second, out=tmp_path / "run", batch_size=int(generator.integers(5, 50)))
    assert first.sent + second.sent <= LIMIT
    assert resumed.samples.equals(whole.samples) and resumed.verdict == whole.verdict
    if trouble in ("killed", "errors", "exits") and first.from_query > 160:
        assert first.sent + second.sent == resumed.record["models"][0]["queries"]
        # Only what shows that it is still the same service is asked again, and the last few answers if all alike.
        assert len(first.answered & second.answered) < 50


def test_repeating_a_run_too_early_loses_no_stored_answer(tmp_path):
    with pytest.raises(Killed):
        reviewed(first := Service("labels", raises(Killed()), 1000), out=tmp_path / "run")
    with pytest.raises(InputError, match="quota is spent"):
        reviewed(Service("labels", TROUBLES["zeros"]), out=tmp_path / "run")
    reviewed(last := Service("labels"), out=tmp_path / "run")
    assert len(first.answered & last.answered) < 50


def test_a_run_that_is_interrupted_again_and_again_still_finishes(tmp_path):
    sent = 0
    for _ in range(8):
        with pytest.raises(InputError, match="503"):
            reviewed(service := Service("scores", raises(OSError("503")), 200), out=tmp_path / "run")
        sent += service.sent
    result = reviewed(service := Service("scores"), out=tmp_path / "run")
    assert sent + service.sent == result.record["models"][0]["queries"] <= LIMIT


@pytest.mark.parametrize("from_query", [0, 3, 900])
def test_a_failed_call_is_tried_again_after_growing_pauses(from_query, unbroken, monkeypatch):
    pauses = []
    monkeypatch.setattr(meter, "PAUSES", (0.5, 1, 2, 4))
    monkeypatch.setattr(meter.time, "sleep", pauses.append)
    result = reviewed(service := Service("labels", raises(ConnectionError("429")), from_query, calls=3))
    assert pauses == [0.5, 1, 2] and result.samples.equals(unbroken["labels"][0].samples)
    assert unbroken["labels"][1].sent < service.sent == result.record["models"][0]["queries"] <= LIMIT


def test_an_error_in_the_first_call_is_not_blamed_on_the_images(unbroken):
    result = reviewed(Service("labels", raises(RuntimeError("busy")), calls=2))
    assert result.samples.equals(unbroken["labels"][0].samples) and not result.record["models"][0]["notes"]


def test_a_service_that_fails_every_tenth_call_stays_within_the_limit():
    service, calls = Service("scores"), Counter()

    def flaky(images):
        answers = service(images)
        calls["made"] += 1
        if calls["made"] % 10 == 0:
            raise TimeoutError
        return answers

    result = robust_cusp.review(flaky, TOY[1:], 0.04, access="scores", queries=QUERIES)
    assert service.sent <= LIMIT and len(result._sweep.evidence) > 0


@pytest.mark.parametrize("filler", ["-1", "zeros"])
@pytest.mark.parametrize(
    "options", [{"target": 1, "max_target_rate": 0.5, "fail_under": None}, {"norm": "spatial", "eps": 10}]
)
def test_a_spent_quota_gives_no_verdict_under_any_goal_or_threat(filler, options):
    with pytest.raises(InputError, match="quota is spent"):
        reviewed(Service("labels", TROUBLES[filler], 400), **options)


class Throttled(Service):
    """After the set-up, `fills` says which rows of the nth call get the filler."""

    def __init__(self, filler, fills, from_query=200):
        super().__init__("labels")
        self.filler, self.fills, self.start, self.made = filler, fills, from_query, 0

    def __call__(self, images):
        answers = super().__call__(images)
        if self.sent > self.start:
            answers[self.fills(self.made, len(images))] = self.filler
            self.made += 1
        return answers


@pytest.mark.parametrize("filler", [-1, 0])
def test_a_throttle_that_lets_only_small_calls_through_gives_no_verdict(filler):
    service = Throttled(filler, lambda call, size: slice(size if size > 2 else 0))
    with pytest.raises(InputError, match="quota is spent"):
        reviewed(service, target=1, max_target_rate=0.5, fail_under=None)


@pytest.mark.parametrize(("filler", "rows"), [(-1, slice(None)), (0, slice(None)), (-1, slice(3, 5))])
def test_one_call_of_fillers_among_the_clean_images_changes_no_figure(filler, rows, unbroken):
    whole, plain = unbroken["labels"]
    clean = TOY[1].numpy()

    class Hiccup(Service):
        def __call__(self, images):
            answers = super().__call__(images)
            if self.calls and np.array_equal(images, clean):
                answers[rows], self.calls = filler, 0
            return answers

    assert reviewed(service := Hiccup("labels")).samples.equals(whole.samples) and service.sent > plain.sent


def test_a_class_that_rejects_images_is_no_outage():
    service = Service("scores")

    def cautious(images):
        chances = softmax(service(images), axis=1)
        return np.where(chances.max(axis=1) > 0.6, chances.argmax(axis=1), -1)

    result = robust_cusp.sweep(cautious, TOY[1:], 0.04, access="labels", queries=QUERIES)
    assert (result.samples["prediction"] == -1).any() and "random-outputs" not in doubts(result)


def retrained():
    """It gives every clean image the same label as the toy."""
    model = linear(classes=3, count=12)[0]
    model[1].weight.data += 0.1 * torch.randn(3, 36, generator=torch.Generator().manual_seed(1))
    assert torch.equal(model(TOY[1]).argmax(dim=1), TOY[0](TOY[1]).argmax(dim=1))
    return model


def test_neither_stored_answers_nor_a_finished_run_serve_for_another_version(tmp_path):
    with pytest.raises(Killed):
        reviewed(Service("labels", raises(Killed()), 1000), out=tmp_path / "run")
    with pytest.raises(InputError, match="another model now, give a new --out"):
        reviewed(Service("labels", model=retrained()), out=tmp_path / "run")
    finished = reviewed(Service("labels"), out=tmp_path / "run")
    again = reviewed(service := Service("labels"), out=tmp_path / "run")
    assert again.summary.equals(finished.summary) and service.sent < 200
    with pytest.raises(InputError, match="decision boundary changed"):
        reviewed(Service("labels", model=retrained()), out=tmp_path / "run")


@pytest.mark.usefixtures("no_repairs", "short_random_search")
def test_doubt_about_another_model_does_not_cost_a_service_its_search():
    def stalls_when_attacked(images):
        is_clean = ((images * 255 - (images * 255).round()).abs().flatten(1).amax(dim=1) < 1e-3).view(-1, 1, 1, 1)
        return TOY[0](images.where(is_clean, torch.cat([images[:, :, :1].detach(), images[:, :, 1:]], dim=2)))

    alone = robust_cusp.sweep(Service("scores"), TOY[1:], 0.06, queries=QUERIES)
    models = {"service": (service := Service("scores")), "module": Apply(stalls_when_attacked)}
    both = robust_cusp.sweep(models, TOY[1:], 0.06, queries=QUERIES, effort="quick")
    found = both.samples.query("model == 'service' and broken_by in ('square', 'boundary-walk')")
    assert doubts(both, 1) and service.sent <= LIMIT
    assert len(found) >= (alone.samples["broken_by"].isin(["square", "boundary-walk"])).sum() - 1 > 2


CLIENT = """
import os, torch
from pathlib import Path

def predict(images):
    weight, bias = WEIGHTS
    with open("sent", "a") as file:
        file.write("." * len(images))
    if Path("stop").exists() and Path("sent").stat().st_size > int(Path("stop").read_text()):
        os.kill(os.getpid(), {signal})
    return (images.reshape(len(images), 1, -1) * weight).sum(axis=2) + bias

def connect():
    global WEIGHTS
    WEIGHTS = [value.numpy() for value in torch.load("net.pt").values()]
    return predict
"""


@pytest.mark.skipif(os.name == "nt", reason="It needs signals")
def test_a_suite_that_is_cancelled_in_its_second_threat_goes_on(cli, launcher, tmp_path, monkeypatch):
    _, options = write_user_files(tmp_path, classes=3, count=12)
    Path("client.py").write_text(CLIENT.format(signal=int(signal.SIGTERM)))
    Path("suite.toml").write_text('[[threats]]\neps = 0.02\n[[threats]]\nnorm = "l2"\neps = 0.1\n')
    words = ["review", "--model", "client.py:connect", *options[4:], "--access", "scores", "--queries", QUERIES]
    words += ["--config", "suite.toml", "--out"]
    monkeypatch.setitem(sharing._CHUNK_LIMITS, "cpu", (20, 10**6))  # as in the launched process
    status = cli(*words, "whole")[0]
    Path("sent").unlink()
    Path("stop").write_text(str(LIMIT + 1000))
    assert launcher.start(*words, "run")()[0] == -signal.SIGTERM
    Path("stop").unlink()
    assert cli(*words, "run")[0] == status != 2 and Path("sent").stat().st_size <= 2 * LIMIT
    assert Path("run/summary.csv").read_text() == Path("whole/summary.csv").read_text()


def test_a_suite_does_not_join_the_threats_of_two_versions(cli, tmp_path):
    _, options = write_user_files(tmp_path, classes=3, count=12)
    down = "    if Path('run/1-linf/run.json').exists() and Path('down').exists():\n        raise OSError\n"
    Path("client.py").write_text(CLIENT.format(signal=0).replace("    return (images", down + "    return (images"))
    Path("suite.toml").write_text('[[threats]]\neps = 0.02\n[[threats]]\nnorm = "l2"\neps = 0.1\n')
    words = ["review", "--model", "client.py:connect", *options[4:], "--queries", 60, "--config", "suite.toml"]
    Path("down").touch()
    assert "with --out run to go on" in cli(*words, "--out", "run")[1]
    Path("down").unlink()
    torch.save(retrained().state_dict(), "net.pt")
    status, printed = cli(*words, "--out", "run")
    assert status == 2 and "changed since then" in printed


def test_a_limit_too_small_to_test_for_a_memory_cannot_pass():
    data = TOY[1][:3], TOY[2][:3]
    result = robust_cusp.sweep(Remembering(Service("labels")), data, 0.06, access="labels", queries=175, fail_under=0.1)
    assert "memory" in check_of(result, "queries-ran-out")["seen"] and result.verdict == "inconclusive"


def test_a_log_that_was_cut_in_the_middle_of_an_entry_keeps_the_rest(tmp_path):
    for content in (b"one", b"two", b"three"):
        append_entry(tmp_path / "log", content)
    os.truncate(tmp_path / "log", (tmp_path / "log").stat().st_size - 2)
    assert read_entries(tmp_path / "log") == [b"one", b"two"]
    append_entry(tmp_path / "log", b"four")
    assert read_entries(tmp_path / "log") == [b"one", b"two", b"four"]


class Remembering:
    """Gives the stored answer for an image within `radius` of an earlier one."""

    def __init__(self, answer, norm=np.inf, radius=0.07, pick="nearest", keeps_all=False, room=100):
        self.answer, self.norm, self.radius, self.pick = answer, norm, radius, pick
        self.keeps_all, self.room, self.seen, self.answers = keeps_all, room, np.empty((0, 36), "f4"), []

    def __call__(self, images):
        return [self.one(image) for image in images]

    def one(self, image):
        gaps = np.linalg.norm(self.seen - image.ravel(), self.norm, axis=1)
        near = np.flatnonzero(gaps < self.radius)
        if len(near):
            answer = self.answers[{"nearest": gaps.argmin(), "first": near[0], "last": near[-1]}[self.pick]]
        else:
            answer = self.answer(image[None])[0]
        if (self.keeps_all or not len(near)) and len(self.seen) < self.room:
            self.seen = np.vstack([self.seen, image.ravel()])
            self.answers.append(answer)
        return answer


MEMORIES = {
    "nearest": {},
    "first, under L2": {"pick": "first", "norm": 2, "radius": 0.25},
    "nearest of all": {"keeps_all": True, "room": 300},
    "last of all, under L1": {"pick": "last", "keeps_all": True, "room": 300, "norm": 1, "radius": 1.5},
}


@pytest.mark.parametrize("access", ["scores", "labels"])
@pytest.mark.parametrize("memory", MEMORIES)
def test_a_service_with_a_memory_cannot_pass(memory, access):
    service = Remembering(Service(access), **MEMORIES[memory])
    result = robust_cusp.sweep(service, TOY[1:], 0.06, access=access, queries=60, fail_under=0.1)
    assert "remembers" in result.record["gates"][0]["reasons"] and result.verdict == "inconclusive"


def test_scores_from_a_cache_of_coarse_hashes_cannot_pass():
    service, cache = Service("scores"), {}

    def cached(images):
        keys = [(image.reshape(4, -1).mean(axis=1) * 8).round().tobytes() for image in images]
        return [cache.setdefault(key, answer) for key, answer in zip(keys, service(images), strict=True)]

    options = {"access": "scores", "queries": 60, "min_clean_accuracy": 0}
    assert "remembers" in doubts(robust_cusp.sweep(cached, TOY[1:], 0.01, **options))


@pytest.mark.usefixtures("short_random_search")
def test_a_module_with_a_memory_cannot_pass():
    memory = Remembering(Service("scores"))
    module = Apply(lambda images: torch.tensor(np.array(memory(images.detach().numpy())), dtype=torch.float32))
    result = robust_cusp.sweep(module, TOY[1:], 0.06, attacks="worst-case", effort="quick", fail_under=0.1)
    assert "remembers" in result.record["gates"][0]["reasons"]


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(
    "change",
    [lambda x: x, lambda x: (x * 255).round() / 255, lambda x: x.flatten(2).sort().values.view_as(x)],
    ids=["plain", "8 bits", "blind to position"],
)
def test_a_model_without_a_memory_is_not_said_to_have_one(change, seed):
    network, images, _ = small_cnn(seed)
    images = torch.rand_like(images) ** torch.linspace(0.3, 3, len(images)).view(-1, 1, 1, 1)
    model = nn.Sequential(Apply(change), network)
    network[3].bias.data -= model(images).mean(dim=0).detach()
    answers = model(images).argmax(dim=1)
    pair = images[[0, int((answers != answers[0]).nonzero()[-1])]]
    crossings = find_crossings(Model.of(model, torch.device("cpu")), pair)
    assert crossings.check(trusts_scores=True).seen is None


@pytest.mark.parametrize(("queries", "why"), [(30, "hardly begun"), (150, "still gaining fast"), (800, None)])
def test_a_limit_that_cuts_the_search_short_is_a_doubt(queries, why):
    toy = linear(classes=3, count=40, shape=(1, 12, 12))
    service = Service("scores", model=toy[0])
    result = robust_cusp.sweep(service, toy[1:], 0.04, access="scores", queries=queries, fail_under=0.01)
    missed = right(result, "worst-case", 0.04).sum() - survives(*toy, 0.04).sum()
    if why:
        assert why in check_of(result, "queries-ran-out")["seen"] and result.verdict == "inconclusive" and missed > 0
    else:
        assert result.passed and missed <= 3


NAMES = ["Cat", "dog", "sea lion"]


@pytest.mark.parametrize(
    "spelt",
    [np.array, lambda names: [name.upper() for name in names], lambda names: [[name.encode()] for name in names]],
)
def test_class_names_give_the_result_of_their_numbers(spelt, unbroken):
    service = Service("labels")
    result = robust_cusp.review(
        lambda images: spelt([NAMES[label] for label in service(images)]),
        TOY[1:],
        (0.02, 0.04),
        classes=NAMES,
        access="labels",
        queries=QUERIES,
    )
    assert result.samples.equals(unbroken["labels"][0].samples) and len(service.shapes) == 1


def test_another_word_for_a_class_is_refused_since_that_class_could_never_be_reached():
    service, words = Service("labels"), ["Cat", "hound", "sea lion"]
    with pytest.raises(InputError, match=r"answers with 'hound'.*never with 'dog'"):
        robust_cusp.sweep(lambda x: [words[k] for k in service(x)], TOY[1:], 0.1, classes=NAMES, target="dog")


@pytest.mark.parametrize("from_query", [0, 500])
@pytest.mark.parametrize(
    "trouble",
    [lambda rows: rows[:, :0], lambda rows: [], lambda rows: [*rows[1:].tolist(), []], lambda rows: [{}] * len(rows)],
    ids=["empty rows", "no rows", "one empty row", "dicts"],
)
def test_an_answer_that_cannot_be_read_is_refused_and_no_other_images_are_tried(trouble, from_query):
    with pytest.raises(InputError, match=r"a row for each|no table of numbers"):
        reviewed(service := Service("scores", trouble, from_query))
    assert len(service.shapes) == 1
