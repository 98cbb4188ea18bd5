"""Neural-network force fields trained by an extended Kalman filter."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nnff.active_learning.api import learn
    from nnff.active_learning.on_the_fly import OnTheFlyCalculator
    from nnff.calculator import Calculator
    from nnff.errors import ExtrapolationWarning, InputError
    from nnff.evaluation.evaluate import evaluate
    from nnff.evaluation.predict import predict
    from nnff.model import Model, load
    from nnff.optimizers.blocks import plan_blocks
    from nnff.optimizers.bpm import BPM
    from nnff.training.api import train
    from nnff.uncertainty.selection import select
    from nnff.validation.validate import validate

__all__ = [
    "BPM",
    "Calculator",
    "ExtrapolationWarning",
    "InputError",
    "Model",
    "OnTheFlyCalculator",
    "evaluate",
    "learn",
    "load",
    "plan_blocks",
    "predict",
    "select",
    "train",
    "validate",
]

# Names are imported on first use, so that `nnff --help` does not import torch.
_MODULES_BY_NAME = {
    "BPM": "optimizers.bpm",
    "Calculator": "calculator",
    "ExtrapolationWarning": "errors",
    "InputError": "errors",
    "Model": "model",
    "OnTheFlyCalculator": "active_learning.on_the_fly",
    "evaluate": "evaluation.evaluate",
    "learn": "active_learning.api",
    "load": "model",
    "plan_blocks": "optimizers.blocks",
    "predict": "evaluation.predict",
    "select": "uncertainty.selection",
    "train": "training.api",
    "validate": "validation.validate",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES_BY_NAME:
        raise AttributeError(f"module 'nnff' has no attribute {name!r}")
    return getattr(import_module(f"nnff.{_MODULES_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return __all__
