"""What a model's answers show, in terms that need no torch."""

from typing import Literal

Access = Literal["weights", "scores"]
"""What an attacker has: gradients, or only the output."""
NO_ANSWER = -1
"""The prediction where a model returns NaN."""
