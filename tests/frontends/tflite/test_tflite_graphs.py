"""Subgraphs, computed shapes and the limits on a model."""

from itertools import pairwise

import numpy as np
import pytest
from flatbuffers import flexbuffers

import rivloom
from rivloom.errors import Error
from rivloom.frontends import limits
from rivloom.frontends.tflite import import_model
from rivloom.frontends.tflite.reference import run_litert
from rivloom.frontends.tflite.survey import survey_tflite
from rivloom.graph import ops
from rivloom.graph.interpreter import interpret
from rivloom.graph.verify import verify_graph
from rivloom.options import Bindings
from support.onnx_models import assert_same_outputs
from support.tflite_models import (
    Graph,
    Tensor,
    fused_lstm,
    int8,
    ints,
    model_of,
    options,
    seeded,
    successive_outputs,
    weights,
)

WHILE = options("While", condSubgraphIndex=1, bodySubgraphIndex=2)
ADD, JOIN = options("Add"), options("Concatenation")


def floats(*shape):
    return Tensor(shape)


def integers(*shape):
    return Tensor(shape, np.int32)


def truth():
    return Tensor((), np.bool_)


@pytest.fixture
def saved(tmp_path):
    def save(*graphs):
        (tmp_path / "model.tflite").write_bytes(model_of(*graphs))
        return tmp_path / "model.tflite"

    return save


def checked(path, *arrays):
    """The model's graph, once it has given what LiteRT does."""
    graph = import_model(path, Bindings()).graph
    verify_graph(graph)
    feeds = {value.name: array for value, array in zip(graph.inputs, arrays, strict=True)}
    assert_same_outputs(interpret(graph, arrays), list(run_litert(path, feeds).values()))
    return graph


def count_of(kind, graph):
    return sum(isinstance(node.op, kind) for node in graph.nodes)


def below(limit, *others):
    """The condition of a loop whose first value counts its rounds."""
    index, result = integers(), truth()
    return Graph([index, *others], [("LESS", [index, ints(limit)], [result])], [result])


def recurrent_layer(stride=1):
    """As the converter writes one: each step reads a row, and splices its state into a list."""
    x, results = floats(5, 1, 3), [integers(), floats(1, 3), floats(5, 1, 3), floats(5, 1, 3)]
    zeros = [Tensor(shape, data=np.zeros(shape, np.float32)) for shape in ((1, 3), (5, 1, 3))]
    main = Graph([x], [("WHILE", [ints(0), *zeros, x], results, WHILE)], results[1:3])
    inputs = index, state, steps, rows = integers(), floats(1, 3), floats(5, 1, 3), floats(5, 1, 3)
    following, skipping, one, other, size, start = (integers() for _ in range(6))
    row, mixed, new, head, tail, joined = (floats() for _ in range(6))
    item, after = floats(1, 1, 3), following if stride == 1 else skipping
    operations = [
        ("ADD", [index, ints(1)], [following], ADD),
        ("ADD", [index, ints(stride)], [skipping], ADD),
        ("GATHER", [rows, index], [row], options("Gather")),
        ("FULLY_CONNECTED", [state, weights((3, 3))], [mixed], options("FullyConnected")),
        ("ADD", [mixed, row], [new], ADD),
        ("RESHAPE", [index, ints([1])], [one]),
        ("CONCATENATION", [one, ints([-1, -1])], [size], JOIN),
        ("SLICE", [steps, ints([0, 0, 0]), size], [head]),
        ("RESHAPE", [after, ints([1])], [other]),
        ("CONCATENATION", [other, ints([0, 0])], [start], JOIN),
        ("SLICE", [steps, start, ints([-1, -1, -1])], [tail]),
        ("RESHAPE", [new, ints([1, 1, 3])], [item]),
        ("CONCATENATION", [head, item, tail], [joined], JOIN),
    ]
    body = Graph(list(inputs), operations, [following, new, joined, rows])
    return main, below(5, floats(1, 3), floats(5, 1, 3), floats(5, 1, 3)), body


def test_a_recurrent_layer_stays_one_loop(saved):
    path = saved(*recurrent_layer())
    assert count_of(ops.Loop, checked(path, seeded(floats(5, 1, 3)))) == 1
    assert rivloom.compile(path).verify().ok


