"""Models that give only scores or labels, against the closed form."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import cycle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from pretend_gpu import pretend_gpu
from scipy.special import softmax
from torch import nn
from toys import Apply, affine, doubts, linear, right, survives, worst_lead, write_user_files

import robust_cusp
from robust_cusp import InputError

pytestmark = pytest.mark.usefixtures("short_adaptive")
EPS = {"linf": (0.03, 0.06), "l2": (0.15, 0.3)}
ANSWERS = {
    "labels": lambda logits: logits.argmax(axis=1).tolist(),
    "logits": lambda logits: logits,
    "two decimals": lambda logits: softmax(5 * logits, axis=1).round(2),
    "top two": lambda logits: np.where(logits >= np.sort(logits)[:, -2:-1], softmax(logits, axis=1), np.nan),
}


class Counted:
    def __init__(self, model, answer="labels", fails_after=np.inf):
        self.affine, self.answer, self.fails_after, self.queries = affine(model), ANSWERS[answer], fails_after, 0

    def __call__(self, images):
        assert isinstance(images, np.ndarray) and images.dtype == np.float32 and 0 <= images.min() <= images.max() <= 1
        self.queries += len(images)
        if self.queries > self.fails_after:
            raise TimeoutError("timed out")
        return self.answer(images.reshape(len(images), -1) @ self.affine[0].T + self.affine[1])


@pytest.mark.parametrize(("answer", "norm"), [*zip(ANSWERS, cycle(EPS)), ("labels", "l2")])
def test_the_search_comes_close_to_the_closed_form_within_its_limit(answer, norm):
    toy = linear(classes=3, count=30)
    service = Counted(toy[0], answer)
    result = robust_cusp.sweep(service, toy[1:], EPS[norm], norm=norm, queries=2000)
    assert 50_000 < service.queries == result.record["models"][0]["queries"] <= 60_000
    for eps in EPS[norm]:
        standing, lead = right(result, "worst-case", eps), worst_lead(*toy, eps, norm)
        # Only the last twentieth of what an attack can gain is beyond so few queries.
        breakable = lead > (lead - worst_lead(*toy, 0)) / 20
        assert standing[lead < -0.01].all() and not standing[breakable].any() and breakable.sum() > 5
    assert result.verdict == "inconclusive" and doubts(result) == {"undeclared-access"}


@pytest.mark.parametrize("queries", [10, 25, 100])
@pytest.mark.parametrize("count", [2, 20])
def test_the_limit_covers_everything_that_a_review_of_two_models_sends(queries, count):
    model, images, labels = linear(classes=3, count=count)
    services = {"labels": Counted(model), "scores": Counted(model, "logits")}
    robust_cusp.review(services, (images, labels), "0.03:0.3", queries=queries)
    assert all(count < service.queries <= queries * count for service in services.values())


def test_a_declared_access_can_pass_and_sees_nothing_more_of_a_module():
    model, images, labels = linear(classes=3, count=20)
    options = {"access": "labels", "queries": 200, "fail_under": 0.1}
    results = [robust_cusp.sweep(one, (images, labels), 0.03, **options) for one in (model, Counted(model))]
    assert results[0].samples.equals(results[1].samples) and results[0].passed
    assert results[0].record["passes"]["backward"] == 0
    assert "within 200 queries" in repr(results[0]).splitlines()[0] and "weights would do far more" in repr(results[0])


@pytest.mark.usefixtures("short_random_search", "unrendered_figures")
def test_a_service_and_a_module_share_a_page(tmp_path):
    model, *data = linear(classes=3, count=10)
    models = {"module": model, "service": Counted(model, "logits")}
    robust_cusp.review(models, data, 0.05, queries=30, effort="quick", out=tmp_path / "run")
    assert (tmp_path / "run" / "figures" / "roc.png").exists()


def test_a_service_that_never_changes_its_answer_cannot_pass():
    images, labels = linear(classes=2, count=10)[1], torch.zeros(10)
    result = robust_cusp.sweep(lambda x: np.zeros(len(x), int), (images, labels), 0.3, access="labels", queries=200)
    assert doubts(result) == {"no-start"} and result.verdict == "inconclusive"


@pytest.mark.parametrize(
    "surrogate", [lambda model: model, lambda model: nn.Sequential(Apply(torch.Tensor.detach), model)]
)
def test_a_surrogate_gives_the_closed_form_in_a_few_queries(surrogate):
    toy = linear(count=30)
    result = robust_cusp.review(Counted(toy[0]), toy[1:], "8/255,16/255", queries=30, surrogate=surrogate(toy[0]))
    for attack in ("worst-case", "worst-case-8bit"):
        for eps in (8 / 255, 16 / 255):
            assert right(result, attack, eps).tolist() == survives(*toy, eps).tolist()


def test_a_surrogate_also_serves_a_module_without_gradients():
    toy = linear(count=30)
    service = Counted(toy[0])
    opaque = Apply(lambda images: torch.tensor(service(images.detach().numpy())))
    result = robust_cusp.sweep(opaque, toy[1:], 0.06, attacks="worst-case", effort="quick", surrogate=toy[0])
    assert right(result, "worst-case", 0.06).tolist() == survives(*toy, 0.06).tolist() and result.verdict == "ungated"


@pytest.mark.usefixtures("no_figures")
def test_a_failing_service_stops_the_run_and_no_answer_is_asked_for_again(tmp_path):
    model, images, labels = linear(classes=3, count=20)
    options = {"data": (images, labels), "eps": EPS["linf"], "queries": 500, "out": tmp_path / "run"}
    with pytest.raises(InputError, match=r"timed out.*with --out .*run to go on"):
        robust_cusp.sweep(first := Counted(model, fails_after=7000), **options)
    resumed = robust_cusp.sweep(second := Counted(model), **options)
    assert second.queries > 2000 and first.queries + second.queries == resumed.record["models"][0]["queries"] <= 10_000
    assert resumed.summary.equals(robust_cusp.sweep(Counted(model), **options | {"out": None}).summary)


@pytest.mark.usefixtures("short_random_search")
def test_a_review_with_the_weights_can_show_what_an_outsider_does():
    toy = linear(classes=3, count=20)
    with pretend_gpu("cuda:0") as gpu:
        result = robust_cusp.review(toy[0], toy[1:], 0.06, effort="quick", queries=200, device="cuda:0")
    assert gpu.errors == [] and result.verdict == "ungated" and "queries" in result.figures()
    for attack, curve in result.tables["queries"].groupby("attack"):
        assert (
            curve["queries"].tolist() == [1, 2, 5, 10, 20, 50, 100, 200] and curve["accuracy"].is_monotonic_decreasing
        )
        ends = curve["accuracy"].iloc[[0, -1]].tolist()
        assert ends == [survives(*toy, 0).mean(), right(result, attack, 0.06).mean()] and ends[1] < ends[0]
    assert set(result.tables["queries"]["attack"]) == {"scores-only", "labels-only"}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"access": "weights"}, "no access to its weights"),
        ({"access": "scores"}, "only labels"),
        ({"attacks": "pgd"}, "Leave pgd out"),
        ({"max_undetected": 0.5}, "needs the weights"),
        ({"queries": 0}, "whole number"),
        ({"surrogate": linear(seed=1)[0]}, "same classes"),
        ({"surrogate": len}, "no gradients"),
        ({"model": lambda images: ["cat"] * len(images)}, "answers with 'cat'.*--classes"),
        ({"model": lambda images: [{"label": 1}] * len(images)}, "no table of numbers"),
        ({"model": lambda images: linear()[0](images)}, "torch.nn.Module"),
        ({"model": lambda images: np.zeros((7, 3))}, "a row for each"),
    ],
)
def test_what_cannot_work_is_refused(options, cause):
    model, images, labels = linear()
    with pytest.raises(InputError, match=cause):
        robust_cusp.sweep(**{"model": Counted(model), "data": (images, labels), "eps": 0.1} | options)


@pytest.mark.usefixtures("no_pdf")
def test_the_documented_client_reviews_a_service(cli, tmp_path, monkeypatch):
    toy, options = write_user_files(tmp_path, classes=3, count=20)
    service = Counted(toy[0])

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            images = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["instances"]
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"predictions": service(np.array(images, np.float32))}).encode())

        def log_message(self, *_):
            pass

    page = (Path(__file__).parents[1] / "docs" / "black-box.md").read_text()
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        client = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
        Path("client.py").write_text(client.replace("localhost:8080", f"127.0.0.1:{server.server_port}"))
        words = ["--eps", "16/255", "--access", "labels", "--queries", 400, "--fail-under", 0.05, "--out", "run"]
        status, printed = cli("review", "--model", "client.py:connect", *options[4:], *words)
        server.shutdown()
    assert status == 0 and "at most 8,000 queries" in printed and service.queries <= 8000, printed
    accuracy = pd.read_csv("run/summary.csv").set_index("attack")["accuracy"]
    assert (
        accuracy["worst-case"]
        == accuracy["worst-case-8bit"]
        == pytest.approx(survives(*toy, 16 / 255).mean(), abs=0.051)
    )
    assert "sees only its labels" in Path("run/report.html").read_text() and Path("run/figures/queries.png").exists()
    assert len(pd.read_csv("run/evidence/index.csv")) > 3 and cli("report", "run")[0] == 0


def test_labels_that_are_random_near_the_boundary_cannot_pass():
    (model, images, labels), noise = linear(classes=3, count=30), np.random.default_rng(0)
    service = Counted(model)
    options = {"access": "labels", "queries": 300, "min_clean_accuracy": 0}
    result = robust_cusp.sweep(
        lambda x: service(noise.normal(x, 0.03).clip(0, 1).astype("f4")), (images, labels), 0.06, **options
    )
    assert doubts(result) == {"random-outputs"}


def test_a_probability_of_just_0_or_1_is_still_a_score():
    toy = linear(classes=2, count=20)
    service = Counted(toy[0], "logits")
    result = robust_cusp.sweep(
        lambda x: softmax(20 * service(x), axis=1)[:, 1].round(2).squeeze(), toy[1:], 0.06, access="scores", queries=500
    )
    assert result.verdict == "ungated" and right(result, "worst-case", 0.06).tolist() == survives(*toy, 0.06).tolist()
