"""Does uncertainty follow the damage done to an image?"""

from collections import defaultdict

import numpy as np
import pandas as pd
import torch
from scipy import stats

from robust_cusp.attacks.judge import Judge
from robust_cusp.data.damage import CORRUPTIONS, corrupt
from robust_cusp.data.split import Split
from robust_cusp.evaluation.metrics import auroc
from robust_cusp.evaluation.results import Study
from robust_cusp.studies.setup import Setup, over_seeds

SCORES = {"baseline": ("max-softmax", "geometrical"), "cusp": ("cusp-mse", "cusp-bce"), "dirichlet": ("dirichlet-tcp",)}
DEFAULT_SAMPLES = 2000


def run(setup: Setup) -> Study:
    test, levels, following = setup.test, [], []
    gallery = {
        f"{kind}/images": np.concatenate([corrupt(test[:1].images(), kind, level, seed=0) for level in amounts])
        for kind, amounts in CORRUPTIONS.items()
    }
    for seed in setup.seeds:
        for scorer in setup.scorers(seed):
            names = (*SCORES[scorer.method], *["max-softmax", "entropy"] * bool(setup.given))
            judge = Judge(scorer.catalogue.model, scorer.scores(*names))
            for kind, amounts in CORRUPTIONS.items():
                right, scores = _under_damage(judge, scorer.test, kind)
                for name, values in scores.items():
                    key = {
                        "seed": seed,
                        "model": scorer.name,
                        "score": (scorer.prefix or "") + name,
                        "corruption": kind,
                    }
                    levels += [
                        key | {"level": level, "accuracy": right[step].mean(), "auroc": auroc(values[step], values[0])}
                        for step, level in enumerate(amounts)
                    ]
                    following.append(key | {"rank_correlation": _mean_rank_correlation(values)})
                if scorer.method == "cusp" and seed == setup.seeds[0] and scorer.test.shape == test.shape:
                    strip = torch.from_numpy(gallery[f"{kind}/images"]).to(setup.runtime.device)
                    drawn = judge.model.judged(strip, lambda output: torch.as_tensor(output.surrogate).sigmoid())
                    gallery[f"{kind}/surrogates"] = torch.cat(drawn).cpu().numpy()
    keys, by_seed = ["model", "score", "corruption"], pd.DataFrame(following)
    tables = {
        "following": over_seeds(by_seed, keys),
        "following_by_seed": by_seed,
        "levels": over_seeds(pd.DataFrame(levels), [*keys, "level"]),
    }
    return Study(setup.record(), tables, gallery)


def _under_damage(judge: Judge, test: Split, kind: str) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Whether each image is right, and its scores, as (levels, images)."""
    device, columns = judge.model.device, defaultdict(list)
    for number, part in enumerate(test.chunks()):
        images, labels = part.images(), torch.from_numpy(part.labels).to(device)
        judgements = [
            judge.read(torch.from_numpy(corrupt(images, kind, level, number)).to(device), labels)
            for level in CORRUPTIONS[kind]
        ]
        columns["right"].append(torch.stack([~judgement.wrong for judgement in judgements]))
        for name in judge.scores:
            columns[name].append(torch.stack([judgement.scores[name] for judgement in judgements]))
    joined = {name: torch.cat(parts, dim=1).cpu().numpy() for name, parts in columns.items()}
    return joined.pop("right"), joined


def _mean_rank_correlation(values: np.ndarray) -> float:
    """Spearman's correlation between level and score for each image, averaged; a constant score counts as 0."""
    ranks = stats.rankdata(values, axis=0) - (len(values) + 1) / 2
    steps = np.arange(len(values)) - (len(values) - 1) / 2
    return float((steps @ ranks / (np.linalg.norm(steps) * np.linalg.norm(ranks, axis=0).clip(1e-12))).mean())
