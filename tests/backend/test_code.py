"""Statements, spills, frames and vector state, in kernels that run in the simulator.

Every call here also checks that the caller's registers survive and the declared stack suffices.
"""

import random

import numpy as np
import pytest

from rivloom.errors import Error
from rivloom.expr import LANE, cast, const, equal, fma, fold, maximum, minimum, select, var
from rivloom.expr.dtypes import F32, F64, I8, I32, INDEX
from rivloom.expr.evaluate import evaluate
from rivloom.isa.instruction import Kind
from rivloom.loops import ir
from rivloom.loops.builder import LoopBuilder
from rivloom.targets import load_target
from support.loop_programs import (
    K1,
    LAYER,
    Call,
    compile_module,
    kernel_lines,
    module_of,
    run_kernel,
    target_for,
)

RV32 = "rv32imf_zve32f"

VLEN_CHECK = 1
"""The entry point's own `vsetvli`."""


def buffers(dtype, size):
    return ir.Buffer("x", dtype, size), ir.Buffer("y", dtype, size, writable=True)


def compiled_and_called(builder, target, inputs):
    module = module_of(builder.finish())
    code = compile_module(module, target)
    return code, Call(code, module, target, inputs)


def executed(call, *prefixes):
    mix = call.machine.instruction_mix()
    return sum(count for mnemonic, count in mix.items() if mnemonic.startswith(prefixes))


def hold_and_reverse(builder, x, y, count, lanes):
    """Keeps `count` values alive through a loop that adds to each, then stores them backwards."""
    width, lane = max(lanes, 1), LANE if lanes else 0
    held = [builder.mutable("held", x.dtype, vector=bool(lanes)) for _ in range(count)]
    for at, variable in enumerate(held):
        builder.assign(variable, x[at * width + lane])
    with builder.loop("round", 3):
        for variable in held:
            builder.assign(variable, select(variable < 0, variable, variable + 2))
    for at, variable in enumerate(reversed(held)):
        builder.assign(y[at * width + lane], variable)


def check_spills(dtype, count, target, lanes=0):
    x, y = buffers(dtype, count * max(lanes, 1))
    builder = LoopBuilder()
    if lanes:
        with builder.vector(lanes, lanes):
            hold_and_reverse(builder, x, y, count, lanes)
    else:
        hold_and_reverse(builder, x, y, count, lanes)
    data = np.random.default_rng(0).integers(-99, 99, (count, max(lanes, 1)))
    code, call = compiled_and_called(builder, target, {x: data})
    np.testing.assert_array_equal(call[y], np.where(data < 0, data, data + 6)[::-1].ravel())
    return code


@pytest.mark.parametrize(
    ("isa", "dtype", "count"),
    [(K1, I32, 40), (K1, F32, 40), (K1, F64, 40), (RV32, I8, 40), (RV32, F32, 40), (K1, I32, 300)],
    ids=str,
)
def test_scalars_that_outnumber_the_registers_are_spilled(isa, dtype, count):
    target = target_for(isa)
    assert check_spills(dtype, count, target).stack_bytes >= (count - 32) * target.xlen // 8 + 16


