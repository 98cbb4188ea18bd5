"""Back-propagation with nonlinear momentum and heating (Wang and Zheng)."""

import math
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any

import torch
from torch.optim.optimizer import Optimizer, ParamsT

from nnff.errors import InputError

MAX_MOMENTUM = 0.988  # the paper's bound on p; fixed points are unstable at p = 1


class BPM(Optimizer):
    """Gradient descent with a momentum term that vanishes for large steps.

    For each parameter, with Δw its previous step:

        Δw ← -lr · ∂E/∂w + p · g(Δw)                  g(x) = x · exp(-x^(2n))
        p  ← min(0.988, p · ln(e + heating · (1 - p)))

    The momentum p starts at `p0` and increases each step, unless `heating` is 0.
    The defaults are the paper's, for XOR. Other problems need a different `lr`, and
    g differs from classical momentum only for steps that approach 1.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.8,
        p0: float = 0.9,
        heating: float = 0.05,
        n: int = 2,
    ) -> None:
        super().__init__(params, {"lr": lr, "p0": p0, "heating": heating, "n": n})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Validate the hyperparameters of `param_group`, then add it."""
        _validate_hyperparameters(self.defaults | param_group)
        super().add_param_group(param_group)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient; return the closure's loss."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                state = self.state[parameter]  # its keys are stored in checkpoints
                if not state:
                    state["change"] = torch.zeros_like(parameter)
                    state["p"] = float(group["p0"])
                step, p = state["change"], state["p"]
                step.mul_(step.pow(2 * group["n"]).neg_().exp_()).mul_(p)
                step.add_(parameter.grad, alpha=-group["lr"])
                parameter.add_(step)
                next_p = p * math.log(math.e + group["heating"] * (1 - p))
                state["p"] = min(MAX_MOMENTUM, next_p)
        return loss


def _validate_hyperparameters(hyperparameters: dict[str, Any]) -> None:
    for name, limit in (("lr", math.inf), ("p0", 1.0), ("heating", math.inf)):
        value = hyperparameters[name]
        if not isinstance(value, Real) or not 0 <= float(value) < limit:
            raise InputError(
                f"BPM: {name} is {value!r}; expected a number in [0, {limit})."
            )
    n = hyperparameters["n"]
    if not isinstance(n, Integral) or int(n) < 1:
        raise InputError(f"BPM: n is {n!r}; expected a positive integer.")
