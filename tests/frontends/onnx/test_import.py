"""Files, names, and what is said about a model that cannot be imported."""

import contextlib
import mmap

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from rivloom.errors import Error
from rivloom.frontends.onnx import import_model
from rivloom.graph.verify import verify_graph
from rivloom.options import Bindings, Range
from support.importing import imported, primitives
from support.onnx_models import Input, graph, model, node, single, weights

IMAGE, FILTERS = (1, 2, 6, 6), weights(2, 2, 3, 3)


def small_network():
    nodes = [
        node("Conv", "x w b", "features", name="stem", pads=[1, 1, 1, 1]),
        node("Relu", "features", "active"),
        node("AveragePool", "active", "pooled", kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1),
        node("Reshape", "pooled flat", "vector"),
        node("Softmax", "vector", "y", axis=1),
    ]
    return model(nodes, {"x": IMAGE, "w": FILTERS, "b": weights(2), "flat": [0, -1]})


def test_values_and_nodes_keep_the_models_names():
    result = imported(small_network())
    named = [n.output.name for n in result.graph.nodes if n.output.name]
    assert named == ["features", "active", "pooled", "vector", "y"]
    assert [n.sources for n in result.graph.nodes[:3]] == [("stem",), ("stem",), ("active",)]
    assert result.output_names == ("y",)


def test_an_initializer_is_never_an_input():
    proto = small_network()
    proto.graph.input.append(helper.make_tensor_value_info("w", TensorProto.FLOAT, FILTERS.shape))
    assert [value.name for value in imported(proto).graph.inputs] == ["x"]


def test_nodes_may_come_in_any_order():
    proto = model([node("Softmax", "a", "y"), node("Relu", "x", "a")], {"x": (3,)})
    assert primitives(imported(proto).graph) == ["Elementwise", "Composite"]


def test_the_text_format_is_read(tmp_path):
    path = tmp_path / "net.onnxtxt"
    path.write_text('<ir_version: 10, opset_import: ["": 21]> g (float[3] x) => (y) {y = Relu(x)}')
    assert primitives(import_model(path, Bindings()).graph) == ["Elementwise"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"", "the file is empty"),
        (small_network().SerializeToString()[:200], "truncated"),
        (small_network().SerializeToString()[:-6], "truncated"),
        (small_network().SerializeToString().replace(b"stem", b"st\xffm"), "not valid UTF-8"),
        (b"just some words\n", "not an ONNX model"),
        (b"PK\x03\x04 and so on", "zip archive"),
        (b"\x1c\0\0\0TFL3", "TFLite"),
    ],
    ids=["missing", "empty", "cut", "cut between fields", "name", "text", "zip", "tflite"],
)
def test_a_file_that_is_no_model_is_refused_by_name(tmp_path, content, message):
    path = tmp_path / "net.onnx"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(Error, match=f"net.onnx: .*{message}"):
        import_model(path, Bindings())


@pytest.fixture
def external(tmp_path):
    path = tmp_path / "model" / "net.onnx"
    path.parent.mkdir()
    onnx.save(small_network(), path, save_as_external_data=True, location="w.bin", size_threshold=0)
    return path


def test_external_data_is_mapped_not_copied(external, monkeypatch):
    monkeypatch.chdir(external.parent)
    conv = import_model(external.relative_to(external.parent), Bindings()).graph.nodes[0]
    owner = conv.inputs[1].data
    np.testing.assert_array_equal(owner, FILTERS)
    while isinstance(owner, np.ndarray):
        owner = owner.base
    assert isinstance(owner.obj, mmap.mmap)


def test_missing_or_short_external_data_is_refused(external):
    data = external.with_name("w.bin")
    data.write_bytes(data.read_bytes()[:100])
    with pytest.raises(Error, match=r"tensor 'w'.*'w.bin' has 100 bytes but needs 144"):
        import_model(external, Bindings())
    data.unlink()
    with pytest.raises(Error, match=r"'w.bin' is missing"):
        import_model(external, Bindings())


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_external_data_may_not_leave_the_folder(external, tmp_path, way):
    outside = external.with_name("w.bin").rename(tmp_path / "w.bin")
    external.with_name("link").symlink_to(outside)
    location = {"relative": "../w.bin", "absolute": str(outside), "link": "link"}[way]
    proto = onnx.load(external, load_external_data=False)
    for tensor in proto.graph.initializer:
        tensor.external_data[0].value = location
    external.write_bytes(proto.SerializeToString())
    with pytest.raises(Error, match="outside the model's folder"):
        import_model(external, Bindings())
    with pytest.raises(Error, match="Pass the model's path"):
        import_model(proto, Bindings())


