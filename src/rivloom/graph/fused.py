"""What fusion makes of the primitives: formulas, and nodes that are each one kernel."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from rivloom.expr import Dim, DType, Expr, as_dim, load, product, substitute, var
from rivloom.graph.ir import Op, Shape, TensorType, Value, axes_of
from rivloom.graph.ops import Composite, Conv, MatMul, require


@dataclass(frozen=True)
class Formula:
    """A tensor given by an expression for its element at `axes_of(shape)`. The expression's
    loads read the inputs of the node that holds it, by position."""

    shape: Shape
    element: Expr

    def __repr__(self) -> str:
        return f"{{{self.type}: {self.element}}}"

    @property
    def type(self) -> TensorType:
        return TensorType(self.element.dtype, self.shape)

    def at(self, index: Sequence[Dim]) -> Expr:
        return substitute(self.element, dict(zip(axes_of(self.shape), index, strict=True)))


def whole_of(value: Value, position: int = 0) -> Formula:
    """The formula that reads a node's input at that position, element for element."""
    return Formula(value.shape, load(position, value.dtype, *axes_of(value.shape)))


@dataclass(frozen=True)
class Decode(Op):
    """Weights, computed from their codes and scales."""

    formula: Formula

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        return (self.formula.type,)

    @property
    def folds(self) -> bool:
        """Folding would store them at their full width."""
        return False


def anchor_result(dtype: DType) -> Expr:
    """The anchor's element in the epilogue of a `Fused` node."""
    return var("result", dtype)


@dataclass(frozen=True)
class Fused(Op):
    """One primitive, the anchor, with the views and elementwise work around it: one kernel.

    Without an anchor, the epilogue is all there is.
    """

    anchor: Op | None
    operands: tuple[Formula, ...]
    epilogue: Formula

    @property
    def defines(self) -> Expr | None:
        return None if self.anchor is None else self.anchor.defines

    @property
    def macs(self) -> Dim:
        """Multiply-accumulates by the direct algorithm, those with a window's padding included."""
        if isinstance(anchor := self.anchor, Conv | MatMul):
            left, right = self.operands
            depth, *taps = right.shape[1:] if isinstance(anchor, Conv) else left.shape[-1:]
            in_a_word = anchor.dot.depth if anchor.dot and anchor.dot.left.bits == 1 else 1
            return product((*self.epilogue.shape, *taps, depth * in_a_word - anchor.filler))
        if isinstance(self.anchor, Composite):
            stages = (node.op for node in self.anchor.body.nodes)
            return as_dim(sum(stage.macs for stage in stages if isinstance(stage, Fused)))
        return 0

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        if self.anchor is not None:
            (result,) = self.anchor.infer(*(operand.type for operand in self.operands))
            same = result.shape == self.epilogue.type.shape
            require(same, "the epilogue has another shape", result, self.epilogue.type)
        return (self.epilogue.type,)
