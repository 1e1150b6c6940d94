"""Models of one of Rivloom's own operators, in ONNX's text syntax."""

import json

import numpy as np
import onnx

import rivloom


def tensor_text(array, name):
    array = np.asarray(array)
    type = onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(array.dtype)).lower()
    return f"{type}[{','.join(map(str, array.shape))}] {name}"


def saved(folder, text, name="model"):
    path = folder / f"{name}.onnxtxt"
    path.write_text(text, encoding="utf-8")
    return path


def compiled(folder, operator, inputs, expected, constants=(), target="spacemit-k1", **attributes):
    """The machine code's results, which `verify` and the eager call must give too. The inputs are
    the first of `inputs`, the `constants`, and then the others."""
    given = {f"x{at}": x for at, x in enumerate(inputs)}
    known = {f"c{at}": np.asarray(x, np.float32) for at, x in enumerate(constants)}
    results = {f"y{at}": y for at, y in enumerate(expected)}
    first, *later = given
    ports = [", ".join(tensor_text(x, n) for n, x in each.items()) for each in (given, results)]
    stored = (
        f"{tensor_text(x, n)} = {{{json.dumps(x.ravel().tolist())[1:-1]}}}"
        for n, x in known.items()
    )
    settings = ", ".join(f"{name} = {json.dumps(value)}" for name, value in attributes.items())
    operands = ", ".join([first, *known, *later])
    call = f"rivloom.{operator}{f'<{settings}>' * bool(settings)}({operands})"
    text = f"m ({ports[0]}) => ({ports[1]}) <{', '.join(stored)}>"
    text += f" {{ {', '.join(results)} = {call} }}"
    program = rivloom.compile(saved(folder, text.replace("<> ", "")), target)
    verification = program.verify(given)
    assert verification.ok, verification.outputs
    outputs = list(verification.result.outputs.values())
    domain, name = operator.split(".")
    eager = getattr(getattr(rivloom, domain), name)(
        inputs[0], *constants, *inputs[1:], **attributes
    )
    for ours, at_once in zip(outputs, eager if isinstance(eager, tuple) else [eager], strict=True):
        assert_close(ours, at_once, 0 if ours.dtype == np.uint8 else None, 1e-4)
    return outputs


def assert_close(actual, expected, steps=None, share=1e-5):
    """Within so many `steps`, or else a `share` of the largest element."""
    assert actual.shape == expected.shape, (actual.shape, expected.shape)
    allowed = share * np.abs(expected).max() if steps is None else steps
    np.testing.assert_allclose(actual.astype(float), expected.astype(float), rtol=0, atol=allowed)