def test_unknown_operators_are_listed_all_at_once():
    inner = graph([node("Warp", "x", "c", domain="acme")], {}, "c")
    nodes = [
        node("Frobnicate", "x", "a"),
        node("Frobnicate", "a", "b"),
        node("If", "p", "y", then_branch=inner, else_branch=inner),
    ]
    with pytest.raises(Error, match=r"'Frobnicate' \(node 'a' and 1 more\), 'acme.Warp'"):
        imported(model(nodes, {"x": (3,), "p": True}))


REFUSALS = {
    "'auto_pad' is 'SAME'.*It can be": single("Conv", IMAGE, FILTERS, auto_pad="SAME"),
    "'group' must be of type int, not float": single("Conv", IMAGE, FILTERS, group=1.0),
    "no attribute 'stride'": single("Conv", IMAGE, FILTERS, stride=[1, 1]),
    "'strides' has 1 values where 2": single("Conv", IMAGE, FILTERS, strides=[1]),
    "must be positive": single("Conv", IMAGE, FILTERS, strides=[0, 1]),
    "channels do not fit": single("Conv", (1, 3, 6, 6), FILTERS),
    "one value for each channel": single("Conv", IMAGE, FILTERS, weights(3)),
    "input 'W' is missing": single("Conv", IMAGE, None, weights(2)),
    "'kernel_shape' is missing": single("MaxPool", IMAGE),
    "larger than the input": single("MaxPool", IMAGE, kernel_shape=[7, 7]),
    "cannot take 1 input": single("Add", (3,)),
    "do not broadcast": single("Add", (3,), (4,)),
    "mix float and int64": single("Add", (3,), [1]),
    "cannot be of type int64": single("Exp", Input((3,), np.int64)),
    "cannot be multiplied": single("MatMul", (2, 3), (4, 5)),
    r"cannot reshape \[2, 3\] to \[4, -1\]": single("Reshape", (2, 3), [4, -1]),
    "'shape' is computed at run time": single("Reshape", (2, 3), Input((2,), np.int64)),
    "has no axis 2": single("Softmax", (2, 3), axis=2),
    "index 3 lies outside": single("Gather", (3,), [0, 3]),
    "negative size": single("Expand", (1,), [-2]),
    "more than the limit": single("Expand", (1,), [2**30, 2**30]),
    r"shape \[-2\] has a negative size": single("ConstantOfShape", [-2]),
    "999 is not one of ONNX's element types": single("Cast", (3,), to=999),
    "training mode": single("Dropout", (3,), 0.5, True),
    "string are not supported": single("Cast", (3,), to=TensorProto.STRING),
    "'value_string' is not supported": single("Constant", value_string="text"),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_bad_node_is_refused_by_name(message):
    with pytest.raises(Error, match=rf"node 'it' \(\w+\): .*{message}"):
        imported(REFUSALS[message])


def test_a_broken_graph_is_refused():
    with pytest.raises(Error, match="nothing in the model defines 'ghost'"):
        imported(model([node("Relu", "ghost", "y")], {"x": (3,)}))
    with pytest.raises(Error, match="cycle"):
        imported(model([node("Relu", "y", "a"), node("Relu", "a", "y")], {"x": (3,)}))
    with pytest.raises(Error, match="opset 99 is not supported"):
        imported(single("Relu", (3,), opset=99))


def test_a_range_is_refused_where_a_size_must_be_fixed():
    with pytest.raises(Error, match="Fix it with --dim"):
        imported(single("Resize", ("n",), None, [2.0], mode="linear"), n=Range(2, 9))


def test_a_corrupted_file_gives_a_sound_graph_or_a_refusal(tmp_path):
    rng, path = np.random.default_rng(0), tmp_path / "net.onnx"
    original = np.frombuffer(small_network().SerializeToString(), np.uint8)
    for _ in range(400):
        damaged = original.copy()
        damaged[rng.integers(len(damaged), size=2)] = rng.integers(256, size=2)
        path.write_bytes(damaged.tobytes())
        with contextlib.suppress(Error):
            verify_graph(import_model(path, Bindings()).graph)
