"""Restates attention's softmax as steps on bytes, which an accelerator with tables can take.

    scores - their row's maximum  ->  exp  ->  times the values  ->  over the row's sum

Dividing last also keeps the weights precise: the largest of every row takes the top code.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import onnx_ir as ir

from rivloom.quantizer.editing import Editor, remove_unused, set_input
from rivloom.quantizer.formats import FORMATS
from rivloom.quantizer.layers import name_of, operand, rank_of
from rivloom.quantizer.placement import Site

_NEGLIGIBLE = 6.5
"""This far below the maximum, a weight rounds to 0. So does whatever a mask has sent lower."""


def split_softmaxes(model: ir.Model) -> None:
    for node in list(model.graph):
        if node.op_type == "Softmax" and (product := _product_after(node)):
            _split(model, node, product)
    remove_unused(model.graph)
    model.graph.sort()


def _product_after(softmax: ir.Node) -> ir.Node | None:
    """PyTorch's exporter replaces the NaNs of a row that is all masked. The steps give none."""
    weights, rank = softmax.outputs[0], rank_of(softmax.outputs[0]) or 0
    readers = sorted(weights.consumers(), key=lambda node: node.op_type)
    if [node.op_type for node in readers] == ["IsNaN", "Where"] and not weights.is_graph_output():
        test, choice = readers
        is_guard = choice.inputs[0] is test.outputs[0] and choice.inputs[2] is weights
        weights = choice.outputs[0]
        readers = list(weights.consumers()) if is_guard and len(test.outputs[0].uses()) == 1 else []
    is_last = rank > 2 and softmax.attributes.get_int("axis", -1) in (-1, rank - 1)
    if not is_last or weights.is_graph_output() or [x.op_type for x in readers] != ["MatMul"]:
        return None
    left, right = (operand(readers[0], slot) for slot in range(2))
    weighs_values = left is weights and right is not weights and right.const_value is None
    return readers[0] if weighs_values else None


def _split(model: ir.Model, softmax: ir.Node, product: ir.Node) -> None:
    editor, scores, stem = Editor(model.graph), operand(softmax, 0), name_of(softmax.outputs[0])
    add, reduced = partial(editor.node, product), partial(editor.reduced, product)

    shifted = add("Sub", [scores, reduced("ReduceMax", scores, f"{stem}_peak")], f"{stem}_shifted")
    powers = add("Exp", [shifted], f"{stem}_powers")
    share = add("Reciprocal", [reduced("ReduceSum", powers, f"{stem}_total")], f"{stem}_share")
    set_input(product, 0, add("MatMul", [powers, operand(product, 1)], f"{stem}_weighted"))
    set_input(product, 1, share)
    product.op_type = "Mul"


def softmax_sites(node: ir.Node) -> Iterator[Site]:
    """Those of the steps, if the node is their `Exp`. The rows' maxima settle every scale."""
    shift = operand(node, 0).producer() if node.op_type == "Exp" else None
    peak = operand(shift, 1).producer() if shift and shift.op_type == "Sub" else None
    if not (shift and peak and peak.op_type == "ReduceMax" and peak.inputs[0] is shift.inputs[0]):
        return
    spans = {
        operand(shift, 0): lambda low, high: (low - _NEGLIGIBLE, high),
        shift.outputs[0]: lambda low, high: (low - _NEGLIGIBLE - high, 0.0),
        node.outputs[0]: lambda low, high: (0.0, 1.0),
    }
    for value, span in spans.items():
        yield Site(FORMATS["int8"], (name_of(value),), (), (name_of(peak.outputs[0]),), span)