def test_a_loop_whose_shapes_change_is_unrolled(saved):
    graph = checked(saved(*recurrent_layer(stride=0)), seeded(floats(5, 1, 3)))
    assert count_of(ops.Loop, graph) == 0


LSTMS = {
    "float": fused_lstm(floats(2, 5, 6), cellClip=0.8),
    "dynamic": fused_lstm(floats(5, 2, 6), 0.003, timeMajor=True),
    "asymmetric": fused_lstm(floats(2, 5, 6), 0.003, asymmetricQuantizeInputs=True),
    "int8": fused_lstm(int8((30, 9, 6), 0.03, 7), 0.003, 2**-11, cellClip=1.7),
    "int8 with a coarse cell": fused_lstm(int8((9, 30, 6), 0.1), 0.01, 2**-9, timeMajor=True),
    "int8 with a fine cell": fused_lstm(int8((30, 9, 6), 0.03), 0.003, 2**-15),
}


@pytest.mark.parametrize("graph", LSTMS.values(), ids=LSTMS)
def test_a_fused_lstm_gives_what_the_reference_kernel_does(graph, saved):
    path, x = saved(graph), seeded(graph.inputs[0])
    imported = import_model(path, Bindings()).graph
    verify_graph(imported)
    state = [np.zeros(value.shape, value.dtype.numpy) for value in imported.inputs[1:]]
    for expected in successive_outputs(path, [x, x]):
        y, *state = interpret(imported, [x, *state])
        assert_same_outputs([y], [expected])


def counted_loop(first, operation, limit=4):
    """Applies an operation to a vector and itself, from round `first` on."""
    x, results = floats(2), [integers(), floats(2)]
    given = [x] if first.data is not None else [first, x]
    main = Graph(given, [("WHILE", [first, x], results, WHILE)], results[1:])
    index, state, following, new = integers(), floats(2), integers(), floats(2)
    kind, settings = operation
    operations = [
        ("ADD", [index, ints(1)], [following], ADD),
        (kind, [state, state], [new], settings),
    ]
    return main, below(limit, floats(2)), Graph([index, state], operations, [following, new])


@pytest.mark.parametrize("first", [1, 4])
def test_the_data_may_decide_how_many_rounds_there_are(first, saved):
    path = saved(*counted_loop(integers(), ("ADD", ADD)))
    checked(path, np.array(first, np.int32), seeded(floats(2)))


def test_a_shape_that_grows_for_an_unknown_number_of_rounds_is_refused(saved):
    with pytest.raises(Error, match="number of rounds is not known"):
        import_model(saved(*counted_loop(integers(), ("CONCATENATION", JOIN))), Bindings())


def test_an_unsupported_operator_in_a_body_is_named(saved):
    path = saved(*counted_loop(ints(0), ("MATRIX_SET_DIAG", None)))
    with pytest.raises(Error, match="unsupported operators: 'MATRIX_SET_DIAG'"):
        import_model(path, Bindings())
    (obstacle,) = survey_tflite(path, Bindings()).obstacles
    assert obstacle.problem == "MATRIX_SET_DIAG is not supported"


def test_a_tensor_of_an_unsupported_type_hides_no_other_obstacle(saved):
    x, handle, words, y, z = (
        floats(4),
        Tensor((), "resource"),
        Tensor((4,), "string"),
        floats(4),
        floats(4),
    )
    operations = [
        ("VAR_HANDLE", [], [handle]),
        ("CAST", [x], [words]),
        ("NEG", [x, x], [y]),
        ("NEG", [x], [z, floats(4)]),
    ]
    path = saved(Graph([x], operations, [words, y, z]))
    with pytest.raises(Error, match="unsupported operators: 'VAR_HANDLE'"):
        import_model(path, Bindings())
    assert [each.problem for each in survey_tflite(path, Bindings()).obstacles] == [
        "VAR_HANDLE is not supported",
        "CAST: tensor 't2': tensors of STRING are not supported",
        "NEG: it cannot take 2 input(s)",
        "NEG: it gives 1 output(s), not 2",
    ]


