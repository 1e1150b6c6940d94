"""What a visitor may ask for. None of it can name a file or a program: a target file could carry
C, and PyTorch's and Keras's files can carry Python."""

from __future__ import annotations

from typing import Annotated, Literal, get_args

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError, field_validator

from rivloom.errors import Error
from rivloom.targets import DEFAULT_TARGET, built_in_targets

Precision = Literal["fp32", "fp16", "bf16", "int8", "fp8", "fp4", "int4"]
PRECISIONS = get_args(Precision)
MODEL_NAME = r"[0-9a-f]{64}\.(onnx|tflite)"
"""Of an upload: its SHA-256, and its format."""


class Request(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    text: str = ""
    model: Annotated[str, Field(pattern=f"^{MODEL_NAME}$")] | None = None
    """In place of the text."""
    target: str = DEFAULT_TARGET
    precision: Precision = "fp32"
    dims: dict[str, PositiveInt] = {}
    run: bool = False

    @field_validator("target")
    @classmethod
    def _is_built_in(cls, name: str) -> str:
        if name not in built_in_targets():
            raise ValueError("it is not a built-in target")
        return name


def parse_request(content: bytes) -> Request:
    try:
        return Request.model_validate_json(content)
    except ValidationError as error:
        problem = error.errors()[0]
        raise Error(
            f"{'.'.join(map(str, problem['loc'])) or 'the request'}: {problem['msg']}"
        ) from None
