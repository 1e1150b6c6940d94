"""The loop IR's builder, printer and verifier."""

from textwrap import dedent

import pytest

from rivloom.errors import MalformedError
from rivloom.expr import FALSE, LANE, TRUE, const, fold, var, vector_var
from rivloom.expr.dtypes import F32, I32
from rivloom.loops import ir
from rivloom.loops.builder import LoopBuilder
from rivloom.loops.printer import format_function, format_module
from rivloom.loops.verify import verify_function

X, Y = ir.Buffer("x", F32, 64), ir.Buffer("y", F32, 64, writable=True)
SIZE = var("size", interval=(1, 64))


def function_of(*body):
    return ir.Function("f", (X, Y), (SIZE,), body)


def text_of(builder):
    function = function_of(*builder.finish())
    verify_function(function)
    return dedent(format_function(function).split("\n", 3)[3])


def test_strips_take_the_simplest_form_that_covers_the_extent():
    builder = LoopBuilder()
    for extent in (5, 16, SIZE):
        with builder.strips("s", extent, 8) as first:
            builder.assign(Y[first + LANE], const(1, F32))
    headings = [line.strip() for line in text_of(builder).splitlines() if line.endswith(":")]
    assert headings == [
        "vector 5 of 8 lanes:",
        "vector 8 of 8 lanes:",
        "for s in 0..2:",
        "strips s_2 over size by 8 lanes:",
    ]


def test_loops_and_conditions_that_are_decided_leave_no_trace():
    builder = LoopBuilder()
    with builder.loop("i", 4, 3) as i, builder.when(TRUE):
        builder.assign(Y[i], X[i])
    with builder.loop("i", 0) as i:
        builder.assign(Y[i], X[0])
    with builder.when(FALSE):
        builder.assign(Y[0], X[1])
    assert text_of(builder) == "y[3] = x[3]\n"


def test_otherwise_joins_the_condition_before_it():
    builder = LoopBuilder()
    with builder.when(SIZE < 9):
        builder.emit(ir.Fail(ir.Status.DIMS))
    with builder.otherwise(SIZE < 9):
        builder.emit(ir.Prefetch(X[SIZE]))
        builder.assign(Y[0], builder.let("first", X[0]))
    assert text_of(builder) == dedent("""\
        if size < 9:
            fail DIMS
        else:
            prefetch x[size]
            let first = x[0]
            y[0] = first
        """)


def test_a_module_prints_where_its_buffers_lie():
    kernel = function_of(ir.Store(Y[0], X[0]))
    body = ir.While(Y[0] < 1, (ir.Call(kernel, (X, Y), "layer 'a'"), ir.Mark("done")))
    places = {X: ir.Place(ir.Space.INPUT, port=1), Y: ir.Place(ir.Space.ARENA, 128)}
    module = ir.Module(ir.Function("run", (X, Y), (), (body,)), (kernel,), places)
    assert format_module(module) == dedent("""\
        function run():
            reads x: f32[64] at input 1 + 0
            writes y: f32[64] at arena + 128
            while y[0] < 1.0:
                f(x, y)  # layer 'a'
                mark done

        function f(size):
            reads x: f32[64]
            writes y: f32[64]
            y[0] = x[0]
        """)


A, V, AT = var("a", F32), vector_var("v", F32), var("i", interval=(0, 7))


def in_vector(*body, lanes=8):
    return ir.Vector(const(8), lanes, body)


MALFORMED = [
    ("not defined here", [ir.Store(Y[0], A)]),
    ("not defined here", [ir.If(SIZE < 9, (ir.Let(A, X[0]),)), ir.Store(Y[0], A)]),
    ("not defined here", [ir.For(AT, const(0), const(8), ()), ir.Store(Y[AT], X[0])]),
    ("not defined here", [ir.Store(Y[LANE], X[0])]),
    ("defined twice", [ir.Let(A, X[0]), ir.Let(A, X[1])]),
    ("defined twice", [ir.For(SIZE, const(1), const(8), ())]),
    ("assignment to a constant", [ir.Let(A, X[0]), ir.Assign(A, X[1])]),
    ("assignment to a constant", [ir.Assign(SIZE, const(3))]),
    ("i32 is assigned to", [ir.Store(Y[0], const(1, I32))]),
    ("a vector is assigned to", [in_vector(ir.Let(A, X[LANE]))]),
    ("outside vector code", [ir.Assign(V, X[0])]),
    ("outside vector code", [in_vector(ir.Assign(V, X[0])), ir.Store(Y[0], fold("add", X[0], V))]),
    ("control varies by lane", [in_vector(ir.If(X[LANE] < 0, ()))]),
    ("nested", [in_vector(in_vector())]),
    ("not a power of two", [in_vector(lanes=12)]),
    ("number of lanes", [in_vector(ir.Assign(V, X[0])), in_vector(ir.Store(Y[LANE], V), lanes=16)]),
    ("not a boolean", [ir.While(SIZE, ())]),
    ("wrong buffers", [ir.Call(function_of(), (X,), "a layer")]),
]


@pytest.mark.parametrize(("problem", "body"), MALFORMED, ids=[each for each, _ in MALFORMED])
def test_a_malformed_function_is_named_with_its_problem(problem, body):
    with pytest.raises(MalformedError, match=f"^f: .*{problem}"):
        verify_function(function_of(*body))
