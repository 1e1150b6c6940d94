"""The `torch.nn.Module` that users train in loops of their own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import onnx_ir as ir
import torch
from torch import Tensor, nn

from rivloom.errors import Error
from rivloom.frontends.inputs import fits
from rivloom.quantizer.plan import Plan
from rivloom.quantizer.ports import Port
from rivloom.quantizer.training.expressions import tensor_of
from rivloom.quantizer.training.network import Network

if TYPE_CHECKING:
    from rivloom.quantizer.result import Quantized


class Trainable(nn.Module):
    """A quantized model that can be trained. `Quantized.trainable` makes one."""

    def __init__(
        self, network: Network, ports: Sequence[Port], finish: Callable[[ir.Model, Plan], Quantized]
    ) -> None:
        super().__init__()
        self._network, self._ports, self._finish = network, ports, finish

    def forward(self, *inputs: Tensor, **named: Tensor) -> Tensor | tuple[Tensor, ...]:
        """The model's output, or a tuple of them. Inputs go by position or by name.

        A mini-batch is several of the model's inputs joined along their first axis, or stacked
        along a new one. The outputs are then joined or stacked likewise.
        """
        ports = [port for port in self._ports if port.fixed is None]
        names = [port.name for port in ports]
        if len(inputs) > len(names) or set(named) != set(names[len(inputs) :]):
            raise Error(f"the model's inputs are {', '.join(map(repr, names))}. Give each once.")
        given = dict(zip(names, inputs, strict=False)) | named
        stacks = [
            _stack(torch.as_tensor(given[port.name]), port)
            if port.fixed is None
            else tensor_of(port.fixed)[None]
            for port in self._ports
        ]
        if len(counts := {len(stack) for stack in stacks} - {1}) > 1:
            raise Error(f"the inputs have different numbers of samples: {sorted(counts)}")
        outputs = self._network(stacks)
        if not any(_is_stacked(given[port.name], port) for port in ports):
            outputs = [each.flatten(0, min(each.ndim - 1, 1)) for each in outputs]
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def optimizer(self, learning_rate: float | None = None) -> torch.optim.Optimizer:
        """Adam for the weights, and momentum of 0.9 for the scales and zero points."""
        return self._network.optimizer(learning_rate)

    def quantized(self) -> Quantized:
        """The model as it is now, to save or to compile. Training may go on."""
        return self._finish(*self._network.outcome())


def _is_stacked(x: Tensor, port: Port) -> bool:
    return port.shape is not None and x.ndim == len(port.shape) + 1


def _stack(x: Tensor, port: Port) -> Tensor:
    """With an axis of samples in front. An open batch dimension just takes the batch's size."""
    shape, stack = port.shape, x if _is_stacked(x, port) else x[None]
    if shape and x.ndim == len(shape) and isinstance(shape[0], int) and len(x) % shape[0] == 0:
        stack = x.unflatten(0, (len(x) // shape[0], shape[0]))
    is_shaped = shape is None or fits(stack.shape[1:], shape)
    if not is_shaped or not len(stack) or (x.is_floating_point() and port.dtype.kind in "biu"):
        raise Error(
            f"input {port.name!r} is {x.dtype}{list(x.shape)}, but the model takes {port}, "
            "or several of those along the first axis"
        )
    return stack.to(getattr(torch, port.dtype.name))
