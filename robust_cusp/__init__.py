"""How far does an image classifier's accuracy fall under attack, and does its uncertainty give the attack away?"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.6.0"

# Imported on first use, so that the command line answers before torch has loaded.
_EXPORTS = {
    "api.result": ("Result",),
    "api.sweeps": ("load_model", "review", "sweep"),
    "api.tensors": ("attack",),
    "errors": ("InputError",),
    "models.networks.heads": ("ConfidenceNetwork", "CuspHead", "dirichlet_output"),
    "models.output": ("Output",),
    "models.networks.patterns": ("make_patterns",),
    "training.losses": ("confidence_loss", "cusp_loss", "dirichlet_loss"),
}
__all__ = [
    "ConfidenceNetwork", "CuspHead", "InputError", "Output", "Result", "attack", "confidence_loss", "cusp_loss",
    "dirichlet_loss", "dirichlet_output", "load_model", "make_patterns", "review", "sweep",
]  # fmt: skip

if TYPE_CHECKING:
    from robust_cusp.api.result import Result
    from robust_cusp.api.sweeps import load_model, review, sweep
    from robust_cusp.api.tensors import attack
    from robust_cusp.errors import InputError
    from robust_cusp.models.networks.heads import ConfidenceNetwork, CuspHead, dirichlet_output
    from robust_cusp.models.networks.patterns import make_patterns
    from robust_cusp.models.output import Output
    from robust_cusp.training.losses import confidence_loss, cusp_loss, dirichlet_loss
else:

    def __getattr__(name: str) -> Any:
        for module, names in _EXPORTS.items():
            if name in names:
                return getattr(import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
