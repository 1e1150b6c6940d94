"""Turns the float nodes between `Dequantize` and `Quantize` into integer ones.

One walk rebuilds the graph. For each float tensor it notes the integers that stand for it, if any
do, and a node whose inputs have such a form may give its result one. `Quantize` then starts from
those integers, and the float nodes that nothing reads any more are dead code.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import add, mul

import numpy as np

from rivloom.expr import Array, Expr, cast, const, fma, select
from rivloom.expr.dtypes import BOOL, F32, I8, I32, U1
from rivloom.graph import ops
from rivloom.graph.builder import constant
from rivloom.graph.ir import Graph, Node, Value, axes_of
from rivloom.graph.rewrite import Rebuilder
from rivloom.graph.views import broadcast
from rivloom.quant import binary, integer
from rivloom.quant.coded import Codings, is_coded_weight
from rivloom.quant.fixed_point import Multiplier, scale_rounding_once
from rivloom.quant.integer import Sums, smallest_form
from rivloom.quant.machine import Machine
from rivloom.quant.ops import Dequantize, Quantize, inlined, real_value, rounded, rounded_quotient
from rivloom.quant.packed import packed_operand
from rivloom.quant.scaled import Scaled, alike, clamp_limits, is_bias_of, spread_of, stored_limits
from rivloom.quant.small_activations import in_whole_bytes
from rivloom.quant.tables import entries_at, every_byte

_SUM_BITS = 20
"""The fraction bits with which 8-bit terms of different scales are added in integers."""
_FINITE_RATIOS = 2.0**-120, 2.0**120


@dataclass(frozen=True)
class _Curve:
    """A float tensor that depends, element by element, on nothing but one 8-bit tensor."""

    stored: Value
    results: Value
    """A constant with the result for each of `every_byte`."""


@dataclass(frozen=True)
class _Terms:
    """A float tensor that is the sum or the difference of two scaled ones, clamped."""

    first: Value
    second: Value
    sign: int = 1
    """Of the second."""
    limits: tuple[float, float] = (-np.inf, np.inf)


def make_integer_nodes(graph: Graph, machine: Machine) -> Graph:
    if not any(isinstance(node.op, Quantize | Dequantize) for node in graph.nodes):
        return graph
    return _Rewriter(in_whole_bytes(graph), machine).rebuilt()


class _Rewriter(Rebuilder):
    def __init__(self, graph: Graph, machine: Machine) -> None:
        super().__init__(graph)
        self._machine, self._fixed_point = machine, machine.fixed_point
        self._codings = Codings(graph)
        self._scaled: dict[Value, Scaled] = {}
        self._terms: dict[Value, _Terms] = {}
        self._curves: dict[Value, _Curve] = {}

    def rewrite(self, node: Node) -> Sequence[Value]:
        builder, op, inputs = self.builder, node.op, [self[value] for value in node.inputs]
        forms = [self._form_of(value) for value in node.inputs]
        if isinstance(op, Quantize | Dequantize):
            x, scale, zero = inputs[0], *map(self._parameter, node.inputs[1:])
            if isinstance(op, Dequantize) and x.dtype.is_integer and node.output.dtype is F32:
                scale = builder.elementwise(lambda a: cast(a, F32), scale)
                self._scaled[node.output] = Scaled(x, scale, zero, spread_of(x))
            elif isinstance(op, Quantize) and (new := self._quantized(node, scale, zero)):
                return [new]
            if is_coded_weight(node):  # its readers decide whether it stays packed
                return builder.add(op, *inputs)
            return [inlined(builder, op, (x, scale, zero))]
        if not self._fixed_point and (terms := self._terms_after(node, forms)):
            self._terms[node.output] = terms
        if self._machine.has_tables and (curve := self._curve_after(node)):
            self._curves[node.output] = curve
        if len(node.outputs) == 1 and (form := self._integer_form(node, forms, inputs)):
            self._scaled[node.output] = form
            if form.is_plain and not isinstance(op, ops.View) and form.stored.data is None:
                return [builder.elementwise(real_value, form.stored, form.scale, form.zero_point)]
        return builder.add(op, *inputs)

    def _form_of(self, value: Value) -> Scaled | None:
        form = self._scaled.get(value)
        return form and replace(form, stored=self.current(form.stored))

    def _curve_of(self, value: Value) -> _Curve | None:
        if curve := self._curves.get(value):
            return replace(curve, stored=self.current(curve.stored))
        form = self._form_of(value)
        if not (form and form.is_plain and form.uniform and form.stored.dtype.bits == 8):
            return None
        parts = every_byte(form.stored.dtype), form.scale, form.zero_point
        return _Curve(form.stored, self.builder.elementwise(real_value, *parts))

    def _curve_after(self, node: Node) -> _Curve | None:
        op = node.op
        if not isinstance(op, ops.Elementwise) or op.expr.variables & set(axes_of(op.shape)):
            return None
        curves = [curve for value in node.inputs if (curve := self._curve_of(value))]
        if len(curves) < len(node.inputs) or len({curve.stored for curve in curves}) != 1:
            return None
        results = self.builder.apply(replace(op, shape=(256,)), *(x.results for x in curves))
        return None if results.data is None else _Curve(curves[0].stored, results)

    def _terms_after(self, node: Node, forms: Sequence[Scaled | None]) -> _Terms | None:
        if not isinstance(node.op, ops.Elementwise) or not node.inputs:
            return None
        a, b = ops.argument(0, F32), ops.argument(1, F32)
        if node.op.expr is a + b or node.op.expr is a - b:
            is_known = all(x and x.is_plain and x.scale.data is not None for x in forms)
            sign = 1 if node.op.expr.op == "add" else -1
            return _Terms(node.inputs[0], node.inputs[1], sign) if is_known else None
        terms = self._terms.get(node.inputs[0])
        limits = terms and clamp_limits(node.op.expr, a, terms.limits)
        return replace(terms, limits=limits) if terms and limits else None

    def _quantized_terms(self, terms: _Terms, step: float, zero_point: Value) -> Value:
        """Each term's scale takes in the division, and the clamp becomes the rounding's own."""
        forms = [form for value in (terms.first, terms.second) if (form := self._form_of(value))]
        signed = self.builder.elementwise(lambda scale: scale * terms.sign, forms[1].scale)
        forms[1] = replace(forms[1], scale=signed)
        forms.sort(
            key=lambda form: (form.scale.rank == 0, form.scale is not signed or terms.sign > 0)
        )
        steps = [integer.centred(self.builder, x.stored, x.zero_point) for x in forms]
        factors = [self.builder.elementwise(lambda scale: scale / step, x.scale) for x in forms]
        limits = stored_limits(terms.limits, step, zero_point)

        def element(a: Expr, b: Expr, a_factor: Expr, b_factor: Expr, zero: Expr) -> Expr:
            total = fma(cast(b, F32), b_factor, cast(a, F32) * a_factor)
            return rounded(total, zero, limits=limits)

        return self.builder.elementwise(element, *steps, *factors, zero_point)

    def _quantized(self, node: Node, scale: Value, zero_point: Value) -> Value | None:
        """The result of a `Quantize` node, if there is a better way to it than a division."""
        x = node.inputs[0]
        if (form := self._form_of(x)) and (new := self._requantized(form, scale, zero_point)):
            return new
        if scale.data is None or scale.rank or zero_point.data is None or zero_point.rank:
            return None
        if x in self._curves and (curve := self._curve_of(x)):
            assert isinstance(node.op, Quantize)
            table = inlined(self.builder, node.op, (curve.results, scale, zero_point))
            return entries_at(self.builder, table, curve.stored)
        joined = self.graph.producers.get(x)
        if joined and isinstance(joined.op, ops.Concat):
            forms = [form for form in map(self._form_of, joined.inputs) if form]
            parts = [new for form in forms if (new := self._requantized(form, scale, zero_point))]
            if len(parts) == len(joined.inputs):
                return self.builder.apply(joined.op, *parts)
        return self._without_division(node, scale, zero_point)

    def _without_division(self, node: Node, scale: Value, zero_point: Value) -> Value | None:
        """The result of a `Quantize` node of floats, whose scale is one constant."""
        assert scale.data is not None
        builder, x, step = self.builder, node.inputs[0], float(scale.data)
        if self._may_round_otherwise(node) and _FINITE_RATIOS[0] < step < _FINITE_RATIOS[1]:
            if x in self._terms:
                return self._quantized_terms(self._terms[x], step, zero_point)
            if self._machine.array and (masked := self._quantized_sum(x, step, zero_point)):
                return masked
            real, gains = self._before_gains(x)
            ratios = builder.elementwise(lambda gain: gain * (1 / step), gains)
            return builder.elementwise(
                lambda a, by, zero: rounded(a * by, zero), self[real], ratios, zero_point
            )
        is_narrow = zero_point.dtype.is_integer and zero_point.dtype.bits <= 16
        is_plain = x.dtype is scale.dtype is F32 and 2.0**-60 < step < 2.0**60
        if is_narrow and is_plain and self._machine.array and not self._fixed_point:
            return builder.elementwise(partial(rounded_quotient, step=step), self[x], zero_point)
        return None

    def _quantized_sum(self, x: Value, step: float, zero_point: Value) -> Value | None:
        """Of scaled integers and floats, such as scores and their mask, as an output stage adds."""
        node, builder = self.graph.producers[x], self.builder
        is_sum = node.op == ops.Elementwise(ops.argument(0, F32) + ops.argument(1, F32), x.shape)
        form = self._form_of(node.inputs[0]) if is_sum else None
        if not (form and form.is_plain and form.scale.data is not None) or self._fixed_point:
            return None
        steps = integer.centred(builder, form.stored, form.zero_point)
        factor = builder.elementwise(lambda scale: scale / step, form.scale)
        added = smallest_form(self[node.inputs[1]])
        is_idle = added.data is not None and not added.data.any()

        def element(a: Expr, by: Expr, other: Expr, zero: Expr) -> Expr:
            real = cast(a, F32) * by
            return rounded(real if is_idle else fma(other, 1 / step, real), zero)

        return builder.elementwise(element, steps, factor, added, zero_point)

    def _before_gains(self, x: Value) -> tuple[Value, Value]:
        """The tensor as another times constants, such as those of smoothing, which may be 1."""
        node, product = self.graph.producers[x], ops.argument(0, F32) * ops.argument(1, F32)
        is_product = isinstance(node.op, ops.Elementwise) and node.op.expr is product
        if (
            is_product
            and self.graph.uses[x] == 1
            and (gains := self[node.inputs[1]]).data is not None
        ):
            return node.inputs[0], smallest_form(gains)
        return x, self.builder.scalar(1, F32)

    def _may_round_otherwise(self, node: Node) -> bool:
        """Whether a slow division can become a product, which may differ from it in a tie. What a
        model is given or gives out is rounded exactly."""
        x, scale, zero_point = node.inputs
        is_inner = x in self.graph.producers and node.output not in self.graph.outputs
        return is_inner and x.dtype is scale.dtype is F32 and zero_point.dtype.is_integer

    def _parameter(self, value: Value) -> Value:
        """A scale or a zero point as it was before it was spread over its tensor."""
        producer = self.graph.producers.get(value)
        if producer and isinstance(view := producer.op, ops.View):
            shape = producer.inputs[0].shape
            fits = zip(reversed(shape), reversed(view.shape), strict=False)
            if len(shape) <= value.rank and all(ours in (1, theirs) for ours, theirs in fits):
                value = producer.inputs[0] if view == broadcast(shape, view.shape) else value
        return smallest_form(self[value])

    def _integer_form(
        self, node: Node, forms: Sequence[Scaled | None], inputs: Sequence[Value]
    ) -> Scaled | None:
        builder, op, known = self.builder, node.op, [form for form in forms if form]
        if isinstance(op, ops.Elementwise) and (len(known), len(forms)) == (1, 2):
            return self._masked_or_weighted(op.expr, forms, inputs)
        if not forms or (first := forms[0]) is None:
            return None
        if isinstance(op, ops.View):
            parts = (first.stored, first.scale, first.zero_point)
            whole = (builder.broadcast(x, first.stored.shape) if x.rank else x for x in parts[1:])
            scale, zero = (smallest_form(builder.apply(op, x)) if x.rank else x for x in whole)
            return replace(first, stored=builder.apply(op, parts[0]), scale=scale, zero_point=zero)
        if isinstance(op, ops.Conv | ops.MatMul):
            return self._contracted(node, op, first, forms[1])
        if isinstance(op, ops.Elementwise) and len(known) == len(forms):
            return self._elementwise(op.expr, known)
        is_packed = first.stored.data is not None and first.stored.dtype.bits < 8
        if not first.is_narrow or first.uniform is None or is_packed:
            return None
        match op:
            case ops.Pad() if op.fill.value == 0:
                fill = const(first.uniform[1], first.stored.dtype)
                return replace(first, stored=builder.apply(replace(op, fill=fill), first.stored))
            case ops.Pool("max") | ops.Reduce("max" | "min") | ops.Gather():
                return replace(first, stored=builder.apply(op, first.stored, *inputs[1:]))
            case ops.Pool("add") | ops.Reduce("add"):
                steps = integer.centred(builder, first.stored, first.zero_point)
                return self._sums(Sums(builder.apply(op, steps)), first.scale)
            case ops.Concat() if len(known) == len(forms) and all(alike(first, x) for x in known):
                return replace(first, stored=builder.apply(op, *(x.stored for x in known)))
        return None

    def _sums(self, sums: Sums, scale: Value) -> Scaled:
        return Scaled(sums.value, scale, self.builder.scalar(0, I32), sums.bound)

    def _contracted(
        self, node: Node, op: ops.Conv | ops.MatMul, x: Scaled, w: Scaled | None
    ) -> Scaled | None:
        """The scales must stay the same along each sum, so that they can be applied after it."""
        builder, rank, is_conv = self.builder, x.stored.rank, isinstance(op, ops.Conv)
        summed = (range(1, rank),) * 2 if is_conv else ([rank - 1], [rank - 2])
        if not x.is_narrow or not x.is_steady(summed[0]):
            return None
        op, packed = replace(op, accumulator=I32, partial_sums=None), None
        coded = self._codings[node.inputs[1]]
        if coded and (coded.codes.dtype.bits < 8 or not w or not w.is_steady(summed[1])):
            if (parts := coded.in_bytes(summed[1], self._machine.lacks_byte_products)) is None:
                return None
            packed, scale = parts
            w = Scaled(constant(packed.values()), smallest_form(scale), builder.scalar(0, I8), 255)
        if not w or not w.is_narrow or not w.is_steady(summed[1]):
            return None
        signs = self._signs_behind(node.inputs[0]) if packed and packed.codes.dtype is U1 else None
        sums = signs and binary.contract(builder, op, *signs, w.stored, self._machine.word_bits)
        if sums is None:
            operands, zeros = (x.stored, w.stored), (x.zero_point, w.zero_point)
            stand_in = packed_operand(builder, packed, op) if packed else None
            sums = integer.contract(builder, op, operands, zeros, stand_in=stand_in)
        w_scale = w.scale
        if is_conv and w_scale.rank:
            w_scale = builder.reshape(w_scale, (w_scale.type.size, *[1] * (rank - 2)))
        return self._sums(sums, builder.elementwise(lambda a, b: a * b, x.scale, w_scale))

    def _signs_behind(self, value: Value) -> tuple[Value, bool] | None:
        """A condition, if the tensor's integers are 1 where it is as given and elsewhere -1."""
        found = binary.condition_of(value, self.graph)
        if found is None:
            return None
        condition, holds, views = found
        return reduce(self.builder.view, views, self[condition]), holds

    def _elementwise(self, element: Expr, forms: Sequence[Scaled]) -> Scaled | None:
        builder, first = self.builder, forms[0]
        a, b = ops.argument(0, F32), ops.argument(1, F32)
        if len(forms) == 1 and (limits := clamp_limits(element, a, first.limits)):
            return replace(first, limits=limits)
        if not all(form.is_plain for form in forms):
            return None
        if element.op == "mul" and element.args[0] is a and element.args[1].op == "const":
            factor = element.args[1]
            return replace(first, scale=builder.elementwise(lambda s: s * factor, first.scale))
        if element is a + b and is_bias_of(forms[1], first):
            sums = integer.add_bias(builder, Sums(first.stored, first.bound), forms[1].stored)
            return self._sums(sums, first.scale)
        if not all(x.is_narrow and x.uniform for x in forms):
            return None
        if element is a + b and alike(*forms):
            terms = (integer.centred(builder, x.stored, x.zero_point) for x in forms)
            return self._sums(Sums(builder.elementwise(add, *terms), 510), first.scale)
        if element is a * b and self._machine.has_tables:
            left, right = (integer.centred(builder, x.stored, x.zero_point) for x in forms)
            product = Sums(builder.elementwise(lambda p, q: p * q, left, right), 255 * 255)
            scale = builder.elementwise(lambda p, q: p * q, first.scale, forms[1].scale)
            return self._sums(product, scale)
        if self._fixed_point and (element is a + b or element is a - b):
            return self._sum_of_terms(forms, 1 if element.op == "add" else -1)
        return None

    def _masked_or_weighted(
        self, element: Expr, forms: Sequence[Scaled | None], inputs: Sequence[Value]
    ) -> Scaled | None:
        """A transposed convolution puts zeros among its input, and a padded average weights each
        sum by its own share."""
        builder = self.builder
        match forms:
            case [None, Scaled(is_narrow=True) as x]:
                if element is select(ops.argument(0, BOOL), ops.argument(1, F32), 0):
                    masked = builder.elementwise(select, inputs[0], x.stored, x.zero_point)
                    return replace(x, stored=masked)
            case [Scaled(is_plain=True) as x, None] if inputs[1].data is not None:
                if self._fixed_point and element is ops.argument(0, F32) * ops.argument(1, F32):
                    scale = builder.elementwise(mul, x.scale, smallest_form(inputs[1]))
                    return replace(x, scale=scale)
        return None

    def _sum_of_terms(self, forms: Sequence[Scaled], sign: int) -> Scaled:
        builder, scales = self.builder, [form.uniform[0] for form in forms if form.uniform]
        unit = max(scales) / (1 << _SUM_BITS)
        first, second = (round(scale / unit) for scale in scales)
        terms = (integer.centred(builder, x.stored, x.zero_point) for x in forms)
        total = builder.elementwise(lambda a, b: a * first + b * (sign * second), *terms)
        return self._sums(Sums(total, 510 << _SUM_BITS), builder.scalar(unit, F32))

    def _requantized(self, x: Scaled, scale: Value, zero_point: Value) -> Value | None:
        builder, dtype = self.builder, zero_point.dtype
        wanted = Scaled(x.stored, scale, zero_point, 0)
        if not dtype.is_integer or dtype.bits > 16 or scale.dtype is not F32:
            return None
        if x.is_plain and alike(x, wanted):
            return x.stored
        if x.scale.data is None or wanted.uniform is None:
            return None
        step, _ = wanted.uniform
        factor: Array = x.scale.data.astype(np.float64) / step
        if not ((factor >= 0) & (factor < 1 << 12)).all():
            return None
        steps = integer.centred(builder, x.stored, x.zero_point)
        limits = stored_limits(x.limits, step, zero_point)
        if self._fixed_point:
            steps = scale_rounding_once(builder, steps, Multiplier.nearest(factor), x.bound)
            return integer.stored(builder, steps, zero_point, limits)
        return builder.elementwise(
            lambda a, by, zero: rounded(cast(a, F32) * by, zero, limits=limits),
            steps,
            constant(np.asarray(factor, np.float32)),
            zero_point,
        )
