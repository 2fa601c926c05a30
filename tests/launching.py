"""The command line in processes of its own, which can be killed.

The imports take longer than a small run, so most processes are forked from one server that has made them already.
"""

import multiprocessing
import os
import runpy
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from multiprocessing import forkserver
from pathlib import Path

import torch

DRIVER = Path(__file__).with_name("driver.py")
_PRELOADED = ["robust_cusp.api.hardening", "robust_cusp.api.sweeps", "robust_cusp.cli.app", "torch._dynamo", "pytest"]
_TIMEOUT = 300


class Launcher:
    """Starts `driver.py` in one folder. Each method returns a function that waits for the end, and gives the exit
    status, the work that was logged, and all that was printed."""

    def __init__(self, folder):
        self.folder = folder

    def start(self, *arguments, fresh=False, **environment):
        """Only a `fresh` process is a real launch, with its own imports and its own order of sets."""
        return self._python([DRIVER, *arguments], fresh, environment)

    def torchrun(self, *arguments, fresh=False):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
        options += [] if fresh else ["--start-method=fork", "--run-path"]
        environment = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
        return self._python(["-m", "torch.distributed.run", *options, DRIVER, *arguments], fresh, environment)

    def _python(self, words, fresh, environment):
        words = list(map(str, words))
        environment = os.environ | {"OMP_NUM_THREADS": "1"} | {name: str(value) for name, value in environment.items()}
        handle, log = tempfile.mkstemp(".log", dir=self.folder)
        if fresh:
            process = subprocess.Popen(
                [sys.executable, *words], cwd=self.folder, env=environment, stdout=handle, stderr=handle
            )
        else:
            process = multiprocessing.get_context("forkserver").Process(
                target=_as_python_would, args=(words, self.folder, environment, log)
            )
            process.start()
        os.close(handle)

        def finish():
            try:
                status = process.wait(_TIMEOUT) if fresh else process.join(_TIMEOUT) or process.exitcode
            finally:
                process.kill()
            printed = Path(log).read_text(encoding="utf-8")
            assert status is not None, printed
            return status, [line[4:] for line in printed.splitlines() if line.startswith("DID ")], printed

        return finish


def _as_python_would(words, folder, environment, log):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    handle = os.open(log, os.O_WRONLY | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(handle, stream)
    torch.set_num_threads(1)
    if words[0] == "-m":
        sys.argv = words[1:]
        runpy.run_module(words[1], run_name="__main__")
    else:
        sys.argv = words
        runpy.run_path(words[0], run_name="__main__")


@contextmanager
def fork_server():
    forkserver.set_forkserver_preload(_PRELOADED)
    yield
    forkserver._forkserver._stop()  # else it outlives pytest, and `time` leaves out all that it ran