def test_a_missing_input_and_options_of_another_operator_are_named(saved):
    x, y, z = floats(4), floats(4), floats(4)
    operations = [("SOFTMAX", [None], [y], options("Softmax")), ("SOFTMAX", [x], [z], ADD)]
    found = survey_tflite(saved(Graph([x], operations, [y, z])), Bindings()).obstacles
    assert [each.problem for each in found] == [
        "SOFTMAX: an input that it needs is missing",
        "SOFTMAX: it has another operator's options: AddOptions",
    ]


def test_a_constant_that_does_not_fit_its_shape_is_named(saved):
    short, y = Tensor((4,), data=np.float32([1, 2, 3])), floats(4)
    with pytest.raises(Error, match=r"data of tensor 't0' does not fit its shape \[4\]"):
        import_model(saved(Graph([], [("NEG", [short], [y])], [y])), Bindings())


def function(kind, settings=None, *, leading=(), times=1):
    """A graph that applies one operator to a vector, again and again."""
    values = [floats(4) for _ in range(times + 1)]
    operations = [(kind, [*leading, a], [b], settings) for a, b in pairwise(values)]
    return Graph([*(x for x in leading if x.data is None), values[0]], operations, values[-1:])


def branching(then, otherwise, condition, times=1):
    settings = options("If", thenSubgraphIndex=then, elseSubgraphIndex=otherwise)
    return function("IF", settings, leading=[condition], times=times)


ALWAYS = Tensor((), np.bool_, data=np.array(True))


@pytest.mark.parametrize("holds", [False, True])
def test_a_branch_follows_its_condition(holds, saved):
    path = saved(branching(1, 2, truth()), function("NEG"), function("EXP"))
    assert count_of(ops.If, checked(path, np.array(holds), seeded(floats(4)))) == 1


def test_a_constant_condition_leaves_only_its_branch(saved):
    path = saved(branching(1, 2, ALWAYS, times=2), function("SIN"), function("EXP"))
    assert count_of(ops.If, checked(path, seeded(floats(4)))) == 0


def test_a_composite_is_its_decomposition(saved):
    settings = options(
        "StableHLOComposite",
        name="example.sine",
        decompositionSubgraphIndex=1,
        compositeAttributes=list(flexbuffers.Dumps({})),
    )
    checked(saved(function("STABLEHLO_COMPOSITE", settings), function("SIN")), seeded(floats(4)))


def test_shapes_are_computed_over_a_range_of_sizes(saved):
    x, y = Tensor((1, 2, 3), signature=(-1, 2, 3)), floats()
    shape, batch, flat = integers(3), integers(), integers(2)
    first = options("StridedSlice", shrinkAxisMask=1)
    operations = [
        ("SHAPE", [x], [shape], options("Shape", outType=2)),
        ("STRIDED_SLICE", [shape, ints([0]), ints([1]), ints([1])], [batch], first),
        ("PACK", [batch, ints(6)], [flat], options("Pack", valuesCount=2)),
        ("RESHAPE", [x, flat], [y]),
    ]
    program = rivloom.compile(
        saved(Graph([x], operations, [y])), dims={"t0:0": rivloom.Range(1, 9)}
    )
    assert program.verify({"t0": seeded(floats(7, 2, 3))}).ok


def test_a_subgraph_that_calls_itself_is_refused(saved):
    with pytest.raises(Error, match="nest deeper than the limit of 24"):
        import_model(saved(branching(1, 1, ALWAYS), branching(1, 1, ALWAYS)), Bindings())


def test_a_few_subgraphs_that_stand_for_millions_of_nodes_are_refused(saved):
    callers = [branching(at, at, ALWAYS, times=4) for at in range(1, 9)]
    with pytest.raises(Error, match="limit of 1,000,000 nodes"):
        import_model(saved(*callers, function("NEG")), Bindings())


def test_folded_constants_are_held_to_their_limit(saved, monkeypatch):
    monkeypatch.setattr(limits, "MOST_FOLDED_BYTES", 1000)
    x, many, y = floats(999), integers(), floats()
    operations = [("RANGE", [ints(0), ints(999), ints(1)], [many]), ("NEG", [x], [y])]
    with pytest.raises(Error, match="constants that the model computes exceed"):
        import_model(saved(Graph([x], operations, [y, many])), Bindings())
