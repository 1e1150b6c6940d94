"""Adam for the weights, and gradient descent with momentum for scales and zero points."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_MOMENTUM = 0.9
_SQUARES_MOMENTUM, _EPSILON = 0.999, 1e-12


class Optimizer(torch.optim.Optimizer):
    """Both kinds of parameter keep `velocity = 0.9 * velocity + 0.1 * gradient`. A scale or zero
    point then moves by `-rate * velocity`, and a weight by that over its gradient's usual size."""

    def __init__(
        self, weights: Sequence[Tensor], rate: float, scales: Sequence[Tensor], scale_rate: float
    ) -> None:
        groups = [
            {"params": weights, "lr": rate, "adaptive": True},
            {"params": scales, "lr": scale_rate, "adaptive": False},
        ]
        super().__init__(groups, {})

    def step(self, closure: Callable[[], Tensor] | None = None) -> Tensor | None:
        loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                for parameter in group["params"]:
                    if parameter.grad is not None:
                        direction = _direction(
                            self.state[parameter], parameter.grad, group["adaptive"]
                        )
                        parameter.sub_(direction, alpha=group["lr"])
        return loss


def _direction(state: dict[str, Any], gradient: Tensor, adaptive: bool) -> Tensor:
    if not state:
        state.update(
            step=0, velocity=torch.zeros_like(gradient), squares=torch.zeros_like(gradient)
        )
    state["step"] += 1
    velocity = state["velocity"].lerp_(gradient, 1 - _MOMENTUM)
    if not adaptive:
        return velocity
    squares = state["squares"].lerp_(gradient.square(), 1 - _SQUARES_MOMENTUM)
    # Both averages start from zero, which these shares make up for.
    seen, squares_seen = (1 - decay ** state["step"] for decay in (_MOMENTUM, _SQUARES_MOMENTUM))
    return velocity / (squares / squares_seen).sqrt_().add_(_EPSILON).mul_(seen)
