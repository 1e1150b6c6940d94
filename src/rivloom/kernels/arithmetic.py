"""Which ways of multiplying a target has, and which of them beat f32."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from math import inf

from rivloom.backend.selector import Selector
from rivloom.expr import LANE, DType, binary, cast, fma, unary, var, vector_var
from rivloom.expr.dots import Dot
from rivloom.expr.dtypes import BF16, F8E4M3, F16, F32, I8, I16, I32
from rivloom.loops.ir import Buffer
from rivloom.targets import Target, built_in_targets, load_target

_CLEARLY_FEWER = 0.75


@dataclass(frozen=True)
class Arithmetic:
    """A `quant.machine.Machine`. Each answer is worked out when a model first needs it."""

    selector: Selector

    @cached_property
    def fixed_point(self) -> bool:
        """Whether the widest unit, be it an accelerator, can scale by integers but not floats."""
        target = self.selector.target
        if target.engine is not None and target.engine.types:
            return "float" not in target.engine.rounding
        lanes = target.vlen // 32 if target.instruction_set.elen else 0
        real, whole = ((vector_var if lanes else var)("x", dtype) for dtype in (F32, I32))
        products = real * real, binary("mulh", whole, whole)
        by_floats, by_integers = (self.selector.cost(each, lanes) < inf for each in products)
        return by_integers and not by_floats

    @cached_property
    def lacks_byte_products(self) -> bool:
        if self.array:
            return False
        product, lanes = vector_var("x", I8) * vector_var("y", I8), self.selector.target.vlen // 8
        return self.has_float_vectors and self.selector.cost(product, lanes) == inf

    @cached_property
    def word_bits(self) -> int:
        word = var("x", self.selector.word)
        is_one_step = self.selector.cost(unary("count_ones", word)) < 3 * self.selector.cost(~word)
        return word.dtype.bits if is_one_step else 32

    @cached_property
    def loads_halves(self) -> bool:
        buffer, lanes = Buffer("x", I16, 1 << 16, False), self.selector.target.vlen // 16
        ways = [(buffer[0], 0), *[(buffer[LANE], lanes)] * bool(lanes)]
        return any(self.selector.cost(*way) < inf for way in ways)

    @cached_property
    def halves(self) -> frozenset[DType]:
        native = {F16, BF16} - self.selector.types_lacking()
        return frozenset(t for t in native if self._cycles(t, F32) <= self._cycles(F32, F32) < inf)

    @cached_property
    def summable(self) -> frozenset[DType]:
        return frozenset(dtype for dtype in self.halves if self.beats_f32(dtype, dtype))

    @property
    def array(self) -> int:
        engine = self.selector.target.engine
        return engine.array if engine and engine.types else 0

    @property
    def has_tables(self) -> bool:
        engine = self.selector.target.engine
        return self.fixed_point or bool(engine and engine.depthwise)

    @property
    def dots(self) -> tuple[Dot, ...]:
        return self.selector.dots

    @property
    def has_float_vectors(self) -> bool:
        return self._cycles(F32, F32) < inf

    def beats_f32(self, factor: DType, total: DType) -> bool:
        return self._cycles(factor, total) < _CLEARLY_FEWER * self._cycles(F32, F32)

    def _cycles(self, factor: DType, total: DType) -> float:
        """For one product, in four registers of sums. Infinite without such vectors."""
        if not self.selector.target.instruction_set.elen:
            return inf
        x, weight = cast(var("x", factor), total), cast(vector_var("w", factor), total)
        lanes = 4 * self.selector.target.vlen // total.bits
        return self.selector.cost(fma(x, weight, vector_var("sum", total)), lanes) / lanes


def fast_types(target: Target) -> set[str]:
    """The precisions in which the target multiplies faster than in f32."""
    machine = Arithmetic(Selector(target))
    is_fast = {
        "int8": machine.beats_f32(I16, I32) or any(dot.left.is_integer for dot in machine.dots),
        "fp8": any(dot.left is dot.right is F8E4M3 for dot in machine.dots),
        "fp16": F16 in machine.summable,
        "bf16": BF16 in machine.halves and machine.beats_f32(BF16, F32),
    }
    is_fast["int8"] |= bool(machine.array)
    return {name for name, fast in is_fast.items() if fast}


def slow_int8_notices(target: Target) -> list[str]:
    """For a model with products of int8. Only vectors are compared: a core without them is
    limited by its memory as much as by its multiplier."""
    fast = fast_types(target)
    if "int8" in fast or not Arithmetic(Selector(target)).has_float_vectors:
        return []
    variants = (name for name in built_in_targets() if name.startswith(f"{target.name}-"))
    ways = [f"-t {name}" for name in variants if "int8" in fast_types(load_target(name))]
    ways += ["the float model with --precision fp16"] * ("fp16" in fast)
    advice = f" For speed, try {', or '.join(ways)}." if ways else ""
    return [
        f"{target.name} multiplies int8 no faster than f32, so int8 saves memory "
        f"but may take longer.{advice}"
    ]
