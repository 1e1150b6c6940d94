"""What the exporters share: their result, its check, and what to say when one cannot work."""

from __future__ import annotations

import io
import logging
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from rivloom.errors import Error, excerpt
from rivloom.expr import Array
from rivloom.frontends.formats import format_of
from rivloom.options import Range

if TYPE_CHECKING:
    import onnx

MOST_BYTES = (1 << 31) - (1 << 24)
"""Of an export's weights. It is one protobuf message, which holds 2 GiB with the graph."""

_TOLERANCE = 1e-3
"""Of an output's largest value. It is to catch a wrong export, and two runtimes round apart."""
_ROUNDINGS = 16


@dataclass(frozen=True)
class Export:
    model: onnx.ModelProto
    origin: str | None
    """An absolute path or `hf:ORG/NAME`; None for a model in memory."""
    notices: tuple[str, ...] = ()
    state: Mapping[str, str] = field(default_factory=dict)
    """As with `--state`, what the model is known to carry from call to call."""
    dims: Mapping[str, int | Range] = field(default_factory=dict)
    """Unless the user says otherwise."""


def require_size(where: str, weight_bytes: int) -> None:
    if weight_bytes > MOST_BYTES:
        raise Error(
            f"{where} has {weight_bytes:,} bytes of weights, and an export holds 2 GiB. "
            "Save it as ONNX with external data, and compile that file."
        )


@contextmanager
def foreign_code(failure: str) -> Iterator[None]:
    """Keeps a framework's chatter off the terminal, and turns what it raises into a refusal."""
    level = logging.root.manager.disable
    logging.disable()
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            redirect_stdout(io.StringIO()),
            redirect_stderr(io.StringIO()),
        ):
            yield
    except Error:
        raise
    except Exception as error:  # a model's own code runs here, and may raise anything
        raise Error(f"{failure}: {root_cause(error)}") from error
    finally:
        logging.disable(level)


def root_cause(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    lines = re.sub(r"\x1b\[[0-9;]*m", "", str(error)).strip().splitlines()
    return excerpt(lines[0]) if lines else type(error).__name__


def check_export(
    model: onnx.ModelProto, framework: str, inputs: Mapping[str, Array], expected: Sequence[Array]
) -> tuple[str, ...]:
    """`verify` holds a program to the export, so the export is held to the framework here.

    Gives notices.
    """
    try:
        outputs = format_of(model).run(model, inputs, ())
    except Error as error:
        return (f"The export was not compared with {framework}: {error}",)
    if len(outputs) != len(expected):
        return (f"The export was not compared with {framework}: their outputs do not pair up.",)
    for (name, actual), wanted in zip(outputs.items(), expected, strict=True):
        if not _agree(np.asarray(actual), wanted):
            raise Error(
                f"the ONNX export's output {name!r} differs from {framework}'s own. "
                "Export the model yourself, check the result, and compile that file."
            )
    return ()


def _agree(actual: Array, wanted: Array) -> bool:
    if actual.shape != wanted.shape or wanted.dtype.kind != "f":
        return np.array_equal(actual, wanted)
    share = max(_TOLERANCE, _ROUNDINGS * float(np.finfo(wanted.dtype).eps))
    largest = float(np.abs(wanted[np.isfinite(wanted)]).max(initial=0))
    return np.allclose(actual, wanted, rtol=0, atol=share * largest, equal_nan=True)