@pytest.mark.parametrize("lmul", [1, 2, 4, 8])
@pytest.mark.parametrize(("isa", "vlen"), [(RV32, 128), (K1, 256), (K1, 1024), (RV32, 4096)])
def test_vector_groups_are_spilled_whole_and_stay_aligned(isa, vlen, lmul):
    code = check_spills(F32, 32 // lmul + 3, target_for(isa, vlen), lanes=lmul * vlen // 32)
    assert code.stack_bytes >= 3 * lmul * vlen // 8
    lines = kernel_lines(code)
    assert f"vs{lmul}r.v" in {line.instruction.mnemonic for line in lines}
    sums = [line for line in lines if line.instruction.mnemonic == "vfadd.vf"]
    assert sums and all(number % lmul == 0 for line in sums for number in line.arguments[:2])


def test_a_kernel_within_its_registers_has_no_frame():
    lines = kernel_lines(check_spills(F32, 20, target_for(), lanes=8))
    assert not any("sp" in str(line) for line in lines)


def test_a_stack_smaller_than_declared_would_be_noticed():
    """So the other tests here do show that the declared size is enough."""
    x, y = buffers(I32, 40)
    builder, target = LoopBuilder(), target_for()
    hold_and_reverse(builder, x, y, 40, 0)
    module = module_of(builder.finish())
    code = compile_module(module, target)
    with pytest.raises(Error, match="no writable memory"):
        Call(type(code)(code.assembly, code.stack_bytes - 16), module, target, {})


def test_a_loop_at_one_width_sets_the_vector_state_once():
    (x, y), builder = buffers(F32, 800), LoopBuilder()
    with builder.strips("strip", 800, 16) as first:
        builder.assign(y[first + LANE], maximum(x[first + LANE] * 3, 0))
    data = np.arange(800) - 400
    _, call = compiled_and_called(builder, target_for(), {x: data})
    np.testing.assert_array_equal(call[y], np.maximum(data * 3, 0))
    assert executed(call, "vset") == VLEN_CHECK + 1


def test_strips_take_one_vsetvli_each_even_when_they_load_another_width():
    x, y, builder = ir.Buffer("x", I8, 100), buffers(I32, 100)[1], LoopBuilder()
    with builder.strips("strip", 100, 16) as first:
        builder.assign(y[first + LANE], cast(x[first + LANE], I32) * 1000)
    data = np.arange(100) - 50
    _, call = compiled_and_called(builder, target_for(), {x: data})
    np.testing.assert_array_equal(call[y], data * 1000)
    assert executed(call, "vset") == VLEN_CHECK + 7


@pytest.mark.parametrize("length", [5, 40, 64])
def test_the_vector_state_is_right_whichever_branch_ran(length):
    (x, y), narrow, builder = buffers(I32, 4 * 64), ir.Buffer("n", I8, 64, True), LoopBuilder()
    with builder.vector(length, 64), builder.loop("i", 4) as i:
        value = builder.let("value", x[i * 64 + LANE] + 1)
        with builder.when(equal(i % 2, 1)):
            builder.assign(narrow[LANE], cast(value, I8) + 1)
        builder.assign(y[i * 64 + LANE], value * 1000)
    data = np.arange(256).reshape(4, 64) - 130
    _, call = compiled_and_called(builder, target_for(), {x: data})
    results = call[y].reshape(4, 64)
    np.testing.assert_array_equal(results[:, :length], (data[:, :length] + 1) * 1000)
    np.testing.assert_array_equal(call[narrow][:length], (data[3, :length] + 2).astype(np.int8))
    assert (results[:, length:].view(np.uint8) == 0xA5).all()


def test_a_fold_of_one_value_counts_the_lanes_of_its_own_vector():
    y, builder = buffers(I32, 3)[1], LoopBuilder()
    with builder.loop("i", 3) as i, builder.vector(i + 2, 8):
        builder.assign(y[i], fold("add", const(100, I32), const(1, I32)))
    assert run_kernel(builder.finish(), target_for(), {})[y].tolist() == [102, 103, 104]


def test_branches_reach_over_more_than_four_kibibytes():
    (x, y), builder = buffers(I32, 400), LoopBuilder()
    with builder.loop("i", 3) as i, builder.when(x[i] > 0):
        for at in range(400):
            builder.assign(y[at], x[at] + x[i])
    data = np.array([-1, 7, -1, *range(397)])
    code, call = compiled_and_called(builder, target_for(), {x: data})
    np.testing.assert_array_equal(call[y], data + 7)
    assert [line.instruction.mnemonic for line in kernel_lines(code)].count("jal") == 2


def random_index(rng, pool, depth):
    if depth == 0:
        return rng.choice(pool) * rng.choice([1, 1, -1, 2, -3, 8]) + rng.randint(-9, 9)
    a, b = (random_index(rng, pool, rng.randrange(depth)) for _ in range(2))
    divisor = rng.choice([2, 3, 7, 8, pool[-1]])
    choices = [a // divisor, a % divisor, a + b, a * b, minimum(a, b), maximum(a, b)]
    return rng.choice([*choices, *choices[:2], select(a < b, b // divisor, a)])


@pytest.mark.parametrize("isa", [K1, "rv32im"])
def test_indices_are_right_where_they_go_negative(isa):
    rng, builder, count = random.Random(0), LoopBuilder(), 60
    y, size = buffers(I32, count * 9 * 5)[1], var("size", interval=(1, 9))
    with builder.loop("i", 4, -5) as i, builder.loop("j", size) as j:
        indices = [random_index(rng, [i, j, size], 3) for _ in range(count)]
        for at, index in enumerate(indices):
            builder.assign(y[(at * 9 + i + 5) * size + j], cast(index, I32))
    call = run_kernel(builder.finish(), target_for(isa), {}, {size: const(5)})
    grid = {i: np.arange(-5, 4)[:, None], j: np.arange(5), size: 5}
    for index, actual in zip(indices, call[y].reshape(count, 9, 5), strict=True):
        assert (actual == evaluate(index, grid)).all(), index


@pytest.mark.parametrize("stop", [-2, 0, 1, 37])
def test_loops_run_as_often_as_a_dimension_says_even_never(stop):
    (x, y), builder, size = buffers(F32, 80), LoopBuilder(), var("size", interval=(-2, 40))
    with builder.loop("i", size) as i:
        builder.assign(y[i], x[39 - i])
    with builder.strips("strip", size, 8) as first:
        builder.assign(y[40 + first + LANE], x[2 * (first + LANE)])
    data, count = np.arange(80), max(stop, 0)
    result = run_kernel(builder.finish(), target_for(), {x: data}, {size: const(stop)})[y]
    assert result[:count].tolist() == list(range(39, 39 - count, -1))
    assert result[40:][:count].tolist() == list(range(0, 2 * count, 2))
    assert (result.view(np.uint32) != 0xA5A5A5A5).sum() == 2 * count


def test_a_dimension_may_share_its_name_with_a_loop_variable():
    y, builder, size = buffers(I32, 4)[1], LoopBuilder(), var("i", interval=(1, 99))
    with builder.loop("strip", 4) as at:
        index = builder.let("i", at * at)
        builder.assign(y[at], cast(index + size, I32))
    call = run_kernel(builder.finish(), target_for(), {}, {size: const(50)})
    assert call[y].tolist() == [50, 51, 54, 59]


def test_a_while_loop_can_step_an_index_and_fail():
    (x, y), builder = buffers(I32, 8), LoopBuilder()
    at = builder.mutable("at", INDEX)
    builder.assign(at, const(0))
    with builder.block() as body:
        with builder.when(x[at] < 0):
            builder.emit(ir.Fail(ir.Status.INDEX))
        builder.assign(y[at], x[at] * 2)
        builder.assign(at, at + 2)
    builder.emit(ir.While(at < 8, tuple(body)))
    good, bad = (
        run_kernel(builder.finish(), target_for(), {x: [1, 2, 3, 4, n, 6, 7, 8]}) for n in (5, -5)
    )
    assert (good.status, good[y][::2].tolist()) == (ir.Status.OK, [2, 6, 10, 14])
    assert (bad.status, bad[y][:4:2].tolist()) == (ir.Status.INDEX, [2, 6])


def test_a_program_declines_to_run_with_another_vector_length():
    (x, y), builder = buffers(F32, 8), LoopBuilder()
    with builder.vector(8, 8):
        builder.assign(y[LANE], x[LANE])
    module = module_of(builder.finish())
    code = compile_module(module, target_for())
    assert Call(code, module, target_for(K1, 512), {}).status is ir.Status.VLEN


def test_a_kernel_with_more_arguments_than_registers_is_refused():
    total = sum(ir.Buffer(f"x{at}", F32, 1)[0] for at in range(20))
    with pytest.raises(Error, match=f"{LAYER}: it needs 21 tensors"):
        run_kernel((ir.Store(buffers(F32, 1)[1][0], total),), target_for(), {})


def test_scheduling_keeps_the_order_of_accesses_to_one_buffer():
    rng, y, builder = random.Random(0), buffers(I32, 16)[1], LoopBuilder()
    steps = [(rng.choice([0, 8]), *(rng.randrange(8) for _ in range(3))) for _ in range(60)]
    with builder.loop("round", 2), builder.vector(8, 8):
        for lanes, to, first, second in steps:
            lane = LANE if lanes else 0
            builder.assign(y[to + lane], y[first + lane] * 3 + y[second])
    expected = np.arange(16, dtype=np.int32)
    actual = run_kernel(builder.finish(), target_for(), {y: expected})[y]
    for lanes, to, first, second in steps * 2:
        width = max(lanes, 1)
        expected[to:][:width] = expected[first:][:width] * 3 + expected[second]
    np.testing.assert_array_equal(actual, expected)


def test_scheduling_shortens_a_step_of_a_matrix_product(monkeypatch):
    """The matrices are small, and used many times over, so that the cycles are not the cache's."""
    rows, depth, lanes, builder = 6, 16, 32, LoopBuilder()
    a, b = ir.Buffer("a", F32, rows * depth), ir.Buffer("b", F32, depth * lanes)
    y = buffers(F32, rows * lanes)[1]
    with builder.loop("again", 40), builder.vector(lanes, lanes):
        totals = [builder.mutable("total", F32, vector=True) for _ in range(rows)]
        for total in totals:
            builder.assign(total, const(0, F32))
        with builder.loop("k", depth) as k:
            weights = builder.let("weights", b[k * lanes + LANE])
            for row, total in enumerate(totals):
                builder.assign(total, fma(a[row * depth + k], weights, total))
        for row, total in enumerate(totals):
            builder.assign(y[row * lanes + LANE], total)
    rng = np.random.default_rng(0)
    inputs = {a: rng.integers(-9, 9, (rows, depth)), b: rng.integers(-9, 9, (depth, lanes))}
    code, scheduled = compiled_and_called(builder, target_for(), inputs)
    monkeypatch.setattr("rivloom.backend.generate.schedule_function", lambda *_: None)
    _, plain = compiled_and_called(builder, target_for(), inputs)
    np.testing.assert_array_equal(scheduled[y], (inputs[a] @ inputs[b]).ravel())
    assert scheduled.machine.registers.cycle < 0.95 * plain.machine.registers.cycle
    assert not any(
        o.kind is Kind.WHOLE for line in kernel_lines(code) for o in line.instruction.operands
    )


@pytest.mark.parametrize("lmul", [1, 4])
def test_vector_groups_are_spilled_without_whole_register_instructions(lmul):
    target = load_target(
        "asic61", {"instructions": [*load_target("asic61").instructions, "ebreak"]}
    )
    code = check_spills(F32, 32 // lmul + 3, target, lanes=lmul * 16)
    assert code.stack_bytes >= 3 * lmul * 64
