import gc
import sys
from functools import partial

import pytest
from jinja2 import Environment, FileSystemBytecodeCache
from launching import Launcher, fork_server
from shortcuts import shorten_adaptive, shorten_random_search

import robust_cusp.api.sweeps  # noqa: F401 (before `no_figures` can replace a name that it imports)
from robust_cusp.cli.app import main
from robust_cusp.models.queries import meter
from robust_cusp.report.style import CaptionedFigure
from robust_cusp.scores.fitting import fit_small

gc.set_threshold(100_000)


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks through all that the libraries hold


@pytest.fixture(autouse=True, scope="session")
def private_cache_and_cpu(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ROBUST_CUSP_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("ROBUST_CUSP_DEVICE", "cpu")  # tests that want another device ask for it
        yield


@pytest.fixture(autouse=True, scope="session")
def templates_compiled_once(tmp_path_factory):
    cache = FileSystemBytecodeCache(str(tmp_path_factory.mktemp("templates")))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("robust_cusp.report.page.Environment", partial(Environment, bytecode_cache=cache))
        yield


@pytest.fixture(autouse=True)
def no_pauses_between_tries(monkeypatch):
    monkeypatch.setattr(meter, "PAUSES", (0,) * len(meter.PAUSES))


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    """Run the command line in this process, in an empty folder. Returns its exit status and all that it printed."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["robust-cusp", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code, "".join(capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def forking():
    with fork_server():
        yield


@pytest.fixture
def launcher(forking, tmp_path):
    """Run the command line in other processes, in an empty folder."""
    return Launcher(tmp_path)


@pytest.fixture
def no_figures(monkeypatch):
    """Drawing takes most of a small run's time; the tests of reports keep it."""
    monkeypatch.setattr("robust_cusp.report.page.draw_figures", lambda result: {})


@pytest.fixture
def no_pdf(monkeypatch):
    """Figures are rendered as PNG alone. Embedding fonts in a PDF takes longer than all the rest."""
    encoded = CaptionedFigure.encoded
    monkeypatch.setattr(CaptionedFigure, "encoded", lambda self, kind: b"" if kind == "pdf" else encoded(self, kind))


@pytest.fixture
def unrendered_figures(monkeypatch):
    """Figures are built and captioned, but their files are empty. For kinds of figure that another test renders."""
    monkeypatch.setattr(CaptionedFigure, "encoded", lambda self, kind: b"")


@pytest.fixture
def short_fits(monkeypatch):
    """The small networks behind learned scores get 20 steps. Not for tests of how good those scores are."""
    monkeypatch.setattr(fit_small, "__defaults__", (20, *fit_small.__defaults__[1:]))


@pytest.fixture
def short_random_search(monkeypatch):
    shorten_random_search(monkeypatch)


@pytest.fixture
def short_adaptive(monkeypatch):
    shorten_adaptive(monkeypatch)


@pytest.fixture
def no_repairs(monkeypatch):
    """For the checks and gradient-free attacks that must hold wherever no repair is found."""
    monkeypatch.setattr("robust_cusp.attacks.checks.race._candidates", lambda *_: [])
    monkeypatch.setattr("robust_cusp.attacks.checks.probe.repaired_score", lambda *_: None)
