"""GELU and rotary embeddings are recovered however they are spelled, and lookalikes are not."""

import math
from dataclasses import replace

import pytest
from onnx import helper

from rivloom.expr import walk
from rivloom.graph import ops
from rivloom.graph.passes.recover_gelu import recover_gelu
from rivloom.graph.passes.recover_rotary import recover_rotary
from rivloom.graph.verify import verify_graph
from rivloom.options import Range
from support import compiling
from support import onnx_models as om
from support.importing import imported, primitives, run

SLOPE = math.sqrt(2 / math.pi)
NUMBERS = {
    "half": 0.5,
    "one": 1.0,
    "two": 2.0,
    "three": 3.0,
    "minus": -1.0,
    "huge": 1e8,
    "root2": 2**0.5,
    "root_half": 0.5**0.5,
    "slope": SLOPE,
    "cubic": 0.044715,
    "both": SLOPE * 0.044715,
    "twice": 2 * SLOPE,
    "rough": 1.414,
    "quick": 1.702,
}


def spelled(text, tensors, outputs="y", **options):
    """A model from lines such as `y = Concat a b axis=-1`, with semicolons between them."""
    nodes = []
    for line in text.split(";"):
        result, _, op, *words = line.split()
        attributes = {w.split("=")[0]: int(w.split("=")[1]) for w in words if "=" in w}
        inputs = " ".join(word for word in words if "=" not in word)
        nodes.append(om.node(op, inputs, result.replace(",", " "), **attributes))
    used = {name for node in nodes for name in node.input}
    return om.model(nodes, {n: t for n, t in tensors.items() if n in used}, outputs, **options)


def after(recover, proto, **dims):
    """The graph after the pass, once it has been held to onnxruntime's results."""
    before = imported(proto, **dims)
    model = replace(before, graph=recover(before.graph))
    verify_graph(model.graph)
    sizes = dict.fromkeys(dims, 3)
    feeds = om.random_inputs(proto, sizes)
    om.assert_same_outputs(run(model, feeds, sizes), om.run_onnxruntime(proto, feeds), 1e-6)
    return model.graph


def gelus(graph):
    formulas = [node.op.expr for node in graph.nodes if isinstance(node.op, ops.Elementwise)]
    return [part.op for each in formulas for part in walk(each) if part.op.startswith("gelu")]


ERF = "u = Div x root2; e = Erf u; "
CUBE = "p = Pow x three; q = Mul p cubic; r = Add x q; "
TANH = CUBE + "u = Mul r slope; e = Tanh u; "
FINISH = "s = Add e one; m = Mul x s; y = Mul m half"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("gelu", ERF + FINISH),
        ("gelu", "u = Mul root_half x; e = Erf u; s = Add one e; h = Mul half x; y = Mul s h"),
        ("gelu", ERF + "s = Add e one; h = Div s two; y = Mul x h"),
        ("gelu", "h = Mul x half; u = Mul h root2; e = Erf u; m = Mul h e; y = Add m h"),
        ("gelu", "y = Gelu x"),
        ("gelu_tanh", TANH + FINISH),
        (
            "gelu_tanh",
            "a = Mul x slope; b = Mul cubic x; c = Mul b x; d = Add one c; u = Mul a d;"
            "e = Tanh u;" + FINISH,
        ),
        (
            "gelu_tanh",
            "a = Mul x x; b = Mul a x; c = Mul b both; d = Mul x slope; u = Add c d;"
            "e = Tanh u;" + FINISH,
        ),
        ("gelu_tanh", CUBE + "u = Mul r twice; e = Sigmoid u; y = Mul x e"),
    ],
)
def test_every_spelling_of_gelu_becomes_one_node(name, text):
    graph = after(recover_gelu, spelled(text, {"x": (4, 16), **NUMBERS}))
    assert (primitives(graph), gelus(graph)) == (["Elementwise"], [name])


def test_the_operator_s_tanh_form_is_recovered():
    assert gelus(after(recover_gelu, om.single("Gelu", (9,), approximate="tanh"))) == ["gelu_tanh"]


