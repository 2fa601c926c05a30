"""Our two searches on a trained ReLU network, against the exact answers of a mixed-integer programme."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from toys import right

import robust_cusp
from robust_cusp.attacks.adaptive import search as adaptive
from robust_cusp.attacks.worst_case import search as worst_case

SOLVED = dict(np.load(Path(__file__).with_name("solved-network.npz")))
DATA = torch.from_numpy(SOLVED["images"]) / 255, torch.from_numpy(SOLVED["labels"])
EPS, THRESHOLD = float(SOLVED["eps"]), float(SOLVED["threshold"])


class Watched(nn.Module):
    def __init__(self):
        super().__init__()
        hidden = [nn.Flatten(), nn.Linear(49, 20), nn.ReLU(), nn.Linear(20, 20), nn.ReLU()]
        self.network, self.detector = nn.Sequential(*hidden, nn.Linear(20, 5)), nn.Linear(20, 1)
        self.load_state_dict({name: torch.from_numpy(SOLVED[name]) for name in self.state_dict()})

    def forward(self, images):
        features = self.network[:-1](images)
        return {"logits": self.network[-1](features), "alarm": self.detector(features)[:, 0]}


def missed_breaks():
    standing = right(robust_cusp.sweep(Watched(), DATA, EPS, attacks="worst-case"), "worst-case", EPS)
    assert standing[~SOLVED["breakable"]].all()
    return (standing & SOLVED["breakable"]).sum()


def missed_evasions():
    settings = {"score": lambda output: output.raw["alarm"], "threshold": THRESHOLD, "seed": 0}
    output = Watched()(robust_cusp.attack(Watched(), *DATA, EPS, "adaptive", **settings))
    evaded = ((output["logits"].argmax(dim=1) != DATA[1]) & (output["alarm"] <= THRESHOLD)).numpy()
    assert not evaded[~SOLVED["evadable"]].any()
    return (~evaded & SOLVED["evadable"]).sum()


@pytest.mark.parametrize(
    ("missed", "most", "search", "first_stages"),
    [(missed_breaks, 1, worst_case, 5), (missed_evasions, 25, adaptive, 5)],  # of 260 and 220
)
def test_the_search_finds_what_can_be_found_and_needs_its_later_stages(missed, most, search, first_stages, monkeypatch):
    assert missed() <= most
    stages = search.stages
    monkeypatch.setattr(search, "stages", lambda *given: stages(*given)[:first_stages])
    assert missed() > most
