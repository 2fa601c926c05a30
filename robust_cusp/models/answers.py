"""What an attacker may have of a model, and what a model may answer."""

from typing import Literal, get_args

Access = Literal["weights", "scores", "labels"]
ACCESSES: tuple[Access, ...] = get_args(Access)
"""From the most to the least."""
NO_ANSWER = -1
"""The prediction for an image on which the model returns NaN, or a label that is none of the data's."""
