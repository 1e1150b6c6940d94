"""Every operator on every type, as machine code, against `evaluate`."""

import random
import re
from math import inf

import pytest

from rivloom.backend.selector import Selector
from rivloom.expr import LANE, binary, bitcast, cast, const, fma, fold, rint, select, unary, walk
from rivloom.expr.dtypes import BOOL, F16, F32, F64, I8, I16, INDEX, U32, U64, integer
from rivloom.expr.math import FUNCTIONS
from rivloom.isa.instruction_set import MissingInstructionError
from rivloom.loops import ir
from support.expression_grids import (
    SIDE,
    grid_body,
    in_lanes,
    operands,
    result_place,
    uniform,
    wrong_results,
)
from support.loop_programs import K1, LAYER, compile_module, module_of, target_for

INTEGERS = [integer(bits, signed) for bits in (8, 16, 32, 64) for signed in (True, False)]
FLOATS = [F16, F32, F64]
TYPES = [BOOL, *INTEGERS, *FLOATS]
MODES = [
    *((isa, 0) for isa in (K1, "rv64gc", "rv32imf")),
    *((isa, SIDE) for isa in (K1, "rv64gcv", "rv32imf_zve32f")),
]
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
COMPARISONS = ["eq", "ne", "lt", "le"]


def binary_operators(dtype):
    shared = [*COMPARISONS, "add", "mul", "min", "max"]
    if dtype.is_float:
        return [*shared, "sub", "div", "copysign"]
    return [
        *shared,
        "and",
        "or",
        "xor",
        *(["sub", "mulh", "div", "rem", "shl", "shr"] * (dtype is not BOOL)),
    ]


def constants(dtype):
    """One that fits any immediate, and one that fits none."""
    numbers = (-0.0, 2.5) if dtype.is_float else (0, 1) if dtype is BOOL else (-3, 0x7654321089AB)
    return [const(number, dtype) for number in numbers]


def cases(dtype, lanes):
    x, y, z, many = operands(dtype)
    others = [*constants(dtype), *([uniform(dtype)] if lanes else [])]
    pairs = [(x, y), *((x, other) for other in others), *((other, x) for other in others)]
    yield from (binary(op, *pair) for op in binary_operators(dtype) for pair in pairs)
    yield from (select(operands(BOOL)[2], *pair) for pair in [*pairs, constants(dtype)])
    yield select(uniform(BOOL), x, y)
    yield from (cast(each, to) for to in TYPES for each in (many, *others[1:]))
    if dtype is not BOOL:
        yield from (bitcast(many, to) for to in TYPES[1:] if to.bits == dtype.bits)
        yield from (unary(op, each) for op in ("neg", "abs") for each in (many, *others[1:]))
        for other in (z, *others[1:]):
            yield from (fma(x, y, other), fma(x, other, y), fma(-other, x, -y))
    if dtype.is_float:
        yield from (rint(many, to) for to in INTEGERS)
        yield from (unary(op, many) for op in ("sqrt", *FUNCTIONS))
    else:
        yield ~many
    if lanes and dtype is not BOOL:
        for op in ["add", "min", "max", *(["and", "or", "xor"] * dtype.is_integer)]:
            yield from (fold(op, first, many) for first in (constants(dtype)[1], uniform(dtype)))


def must_work(value, isa, lanes):
    """What a target is owed, going by its extensions alone. It may manage more."""
    for part in walk(value):
        if part.dtype is F16 and not (lanes and "zvfh" in isa and value.op != "fold"):
            return False
        in_one_piece = part.dtype is F64 or (lanes > 0 and part.op in ("div", "rem", "fold"))
        in_one_piece |= part.op == "mulh"
        if part.dtype.bits == 64 and in_one_piece and isa.startswith("rv32"):
            return False
    return not (value.op in FUNCTIONS and value.dtype is F64)


def cost_of(value, selector, lanes):
    return selector.cost(in_lanes(value, lanes), lanes, into=result_place(value, lanes))


def compile_alone(value, selector, lanes):
    store = ir.Store(result_place(value, lanes), in_lanes(value, lanes))
    compile_module(module_of(grid_body((store,), lanes)), selector.target, selector)


def check(values, isa, lanes):
    """Each value is computed correctly, or else is beyond the target and is refused."""
    selector = Selector(target_for(isa))
    possible = [value for value in values if cost_of(value, selector, lanes) < inf]
    impossible = [value for value in values if value not in possible]
    assert [value for value in impossible if must_work(value, isa, lanes)] == []
    for value in impossible:
        with pytest.raises(MissingInstructionError) as refusal:
            compile_alone(value, selector, lanes)
        named = re.fullmatch(rf"{LAYER}: .* for (\w+) of (\w+).*", str(refusal.value))
        assert named, (value, refusal.value)
        steps = {"store", *(part.op for part in walk(value)), *["cast"] * (value.op in FUNCTIONS)}
        # In halves, a conversion is several steps, and the first of them names the missing type.
        in_halves = isa.startswith("rv32") and value.dtype.bits == 64 and named[2] in ("f16", "f64")
        assert named[1] in steps or in_halves, (value, refusal.value)
    assert wrong_results(possible, selector.target, lanes, selector) == []


