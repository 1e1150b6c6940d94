"""A fused node in the accelerator's terms: bytes in memory, their sums, and the output stage."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod

from rivloom.expr import Expr, as_index, bitcast, greatest, least, loads_in, transform, var, walk
from rivloom.expr.dtypes import F32, I8, I32, U8
from rivloom.graph import ops
from rivloom.graph.fused import anchor_result
from rivloom.isa.npu_modes import Scaling
from rivloom.kernels.axes import Axis, new_axis
from rivloom.kernels.kernel import MOST_SHAPES, KernelBuilder
from rivloom.kernels.offload.output_stage import (
    ZERO,
    Centred,
    Matcher,
    OutputStage,
    as_addends,
    centred_bytes,
    one_scale_of,
)
from rivloom.kernels.offload.right_operands import Right, right_operand
from rivloom.kernels.offload.windows import (
    UnsuitedError,
    step_of,
    windows_of,
    with_taps_in_depth,
)
from rivloom.kernels.sliding import Slide

_LARGEST_POOL, _NOT_BYTES = 3, "its operands are not 8-bit integers"
_NO_DEPTHWISE = "the accelerator has no depthwise unit"
UNFINISHED = "unfinished"
"""The name of the variable that stands for the accelerator's result in what the core has left."""


@dataclass(frozen=True)
class Layer:
    groups: tuple[Axis, ...]
    lines: Slide
    rows: Slide
    depth: Axis
    columns: Axis
    combine: str
    """`multiply` on the array; `add` or `max` within columns; `pool` or `convert` on the way
    out; or `none`."""
    left: Centred | None
    is_transposed: bool
    """Whether the rows of `left`, and not its columns, lie side by side."""
    right: Right | None
    addends: tuple[tuple[Expr, float], ...]
    """What the sums start from, with the scale of each."""
    stage: OutputStage
    parameters: Expr | None
    """An element of their table, in terms of `PARAMETER` and the column."""
    table: Expr | None
    place: Expr
    rest: Expr | None
    """If the core must finish the results: what it computes from `UNFINISHED`."""

    @property
    def is_direct(self) -> bool:
        """Whether its input goes from the scratchpad straight to the store queue."""
        return self.combine in ("pool", "convert")

    @property
    def result_variables(self) -> tuple[Expr, Expr, Expr]:
        return self.lines.variable, self.rows.variable, self.columns.variable

    @property
    def taps(self) -> int:
        return self.lines.window.size * self.rows.window.size

    @property
    def results(self) -> int:
        sizes = (*(axis.stop for axis in self.groups), self.lines.outputs, self.rows.outputs)
        return prod(map(greatest, sizes)) * self.columns.size


PARAMETER = new_axis("parameter", 8).variable


def layer_of(builder: KernelBuilder) -> Layer:
    """Raises `UnsuitedError` if the accelerator cannot take it."""
    return _Reader(builder).layer()


