"""A chain of float models as one ONNX model, so that calibration data can be the first one's."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import chain

import onnx
import onnx_ir as ir

from rivloom.frontends.formats import SourceModel
from rivloom.frontends.onnx.definitions import in_opset
from rivloom.frontends.onnx.reader import read_model, refusing
from rivloom.frontends.onnx.text import IR_VERSION, OPSET
from rivloom.graph.wiring import Wires


def joined_onnx(sources: Mapping[str, SourceModel], wires: Wires) -> onnx.ModelProto:
    """Named as in any chain. Its inputs and outputs are those without a wire."""
    models = {}
    for name, source in sources.items():
        with refusing(name):
            models[name] = ir.external_data.load_to_model(read_model(source))
    opset = max(OPSET, *(model.opset_imports.get("", 0) for model in models.values()))
    whole = onnx.GraphProto(name="chain")
    opsets = {"": opset}
    for name, model in models.items():
        with refusing(name):
            model = in_opset(model, opset)
            _rename(model.graph, name, wires)
        opsets |= model.opset_imports
        whole.MergeFrom(ir.serde.serialize_graph(model.graph))
    inner = {*map(str, wires.values())}
    for ports in (whole.input, whole.output):
        for at in reversed([at for at, port in enumerate(ports) if port.name in inner]):
            del ports[at]
    imports = [onnx.helper.make_opsetid(*pair) for pair in opsets.items()]
    version = max(IR_VERSION, *(model.ir_version for model in models.values()))
    return onnx.helper.make_model(whole, opset_imports=imports, ir_version=version)


def _rename(graph: ir.Graph, prefix: str, wires: Wires) -> None:
    """A wired input takes the name of the output that it is."""
    inputs = {value.name or "": value for value in graph.inputs}
    for body in (graph, *graph.subgraphs()):
        made = (value for node in body for value in node.outputs)
        for value in dict.fromkeys(chain(body.inputs, body.initializers.values(), made)):
            value.name = value.name and f"{prefix}.{value.name}"
        for node in body:
            node.name, node.overload = node.name and f"{prefix}.{node.name}", ""
    for end, source in wires.items():
        if end.model == prefix:
            inputs[end.port].name = str(source)
