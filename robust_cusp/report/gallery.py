"""Clean images beside their attacked versions."""

import numpy as np

from robust_cusp.evaluation.examples import EXAMPLES
from robust_cusp.evaluation.results import Sweep
from robust_cusp.report import style
from robust_cusp.report.fonts import HOUSE_FONT
from robust_cusp.report.style import CaptionedFigure
from robust_cusp.report.wording import eps_text


def gallery_figure(sweep: Sweep) -> CaptionedFigure:
    """Shows the first model that has surrogates, or else the first model."""
    numbers = range(len(sweep.models))
    number = next((number for number in numbers if f"{number}/clean/surrogates" in sweep.gallery), 0)
    record = sweep.record.models[number]
    shown = {attack: cell for attack, cell in sweep.gallery_of(number).items() if attack != EXAMPLES}
    clean, score = shown["clean"], record.own_score
    threshold = sweep.clean[record.name][f"{score}_threshold"].mean()
    cusp_parts = ["surrogate", "pattern"] if "surrogates" in clean else []
    layout = {attack: ["image", *["change"] * (attack != "clean"), *cusp_parts] for attack in shown}

    widths = [len(parts) for parts in layout.values()]
    count, side = len(clean["labels"]), 1.0 if cusp_parts else 1.6
    figure = style.Figure(figsize=(side * sum(widths) + 0.6, (side + 0.32) * count + 0.5), layout="constrained")
    groups = figure.subfigures(1, len(layout), width_ratios=widths, squeeze=False, wspace=0.04)[0]
    for group, (attack, parts) in zip(groups, layout.items(), strict=True):
        entry = shown[attack]
        norm = sweep.samples.loc[sweep.samples["attack"] == attack, "norm"].iloc[0]
        group.suptitle(
            "clean" if attack == "clean" else f"{attack}, {eps_text(norm, float(entry['eps']))}",
            fontweight="bold",
            fontfamily=HOUSE_FONT,
        )
        for row, panels in enumerate(group.subplots(count, len(parts), squeeze=False)):
            change = entry["images"][row].astype(np.float32) - clean["images"][row]
            pictures = {"image": entry["images"][row], "change": 0.5 + change / (2 * max(np.abs(change).max(), 1e-9))}
            pictures |= {part: entry[f"{part}s"][row] for part in cusp_parts}
            for axes, part in zip(panels, parts, strict=True):
                style.picture(axes, pictures[part], "RdBu_r" if part == "change" else "gray")
                if row == 0:
                    axes.set_title({"change": "perturbation", "pattern": "expected"}.get(part, part), fontsize=8)
            right, value = entry["predictions"][row] == entry["labels"][row], entry["scores"][row]
            answer = style.class_text(
                record.class_name(predicted := entry["predictions"][row]), predicted, 14 if cusp_parts else 22
            )
            label = f"{'✓' if right else '✗'} {answer}"
            if sweep.claims_detector(record.name):
                label += f"\nscore {value:.2g}{', alarm' if value > threshold else ''}"
            panels[0].set_xlabel(label, fontsize=7, color="#1a1a1a" if right else "#b3261e", labelpad=2)
    caption = f"{record.name}: the first images of different classes that it gets right. Perturbations are magnified."
    caption += f" The score is {score}." * sweep.claims_detector(record.name)
    if cusp_parts:
        caption += " The expected pattern is that of the predicted class; a surrogate that matches it raises no alarm."
    return CaptionedFigure(figure, "What the attacks look like", caption)