@pytest.mark.parametrize(
    ("op", "inputs", "name"),
    [
        ("Gelu", 1, "gelu"),
        ("BiasGelu", 2, "gelu"),
        ("FastGelu", 1, "gelu_tanh"),
        ("FastGelu", 2, "gelu_tanh"),
    ],
)
def test_onnxruntime_s_own_operators_are_recovered(op, inputs, name):
    proto = om.single(op, *[(4, 9), om.weights(9)][:inputs], domain="com.microsoft")
    proto.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    assert gelus(after(recover_gelu, proto)) == [name]


def test_work_before_and_after_a_gelu_stays():
    text = "w = Gelu z; x = Add w one;" + ERF + FINISH + "; out = Mul y two"
    graph = after(recover_gelu, spelled(text, {"z": (9,), **NUMBERS}, "out x"))
    assert (len(graph.nodes), gelus(graph)) == (4, ["gelu", "gelu"])


@pytest.mark.parametrize(
    "text",
    [
        ERF.replace("root2", "rough") + FINISH,
        ERF.replace("Erf", "Tanh") + FINISH,
        ERF + FINISH.replace("Add", "Sub"),
        ERF + FINISH.replace("half", "two"),
        ERF + FINISH.replace("Mul x", "Mul z"),
        ERF.replace("x root2", "root2 x") + FINISH,
        TANH.replace("three", "two") + FINISH,
        "u = Mul x quick; e = Sigmoid u; y = Mul x e",
        "a = Add x huge; b = Sub a huge; u = Div b root2; e = Erf u;" + FINISH,
    ],
)
def test_what_only_resembles_gelu_is_left(text):
    assert not gelus(after(recover_gelu, spelled(text, {"x": (9,), "z": (9,), **NUMBERS})))


def test_a_gelu_is_left_if_its_erf_is_needed_anyway():
    assert not gelus(after(recover_gelu, spelled(ERF + FINISH, {"x": (9,), **NUMBERS}, "y e")))


@pytest.mark.parametrize(("target", "curve"), [("spacemit-k1", ERF), ("asic61", TANH)])
def test_gelu_joins_the_product_before_it_and_does_not_divide(target, curve, tmp_path):
    tensors = {"a": (4, 8), "w": om.weights(8, 32), "b": om.weights(32), **NUMBERS}
    proto = spelled("t = MatMul a w; x = Add t b;" + curve + FINISH, tensors)
    program = compiling.check(proto, target=target, tolerance=1e-6)
    program.save(tmp_path)
    assert len(compiling.layers(program)) == 1
    assert "fdiv" not in (tmp_path / "model.s").read_text()


ROTARY = {
    "x": (2, 3, 8),
    "z": (2, 3, 8),
    "cos": (3, 8),
    "sin": (3, 8),
    "c": (3, 4),
    "s": (3, 4),
    **{f"n{n}": [n] for n in range(9)},
    "last": [-1],
    "flat": [0, 0, -1],
    "minus": -1.0,
}
HALVES = "a = Slice x n0 n4 last; b = Slice x n4 n8 last; "
NEIGHBOURS = "a = Slice x n0 n8 last n2; b = Slice x n1 n8 last n2; "
SUM = "p = Mul x cos; q = Mul r sin; y = Add p q"
TURN = "ac = Mul a c; bs = Mul b s; as = Mul s a; bc = Mul b c; u = Sub ac bs; v = Add as bc; "
STACK = "u1 = Unsqueeze u last; v1 = Unsqueeze v last; w = Concat u1 v1 axis=-1; "
ROTATE_HALF = HALVES + "m = Neg b; r = Concat m a axis=-1; " + SUM
CONCATENATED = HALVES + TURN + "y = Concat u v axis=-1"
ROTATE_PAIRS = NEIGHBOURS + "u = Neg b; v = Identity a;" + STACK + "r = Reshape w flat;" + SUM
ROTATIONS = [
    ROTATE_HALF,
    CONCATENATED,
    ROTATE_PAIRS,
    NEIGHBOURS + TURN + STACK + "y = Reshape w flat",
    "a,b = Split x axis=-1 num_outputs=2; m = Mul minus a; r = Concat b m axis=-1;"
    "p = Mul cos x; q = Mul sin r; y = Sub p q",
    HALVES + "m = Neg a; r = Concat b m axis=-1; " + SUM,  # the opposite way round
]
TABLES = {
    name: om.weights(*ROTARY[name], seed=len(name) + ord(name[0]))
    for name in ("cos", "sin", "c", "s")
}


