"""Model-local functions as machine code: nested, with attribute references and their defaults."""

import numpy as np
import onnx
import pytest

import rivloom
from support.specification import check

FUNCTIONS = """
    <domain: "own", opset_import: ["": 21]>
    Dense <gain: float = 2.0, flip> (a, b, c) => (y, product) {
        y = Gemm <alpha: float = @gain, transB: int = @flip> (a, b, c)
        product = MatMul (a, b)
    }
    <domain: "own", opset_import: ["": 21, "own": 1]>
    Twice <by> (a, b) => (y) {
        h = own.Dense <gain: float = @by> (a, b)
        y = own.Dense <flip = 1> (h, b, a)
    }
    <domain: "own", opset_import: ["": 21, "own": 1]>
    Choose <slope> (c, a, b) => (y) {
        y = If (c) <
            then_branch = yes () => (float[3,3] h) { h = own.Twice <by: float = @slope> (a, b) },
            else_branch = no () => (float[3,3] h) { h = LeakyRelu <alpha: float = @slope> (a) }>
    }
    <domain: "own", opset_import: ["": 21]>
    Filter <steps, offset> (a, b) => (y) {
        shift = Constant <value: tensor = @offset> ()
        maps = Conv <strides: ints = @steps> (a, b)
        y = Add (maps, shift)
    }
    <domain: "own", opset_import: ["": 18]>
    Older (a) => (a, doubled, y) {
        doubled = Add (a, a)
        y = Mul (doubled, a)
    }
"""


def calling(body, inputs="float[3,3] x, float[3,3] w"):
    return onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 21, "own": 1]>'
        f"main ({inputs}) => (float[] y) {{ {body} }} {FUNCTIONS}"
    )


def twice(x, w, by):
    return 2 * (by * x @ w) @ w.T + x


CALLS = {
    "a default": ("y = own.Dense (x, w)", lambda x, w: 2 * x @ w),
    "given attributes": (
        "y = own.Dense <gain = 0.5, flip = 1> (x, w, w)",
        lambda x, w: 0.5 * x @ w.T + w,
    ),
    "a skipped output": ('"", y = own.Dense (w, x, "")', lambda x, w: w @ x),
    "an output that is the input": ("y = own.Older (x)", lambda x, w: x),
    "a skipped output that the body reads": ('a, "", y = own.Older (x)', lambda x, w: 2 * x * x),
    "a reference passed down": ("y = own.Twice <by = 3.0> (x, w)", lambda x, w: twice(x, w, 3)),
    "a reference to nothing leaves the default": (
        "y = own.Twice (x, w)",
        lambda x, w: twice(x, w, 2),
    ),
    "names that the caller uses too": (
        "h = own.Twice <by = 3.0> (x, w) a = Neg (h) y = own.Twice <by = 0.5> (a, h)",
        lambda x, w: twice(-twice(x, w, 3), twice(x, w, 3), 0.5),
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_call_means_its_body_with_its_own_arguments(name):
    body, expected = CALLS[name]
    check(calling(body), expected, target="mcu-scalar")


@pytest.mark.parametrize("condition", [True, False])
def test_a_reference_reaches_into_a_branch(condition):
    check(
        calling("y = own.Choose <slope = 0.25> (c, x, w)", "float[3,3] x, float[3,3] w, bool c"),
        lambda x, w, c: twice(x, w, 0.25) if c else np.maximum(x, x / 4),
        inputs={"c": np.array(condition)},
        target="mcu-scalar",
    )


def test_a_reference_may_be_a_list_or_a_tensor():
    body = "y = own.Filter <steps = [2], offset = float {7}> (x, w)"
    check(
        calling(body, "float[1,1,7] x, float[1,1,3] w"),
        lambda x, w: np.correlate(x[0, 0], w[0, 0])[None, None, ::2] + 7,
    )


def test_a_function_whose_opset_gives_an_operator_another_meaning_is_refused():
    proto = calling("y = own.Older (x)")
    proto.functions[-1].opset_import[0].version = 6
    with pytest.raises(rivloom.Error, match="'Older' uses 'Add' of opset 6"):
        rivloom.compile(proto)
