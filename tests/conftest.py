import sys

import pytest
from launching import Launcher, fork_server

import robust_cusp.api.sweeps  # noqa: F401 (before `no_figures` can replace a name that it imports)
from robust_cusp.cli.app import main


@pytest.fixture(autouse=True, scope="session")
def private_cache_and_cpu(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ROBUST_CUSP_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("ROBUST_CUSP_DEVICE", "cpu")  # tests that want another device ask for it
        yield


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
def no_repairs(monkeypatch):
    """For the checks and gradient-free attacks that must hold wherever no repair is found."""
    monkeypatch.setattr("robust_cusp.attacks.checks.race._candidates", lambda *_: [])
    monkeypatch.setattr("robust_cusp.attacks.checks.probe.repaired_score", lambda *_: None)