# The K1 adds Zbb's scalar extrema and Zvfh's f16 to what the others have.
EXTRAS = [(K1, 0, dtype) for dtype in (I16, U64, F16)] + [
    (K1, SIDE, d) for d in (BOOL, I8, U32, *FLOATS)
]


@pytest.mark.parametrize(
    ("isa", "lanes", "dtype"),
    [(*mode, dtype) for mode in MODES if mode[0] != K1 for dtype in TYPES] + EXTRAS,
    ids=str,
)
def test_each_operator_is_right_or_refused(isa, lanes, dtype):
    check(list(dict.fromkeys(cases(dtype, lanes))), isa, lanes)


def random_expression(rng, types, size):
    """Parts are used more than once, and narrow ones come from wider ones with their upper bits."""
    pool = [each for dtype in types for each in (*operands(dtype)[:3], uniform(dtype))]

    def pick(dtype):
        if rng.random() < 0.15:
            return rng.choice(constants(dtype))
        found = [each for each in pool if each.dtype is dtype]
        return rng.choice(found[-3:] if rng.random() < 0.7 else found)

    for _ in range(size):
        x, kind = rng.choice(pool[-2:]), rng.randrange(7)
        y, z = pick(x.dtype), pick(x.dtype)
        if kind < 2:
            # These would show the sign of a NaN or of a zero, which the language leaves open.
            unspecified = ("min", "max", "copysign") if x.dtype.is_float else ()
            op = rng.choice([op for op in binary_operators(x.dtype) if op not in unspecified])
            pool.append(binary(op, *rng.sample([x, y], 2)))
        elif kind == 2:
            pool.append(select(pick(BOOL), x, y) if x.dtype is not BOOL else ~x)
        elif kind == 3 or x.dtype is BOOL:
            pool.append(cast(x, rng.choice(types)))
        elif kind == 4:
            pool.append(unary(rng.choice(["neg", "abs"]), x))
        elif x.dtype is not F64:
            pool.append(fma(*rng.sample([x, y, z], 3)))
    return pool[-1]


@pytest.mark.parametrize(("isa", "lanes"), MODES)
def test_random_expressions_are_right(isa, lanes, seed=0):
    rng = random.Random(seed)
    usable = [dtype for dtype in TYPES[1:] if must_work(operands(dtype)[0], isa, lanes)]
    values = [random_expression(rng, [BOOL, *rng.sample(usable, 2)], 12) for _ in range(30)]
    check(values, isa, lanes)


def shared_parts(dtype):
    """An instruction that accumulates overwrites a source, which each of these needs again."""
    x, y, z, _ = operands(dtype)
    a, u = x + y, uniform(dtype)
    yield from (fma(a, y, z) + a, fma(y, z, a) - a, fma(a, a, a), fma(a, y, fma(a, z, a)))
    yield from (fma(-a, y, fma(-a, z, x)), fma(x, y, u) + fma(y, z, u), unary("abs", fma(a, y, z)))
    yield (a * z + x) * (a * z + y) + (a * z + a)


@pytest.mark.parametrize("dtype", [I16, F32], ids=str)
def test_a_source_that_is_needed_again_is_not_overwritten(dtype):
    check(list(shared_parts(dtype)), K1, SIDE)


@pytest.mark.parametrize("lanes", [SIDE, 2 * SIDE, 4 * SIDE])
def test_a_mask_may_be_both_the_condition_and_the_data_of_a_choice(lanes):
    x, y, z, _ = operands(F32)
    mask, other = x < y, z < x
    values = [
        select(mask, mask, other),
        select(mask, cast(mask, F32), z),
        select(select(mask, x, z) < y, select(other, x, y), select(mask, y, z)),
    ]
    check(values, K1, lanes)


def test_a_cost_does_not_depend_on_what_was_asked_before():
    """Negation is rewritten in terms of itself, which must not make it look impossible later."""
    x, target = uniform(F32), target_for(K1)
    questions = [(bitcast(-x, U32), 0), (operands(F32)[0] * -x, SIDE), (-x, 0), (-x < x, 0)]
    shared = Selector(target)
    for value, lanes in questions:
        assert cost_of(value, shared, lanes) == cost_of(value, Selector(target), lanes) < inf


def test_a_subscript_that_the_target_cannot_compute_has_no_finite_cost():
    table, indices = ir.Buffer("table", F32, 9), ir.Buffer("indices", F64, 9)
    value = table[cast(indices[0], INDEX) + LANE]
    assert Selector(target_for("rv64gcv")).cost(value, SIDE) < inf
    assert Selector(target_for("rv32imf_zve32f")).cost(value, SIDE) == inf


def test_the_longest_chains_that_fusion_makes_are_selected():
    x, y, _, _ = operands(I8)
    smooth = operands(F32)[3]
    for step in range(48):
        x, smooth = binary("min", x + step, y), unary("sigmoid", smooth)
    check([x], "rv32imf", 0)
    check([smooth], K1, SIDE)
