"""The limits that docs/models.md states."""

import numpy as np
import pytest
from onnx import helper

from rivloom import Error
from rivloom.frontends import limits
from rivloom.frontends.onnx import import_model
from rivloom.options import Bindings
from support import onnx_models as om
from support.onnx_models import Input, node


def calls(levels, width, last="Neg"):
    """Each function calls the next `width` times."""
    opsets = [helper.make_opsetid("", om.OPSET), helper.make_opsetid("local", 1)]
    functions = []
    for level in range(levels):
        callee = f"f{level + 1}" if level + 1 < levels else last
        domain = "" if callee == "Neg" else "local"
        steps = [node(callee, f"v{at}", f"v{at + 1}", domain=domain) for at in range(width)]
        name = f"f{level}"
        functions.append(helper.make_function("local", name, ["v0"], [f"v{width}"], steps, opsets))
    return om.model([node("f0", "x", "y", domain="local")], {"x": (2,)}, functions=functions)


def branches(depth):
    step = node("Neg", "x", "y0")
    for level in range(depth):
        then = om.graph([step], {}, f"y{level}")
        otherwise = om.graph([node("Abs", "x", f"z{level}")], {}, f"z{level}")
        step = node("If", "c", f"y{level + 1}", then_branch=then, else_branch=otherwise)
    return om.model([step], {"x": (2,), "c": Input((), np.bool_)}, f"y{depth}")


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (calls(12, 10), "limit of 1,000,000 nodes"),
        (calls(25, 1), "deeper than the limit of 24"),
        (calls(2, 1, last="f0"), "a function calls itself"),
        (branches(25), "deeper than the limit of 24"),
        (om.single("Shape", (1 << 21, 1 << 20)), r"input 'x0'.*limit of 2\*\*40 elements"),
        (om.single("Expand", (1,), [1 << 21, 1 << 20]), r"limit of 2\*\*40 elements"),
        (om.single("Neg", (1,) * 33), "33 axes, more than the limit of 32"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_model_beyond_a_limit_is_refused(model, message):
    with pytest.raises(Error, match=message):
        import_model(model, Bindings())


def test_a_model_at_the_limits_is_read():
    for model in (calls(24, 1), branches(24), om.single("Neg", (1,) * 32)):
        assert import_model(model, Bindings()).graph.nodes


def test_computed_constants_are_bounded_but_views_and_stored_ones_are_free(monkeypatch):
    monkeypatch.setattr(limits, "MOST_FOLDED_BYTES", 50_000)

    def chain(op, first, tensors):
        steps = [node(op, f"v{at}", f"v{at + 1}") for at in range(20)]
        return import_model(om.model([first, *steps], tensors, "v20"), Bindings())

    counting = node("Range", "zero stop one", "v0"), {"zero": 0, "stop": 1000, "one": 1}
    chain("Transpose", *counting)
    chain("Neg", node("Identity", "w", "v0"), {"w": np.arange(1000)})
    with pytest.raises(Error, match="constants that the model computes exceed the limit"):
        chain("Neg", *counting)