def rotaries(graph):
    return [node.op.name for node in graph.nodes if isinstance(node.op, ops.Composite)]


@pytest.mark.parametrize("tables", [{}, TABLES], ids=["computed", "constant"])
@pytest.mark.parametrize("text", ROTATIONS)
def test_every_spelling_of_a_rotation_becomes_one_node_and_views(text, tables):
    graph = after(recover_rotary, spelled(text, ROTARY | tables))
    assert rotaries(graph) == ["rotary"]
    assert set(primitives(graph)) <= {"Composite", "View"}


@pytest.mark.parametrize("text", ROTATIONS[:4])
def test_a_rotation_is_recovered_for_any_number_of_positions(text):
    shapes = {"x": (2, "n", 8), "cos": ("n", 8), "sin": ("n", 8), "c": ("n", 4), "s": ("n", 4)}
    assert rotaries(after(recover_rotary, spelled(text, ROTARY | shapes), n=Range(1, 5)))


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("turned", [8, 4])
def test_the_rotary_operator_is_recovered(interleaved, turned):
    tables = [om.weights(5, turned // 2, seed=seed) for seed in (1, 2)]
    options = {"interleaved": interleaved, "rotary_embedding_dim": turned, "opset": 23}
    proto = om.single("RotaryEmbedding", (1, 2, 3, 8), *tables, [[4, 0, 2]], **options)
    assert rotaries(after(recover_rotary, proto)) == ["rotary"]


@pytest.mark.parametrize(
    "text",
    [
        ROTATE_HALF.replace("Neg", "Identity"),
        ROTATE_HALF.replace("Neg", "Abs"),
        ROTATE_HALF.replace("m a axis", "a m axis"),
        ROTATE_HALF.replace("Mul x cos", "Mul z cos"),
        ROTATE_HALF.replace("Mul r sin", "Div r sin"),
        ROTATE_HALF.replace("Add p q", "Max p q"),
        ROTATE_HALF.replace("n0 n4", "n0 n3").replace("n4 n8", "n3 n8"),
        ROTATE_HALF.replace("n0 n4", "n1 n5"),
        CONCATENATED.replace("Sub", "Add"),
        CONCATENATED.replace("Mul b c", "Mul a c"),
    ],
)
@pytest.mark.parametrize("tables", [{}, TABLES], ids=["computed", "constant"])
def test_what_only_resembles_a_rotation_is_left(text, tables):
    assert not rotaries(after(recover_rotary, spelled(text, ROTARY | tables)))


def test_tables_that_differ_between_the_halves_are_not_taken_for_one():
    tensors = ROTARY | TABLES | {"other": om.weights(3, 4, seed=9)}
    proto = spelled(CONCATENATED.replace("Mul b c", "Mul b other"), tensors)
    assert not rotaries(after(recover_rotary, proto))


@pytest.mark.parametrize("text", [ROTATE_HALF, CONCATENATED, ROTATE_PAIRS])
@pytest.mark.parametrize(("rest", "axis"), [(4, 2), (3, 2), (8, 1)])
def test_what_is_appended_to_a_rotation_keeps_its_place(text, rest, axis):
    tensors = ROTARY | TABLES | {"z": (2, 3, rest)}
    proto = spelled(f"{text}; out = Concat y z axis={axis}", tensors, "out")
    graph = after(recover_rotary, proto)
    assert rotaries(graph) == ["rotary"]
    assert ("Concat" in primitives(graph)) == (rest != 4)


def test_turning_part_of_a_head_takes_one_layer():
    text = ROTATE_PAIRS + "; head = Concat y z axis=-1; out = MatMul head k"
    program = compiling.check(spelled(text, ROTARY | TABLES | {"k": (2, 16, 8)}, "out"))
    assert compiling.layers(program) == ["concat", "matmul"]


@pytest.mark.parametrize(
    ("target", "text"), [("spacemit-k1", ROTATE_HALF), ("asic61", ROTATE_PAIRS)]
)
def test_a_rotation_is_one_kernel(target, text):
    proto = spelled(text + "; out = MatMul y k", ROTARY | {"k": (2, 8, 8)}, "out")
    assert compiling.layers(compiling.check(proto, target=target)) == ["elementwise", "matmul"]