class _Reader:
    def __init__(self, builder: KernelBuilder) -> None:
        assert builder.target.engine is not None
        self._builder, self._engine = builder, builder.target.engine
        self._interface, self._anchor = builder.target.interface, builder.problem.op.anchor
        tensors = (*builder.problem.inputs, builder.problem.output)
        if not any(tensor.type.dtype in (I8, U8) for tensor in tensors):
            raise UnsuitedError(_NOT_BYTES)
        self._form = form = windows_of(builder, self._engine.array)
        self._is_dense = isinstance(self._anchor, ops.Product) and not form.is_channelwise
        self._varying = {form.columns.variable, *(a.variable for a in form.groups)}
        self._matcher = Matcher(self._is_parameter)
        axes = (*form.groups, form.depth, form.columns)
        sizes = (*(axis.stop for axis in axes), *(slide.outputs for slide in form.slides))
        if min(map(least, sizes)) < 1 or not builder.problem.can_be_replayed:
            raise UnsuitedError(f"it may be empty, or has more than {MOST_SHAPES:,} shapes")

    def _is_parameter(self, value: Expr) -> bool:
        constants = all(self._builder.is_constant(each.value) for each in loads_in(value))
        return constants and value.variables <= self._varying

    def layer(self) -> Layer:
        form = self._form
        if self._anchor is None or isinstance(self._anchor, ops.Gather):
            return self._elementwise()
        if centred_bytes(form.left) is None or form.combine not in ("add", "max"):
            raise UnsuitedError(_NOT_BYTES)
        if (form.combine == "add" and form.accumulator is not I32) or form.dot:
            raise UnsuitedError("its sums are not 32-bit integers")
        if self._is_dense and form.weights is not None:
            self._form = with_taps_in_depth(form, self._engine.array)
        left = centred_bytes(self._form.left)
        combine = "multiply" if self._is_dense else form.combine
        if combine == "max" and not self._engine.depthwise:
            combine = "pool"
            self._require_plain_pool()
        right = right_operand(self._builder, self._form, combine)
        stage, rest = self._split_epilogue(anchor_result(form.accumulator))
        return self._assembled(combine, left, right, (), stage, rest)

    def _require_plain_pool(self) -> None:
        form = self._form
        down, across = (replace(slide.window, before=0, after=0) for slide in form.slides)
        is_small = across.dilation == 1 and max(across.size, across.stride) <= _LARGEST_POOL
        is_bare = form.epilogue.op == "var" and step_of(form.place, form.columns.variable) == 1
        is_small &= all(isinstance(slide.inputs, int) for slide in form.slides)
        if not (down == across and is_small and is_bare) or self._interface.has_output_stage:
            raise UnsuitedError("the accelerator cannot take the maximum of such a window")

    def _elementwise(self) -> Layer:
        stage, form = self._matcher.stage(self._form.epilogue), self._form
        if self._anchor and self._interface.has_output_stage and not self._engine.depthwise:
            raise UnsuitedError(_NO_DEPTHWISE)
        if stage is None or not self._suits(stage) or not self._is_row_major(form.place):
            raise UnsuitedError("the accelerator has no such arithmetic")
        if not self._interface.has_output_stage:
            addends = as_addends(stage.source, self._matcher)
            if self._anchor or not addends or not all(self._is_row_major(x) for x, _ in addends):
                raise UnsuitedError("the accelerator has no such arithmetic")
            return self._assembled("none", None, None, addends, stage, None)
        source = stage.source
        if source.dtype is F32 and self._is_row_major(source):
            return self._assembled("convert", Centred(source), None, (), stage, None)
        left, *others = map(
            centred_bytes, source.args if source.op in ("add", "mul") else (source,)
        )
        if left is None or not all(x and self._is_row_major(x.element) for x in others):
            raise UnsuitedError("the accelerator has no such arithmetic")
        if others and source.dtype is not I32:
            raise UnsuitedError("its products are not 32-bit integers")
        right = next((Right(*x, pairing=source.op) for x in others if x), None)
        return replace(self._assembled("add", left, right, (), stage, None), table=self._table())

    def _table(self) -> Expr | None:
        if self._anchor is None:
            return None
        entries = self._builder.in_memory(self._builder.problem.op.operands[0])
        first = entries.at([0])
        is_plain = first.op == "load" and step_of(entries.at([PARAMETER]), PARAMETER) == 1
        if not is_plain or first.dtype.bits != 8:
            raise UnsuitedError("its table does not hold bytes")
        return first

    def _is_row_major(self, element: Expr) -> bool:
        form = self._form
        steps = [step_of(element, slide.variable) for slide in form.slides]
        is_dense = form.columns.stop == 1 or step_of(element, form.columns.variable) == 1
        return is_dense and None not in steps and not element.args[0].loads

    def _suits(self, stage: OutputStage) -> bool:
        if not self._interface.has_output_stage:
            is_raw = stage.dtype is I32 and stage.scaling is Scaling.NONE
            return is_raw or one_scale_of(stage) is not None
        arithmetic = "float" if stage.scaling is Scaling.FLOAT else "fixed"
        is_built = stage.scaling is Scaling.NONE or arithmetic in self._engine.rounding
        return is_built and (stage.residual is None or self._is_row_major(stage.residual.element))

    def _split_epilogue(self, sums: Expr) -> tuple[OutputStage, Expr | None]:
        """The most of the epilogue that the accelerator computes, and what is left of it."""
        epilogue = self._form.epilogue
        for part in (each for each in reversed(walk(epilogue)) if sums in each.variables):
            stage = self._matcher.stage(part)
            if stage is None or stage.source is not sums or not self._suits(stage):
                continue
            unfinished = var(UNFINISHED, part.dtype)
            rest = transform(epilogue, {part: unfinished}.get)
            if sums not in rest.variables:
                is_done = rest is unfinished and self._is_row_major(self._form.place)
                return stage, None if is_done else rest
        raise UnsuitedError("its epilogue does not use its sums")

    def _assembled(
        self,
        combine: str,
        left: Centred | None,
        right: Right | None,
        addends: Sequence[tuple[Expr, float]],
        stage: OutputStage,
        rest: Expr | None,
    ) -> Layer:
        form, interface = self._form, self._interface
        factors = [*([left] if left else ()), *([right] if right else ())]
        if not interface.has_zero_points and any(
            x.zero or x.element.dtype is not I8 for x in factors
        ):
            raise UnsuitedError("the accelerator takes only signed bytes whose zero point is 0")
        if combine in ("add", "max") and not self._engine.depthwise and interface.has_output_stage:
            raise UnsuitedError(_NO_DEPTHWISE)
        parameters = None
        if interface.has_output_stage and stage.parameters:
            parameters = self._tabulated(stage.parameters)
        elif stage.bias is not ZERO:
            addends = [*addends, (self._tabulated([stage.bias]), 1.0)]
        lines, rows = form.slides
        return Layer(
            groups=form.groups,
            lines=lines,
            rows=rows,
            depth=form.depth,
            columns=form.columns,
            combine=combine,
            left=left,
            is_transposed=left is not None and self._is_transposed(left),
            right=right,
            addends=tuple(addends),
            stage=stage,
            parameters=parameters,
            table=None,
            place=form.place,
            rest=rest,
        )

    def _is_transposed(self, left: Centred) -> bool:
        form, element = self._form, left.element
        inner = form.depth if self._is_dense else form.columns
        steps = [step_of(element, slide.variable) for slide in form.slides]
        steps.append(step_of(element, inner.variable))
        if not element.args[0].loads and None not in steps:
            if inner.stop == 1 or steps[2] == 1:
                return False
            is_padded = any(slide.window.is_padded for slide in form.slides)
            if steps[1] == 1 and self._engine.depthwise and not (self._is_dense or is_padded):
                return True
        raise UnsuitedError("its input does not lie in rows")

    def _tabulated(self, values: Sequence[Expr]) -> Expr:
        words = [bitcast(value, I32) if value.dtype is F32 else value for value in values]
        variables = {variable for word in words for variable in word.variables}
        groups = [axis for axis in self._form.groups if axis.variable in variables]
        row = PARAMETER if len(words) > 1 else as_index(0)
        return self._builder.tabulated("parameters", words, [*groups, self._form.columns], row)
