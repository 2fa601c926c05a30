"""Runs the command line without figures, logs each epoch and chunk, and sends itself SIGNAL before number DIE_AT.

The second of two processes has room to train on only 10 images at a time.
"""

import os
import signal
import sys

import numpy as np
import pytest
import torch
from shortcuts import shorten_adaptive, shorten_random_search

from robust_cusp.cli.app import main
from robust_cusp.evaluation import runs
from robust_cusp.evaluation.engine import chunk, sharing
from robust_cusp.report import page
from robust_cusp.training.loop import Trainer

left = int(os.environ.get("DIE_AT", -1))


def logged(owner, name):
    work = getattr(owner, name)

    def run(*arguments):
        global left
        if left == 0:
            os.kill(os.getpid(), int(os.environ["SIGNAL"]))
        left -= 1
        result = work(*arguments)
        sys.stdout.write(f"DID {name}\n")
        if name == "train_epoch":
            sys.stdout.write(f"WEIGHTS {sum(weight.double().sum().item() for weight in arguments[0].weights)}\n")
        sys.stdout.flush()
        return result

    setattr(owner, name, run)


def cramped(trainer, images, *rest, loss=Trainer._loss):
    if os.environ.get("RANK") == "1" and len(images) > 10:
        raise RuntimeError("out of memory")
    return loss(trainer, images, *rest)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs are born ignoring it
    # Forks that all drew the same numbers would hide a run's dependence on the global generators.
    torch.seed()
    np.random.seed()
    shorten_random_search(pytest.MonkeyPatch())
    shorten_adaptive(pytest.MonkeyPatch())
    page.draw_figures = lambda result: {}
    sharing._CHUNK_LIMITS["cpu"] = (20, 10**6)
    Trainer._loss = cramped
    logged(Trainer, "train_epoch")
    logged(chunk.ChunkSweep, "run")
    logged(runs.RunFolder, "finish")
    main()
