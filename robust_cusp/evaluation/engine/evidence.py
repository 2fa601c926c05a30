"""Adversarial PNG files, offered only if they still fool the model after being written and read back."""

import io

import numpy as np
import torch
from PIL import Image

from robust_cusp.attacks.breaks import BreakRecord
from robust_cusp.attacks.judge import Judge
from robust_cusp.data.preprocessing import from_picture, to_picture


def verified_evidence(judge: Judge, breaks: BreakRecord, most: int) -> list[tuple[int, int, bytes]]:
    """Up to `most` broken images, each at its smallest epsilon, as its row, prediction and PNG file."""
    rows = ((breaks.level < len(breaks.grid)) & ~breaks.clean.wrong).nonzero()[:most, 0]
    if not len(rows) or breaks.clean.images.shape[1] > 4:
        return []
    files = []
    for image in breaks.best.images[rows].cpu().numpy():
        to_picture(image).save(buffer := io.BytesIO(), "PNG")
        files.append(buffer.getvalue())
    reloaded = torch.from_numpy(np.stack([from_picture(Image.open(io.BytesIO(file))) for file in files])).to(
        rows.device
    )
    judgement = judge.read(reloaded, breaks.labels[rows])
    sound = judgement.wrong & breaks.region(rows, breaks.level[rows]).contains(reloaded)
    return [
        (int(row), int(prediction), file)
        for row, prediction, file, is_sound in zip(rows, judgement.prediction, files, sound, strict=True)
        if is_sound
    ]
