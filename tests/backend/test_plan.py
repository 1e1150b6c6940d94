"""Lifetimes and the arena, against a replay that follows every byte."""

import random

import numpy as np
import pytest

from rivloom.backend.plan import lifetimes_of, peak_of, plan_arena
from rivloom.compiled import ALIGNMENT
from rivloom.expr import greatest, var
from rivloom.expr.dtypes import BOOL, F32
from rivloom.loops import ir

KERNEL = ir.Function("kernel", (), (), ())


def call(result, *sources):
    return ir.Call(KERNEL, (*sources, result), "a layer")


def random_block(rng, buffers, readable, depth=0):
    """Calls that each write their last buffer, among loops and branches."""
    block, readable = [], list(readable)
    for _ in range(rng.randint(1, 8)):
        kind = rng.random()
        if kind < 0.3 and readable and depth < 2:
            condition = rng.choice(readable)[0]
            bodies = [random_block(rng, buffers, readable, depth + 1) for _ in range(2)]
            block.append(
                ir.While(condition, bodies[0]) if kind < 0.2 else ir.If(condition, *bodies)
            )
            continue
        sources = rng.sample(readable, min(len(readable), rng.randint(0, 2)))
        buffers.append(ir.Buffer(f"b{len(buffers)}", BOOL, rng.randint(1, 400), writable=True))
        block.append(call(buffers[-1], *sources))
        readable.append(buffers[-1])
    return tuple(block)


def replay(block, plan, owners, rng):
    def bytes_of(buffer):
        return owners[plan.offsets[buffer] :][: buffer.bytes]

    def read(*buffers):
        for buffer in buffers:
            assert bytes_of(buffer).tolist() == [buffer.name] * buffer.bytes

    for statement in block:
        if isinstance(statement, ir.Call):
            bytes_of(statement.buffers[-1])[:] = statement.buffers[-1].name
        read(*ir.buffers_of(statement))
        if isinstance(statement, ir.If):
            replay(rng.choice(ir.blocks_of(statement)), plan, owners, rng)
        for _ in range(2 * isinstance(statement, ir.While)):
            replay(statement.body, plan, owners, rng)
            read(*ir.buffers_of(statement))


@pytest.mark.parametrize("seed", range(4))
def test_no_buffer_is_overwritten_while_it_is_needed(seed):
    rng = random.Random(seed)
    for _ in range(40):
        buffers = []
        body = random_block(rng, buffers, [])
        lifetimes = lifetimes_of(body, buffers)
        plan = plan_arena(lifetimes)
        assert all(offset % ALIGNMENT == 0 for offset in plan.offsets.values())
        assert sum(buffer.bytes for buffer in peak_of(lifetimes)) <= plan.arena_bytes
        replay(body, plan, np.empty(plan.arena_bytes, object), rng)


def test_a_chain_needs_room_for_its_two_largest_neighbours():
    chain = [ir.Buffer(f"b{at}", F32, size) for at, size in enumerate([160, 320, 160, 480, 16])]
    lifetimes = lifetimes_of(tuple(map(call, chain[1:], chain)), chain)
    assert (
        plan_arena(lifetimes).arena_bytes
        == sum(buffer.bytes for buffer in peak_of(lifetimes))
        == 4 * (160 + 480)
    )


def test_a_symbolic_size_gets_room_for_its_largest_value():
    buffer = ir.Buffer("b", F32, var("length", interval=(1, 32)) * 3)
    assert plan_arena({buffer: range(1)}).arena_bytes == greatest(buffer.bytes) == 384


def test_a_crowd_of_live_buffers_shares_no_byte_and_leaves_room_for_reuse():
    rng = random.Random(0)
    lifetimes = {
        ir.Buffer(f"b{at}", BOOL, rng.randint(0, 400), True): range(at, at + rng.randint(1, 900))
        for at in range(3000)
    }
    plan = plan_arena(lifetimes)
    busy_until = np.zeros(plan.arena_bytes, int)
    for buffer, life in lifetimes.items():
        place = busy_until[plan.offsets[buffer] :][: buffer.bytes]
        assert len(place) == buffer.bytes and (place <= life.start).all()
        place[:] = life.stop
    assert plan.arena_bytes < sum(buffer.bytes for buffer in lifetimes) / 4
