"""What `report.json` says. With the image and the target, it is all that a run needs.

`docs/output.md` describes each key. Later versions may add keys, and leave these as they are.
"""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np
from pydantic import TypeAdapter, ValidationError

from rivloom.compiled import CORE, CustomUse
from rivloom.errors import Error, suggestion
from rivloom.expr import Array
from rivloom.expr.dtypes import DTYPES, from_numpy
from rivloom.graph.wiring import Seam
from rivloom.output.chip import Chip, Simulation
from rivloom.output.formulas import Formula, evaluate
from rivloom.output.names import EXPORT

FORMAT_VERSION = 1

Sizes = Mapping[str, int]
"""The value of each dimension in one run, by its symbol."""


@dataclass(frozen=True)
class Const:
    """An input of the source model that was fixed."""

    name: str
    type: str
    shape: tuple[int, ...]
    values: tuple[int | float | str, ...]
    """In row-major order, or one for all. JSON has no `inf` or `nan`, so those are strings."""

    def __post_init__(self) -> None:
        if self.type not in DTYPES or len(self.values) not in (1, math.prod(self.shape)):
            raise ValueError(f"the values of {self.name!r} do not fit its type and shape")

    @staticmethod
    def of(name: str, array: Array) -> Const:
        dtype = from_numpy(array.dtype)
        assert dtype is not None
        elements = array.ravel() if any(array.strides) else array.flat[:1]
        numbers = map(float if dtype.is_float else int, elements)
        values = tuple(number if math.isfinite(number) else str(number) for number in numbers)
        return Const(name, dtype.name, array.shape, values)

    @property
    def array(self) -> Array:
        numbers = [float(value) if isinstance(value, str) else value for value in self.values]
        return np.resize(np.array(numbers, DTYPES[self.type].numpy), self.shape)


@dataclass(frozen=True)
class Source:
    path: str | None
    """Absolute, or `hf:ORG/NAME`; None for a model that was never a file."""
    sha256: str
    runtime: str = "onnxruntime"
    """What gives the results that the program is verified against."""
    consts: tuple[Const, ...] = ()
    export_sha256: str | None = None
    """Of `export_file`, if the model was exported or fetched. `verify` then compares with that."""
    export_file: str = EXPORT
    models: dict[str, Source] = field(default_factory=dict)
    """If several were fused into one: each, in order."""
    seams: dict[str, Seam] = field(default_factory=dict)

    @staticmethod
    def of_chain(models: Mapping[str, Source], seams: Mapping[str, Seam]) -> Source:
        digest = hashlib.sha256("".join(x.sha256 for x in models.values()).encode()).hexdigest()
        runtime = " and ".join(dict.fromkeys(each.runtime for each in models.values()))
        return Source(None, digest, runtime, models=dict(models), seams=dict(seams))


@dataclass(frozen=True)
class Dimension:
    name: str
    symbol: str
    """What formulas call it."""
    low: int
    high: int


@dataclass(frozen=True)
class Tensor:
    name: str
    type: str
    shape: tuple[Formula, ...]
    step: float = field(default=0.0, kw_only=True)
    """One quantization step, if the model leaves this tensor's rounding open. Otherwise 0."""
    relative_step: float = field(default=0.0, kw_only=True)
    """The same for a narrow float, as a share of the element."""
    sum_error: float = field(default=0.0, kw_only=True)
    """What narrow partial sums may add, as a share of the largest element here or in `sums`."""
    sums: str = field(default="", kw_only=True)
    """The model's tensor of those sums, before any activation."""

    def __post_init__(self) -> None:
        if self.type not in DTYPES:
            raise ValueError(f"{self.type!r} is not an element type")

    @property
    def type_text(self) -> str:
        return f"{self.type}[{', '.join(map(str, self.shape))}]"

    @property
    def numpy(self) -> np.dtype[Any]:
        return DTYPES[self.type].numpy

    def bytes_at(self, sizes: Sizes) -> int:
        return -(-math.prod(self.shape_at(sizes)) * DTYPES[self.type].bits // 8)

    def stored(self, array: Array) -> Array:
        """The bytes of a row-major array. Narrow elements are packed, the first in the low bits."""
        codes, bits = array.reshape(-1).view(np.uint8), DTYPES[self.type].bits
        if bits >= 8:
            return codes
        return np.packbits(np.unpackbits(codes[:, None], 1, bits, "little"), None, "little")

    def loaded(self, content: Array, sizes: Sizes) -> Array:
        """The inverse of `stored`, as a copy."""
        shape, bits = self.shape_at(sizes), DTYPES[self.type].bits
        content = content[: self.bytes_at(sizes)]
        if bits < 8:
            spread = np.unpackbits(content, None, math.prod(shape) * bits, "little").reshape(
                -1, bits
            )
            content = np.packbits(spread, 1, "little")
        return content.reshape(-1).view(self.numpy).reshape(shape).copy()

    def shape_at(self, sizes: Sizes) -> tuple[int, ...]:
        return tuple(evaluate(extent, sizes) for extent in self.shape)


@dataclass(frozen=True, kw_only=True)
class Port(Tensor):
    """An element means `scale * (stored value - zero_point)`."""

    scale: float = 1.0
    zero_point: int = 0


@dataclass(frozen=True)
class Input(Port):
    index_limit: int | None
    """If the model uses its elements as indices, the length of the shortest axis they index."""


@dataclass(frozen=True)
class Location(Tensor):
    strides: tuple[Formula, ...]
    output: int | None
    offset: Formula
    is_state: bool = False
    is_on_chip: bool = False


@dataclass(frozen=True)
class Argument:
    space: str
    port: int
    offset: Formula
    bytes: Formula
    writable: bool
    buffer: str = ""


@dataclass(frozen=True)
class Call:
    kernel: str
    arguments: tuple[Argument, ...]


@dataclass(frozen=True)
class Layer:
    name: str
    nodes: tuple[str, ...]
    kind: str
    schedule: str
    kernels: tuple[str, ...]
    macs: int
    """At the largest value of every dimension."""
    macs_formula: Formula
    done: int
    """Where the entry point is once the layer has finished, in bytes from its start."""
    result: Location
    calls: tuple[Call, ...] = ()
    engine: str = CORE
    reason: str = ""
    graph: str = ""
    peak_macs: float | None = None


@dataclass(frozen=True)
class Version:
    """Code that is specialised to some values of the dimensions."""

    dims: dict[str, int]
    """By symbol."""
    layers: tuple[Layer, ...]


@dataclass(frozen=True)
class Carried(Tensor):
    """A tensor of the state, under the name of the model's input."""

    output: str
    is_cache: bool
    offset: int
    bytes: int


@dataclass(frozen=True)
class Cache:
    key: str
    """Entry points that have the same share the cache."""
    dim: str
    """The symbol of the dimension that counts its entries before a call."""
    total: Formula
    """Their number afterwards."""


@dataclass(frozen=True)
class MemoryUse:
    used_bytes: int
    size_bytes: int


@dataclass(frozen=True)
class TunedKernel:
    layer: str
    """The first that uses it."""
    kind: str
    layers: int
    schedules: int
    """How many are legal."""
    trials: int
    strategy: str
    reason: str
    default_cycles: int
    cycles: int
    """Of all its layers."""
    choices: str
    """Empty if it keeps its default."""


@dataclass(frozen=True)
class Tuning:
    source: str
    """`simulated`, or `measured` on a board and counted at the target's clock."""
    cost_model: str
    seed: int
    trials: int
    earlier_trials: int
    failed_trials: int
    default_cycles: int
    cycles: int
    """Of the whole model."""
    convergence: tuple[tuple[int, int], ...]
    """After so many trials, the model's cycles as estimated from them."""
    kernels: tuple[TunedKernel, ...]
    objective: str = "cycles"
    """If it is another, `convergence` has that, scaled so that the default's is its cycles."""
    default_energy_pj: float | None = None
    energy_pj: float | None = None


@dataclass(frozen=True, kw_only=True)
class Entry:
    """One function of the C interface."""

    entry: str = ""
    """In a pipeline, the model's name."""
    source: Source
    inputs: tuple[Input, ...] = ()
    outputs: tuple[Port, ...] = ()
    dims: tuple[Dimension, ...] = ()
    computed_dims: tuple[Dimension, ...] = ()
    """Those that depend on the data. A call writes them to `dims`, after the others."""
    state: tuple[Carried, ...] = ()
    caches: tuple[Cache, ...] = ()
    macs: int = 0
    arena_formula: Formula = 0
    layers: tuple[Layer, ...] = ()
    versions: tuple[Version, ...] = ()
    tuning: Tuning | None = None


@dataclass(frozen=True, kw_only=True)
class _Program:
    format_version: int
    name: str
    target: str
    isa: str
    abi: str
    vlen: int
    notices: tuple[str, ...]
    code_bytes: int
    weight_bytes: int
    arena_bytes: int
    peak_live_bytes: int
    stack_bytes: int
    state_bytes: int = 0
    memories: dict[str, MemoryUse]
    mnemonics: dict[str, int]
    custom_instructions: tuple[CustomUse, ...] = ()
    chip: Chip | None = None
    simulation: Simulation | None = None
    files: tuple[str, ...] = ()
    """What Rivloom wrote in the folder, and so what it may replace there."""


@dataclass(frozen=True, kw_only=True)
class Report(Entry, _Program):
    """A program, and its own entry point: that of its only model, or of the wired whole."""

    entries: tuple[Entry, ...] = ()
    """Of a pipeline's models."""
    wires: dict[str, str] = field(default_factory=dict)
    """For each `MODEL.INPUT` that is wired, the `MODEL.OUTPUT` that it takes."""

    @property
    def entry_points(self) -> tuple[Entry, ...]:
        return self.entries if self.entries and not self.wires else (self, *self.entries)

    def through(self, name: str | None) -> Report:
        """As if that model's entry point were the program's own."""
        names = [each.entry for each in self.entries]
        if name is None and self.entry_points[0] is self:
            return self
        if name is None and len(names) > 1:
            raise Error(f"the program has several models. Choose --entry {' or '.join(names)}.")
        if name is not None and name not in names:
            hint = suggestion(str(name), names) if names else "The program has only one."
            raise Error(f"--entry: there is no model {name!r}. {hint}")
        return replace(self, **vars(self.entries[names.index(name) if name else 0]))

    def at(self, sizes: Sizes) -> Report:
        """With the layers of the version that runs for those dimensions."""
        fitting = (each for each in self.versions if each.dims.items() <= sizes.items())
        version = next(fitting, None)
        return self if version is None else replace(self, layers=version.layers)

    def __post_init__(self) -> None:
        require_inside(self.files)

    def with_computed(self, given: Sizes, values: Iterable[int]) -> Sizes:
        """All the sizes of a call, from the `values` that it wrote."""
        pairs = zip(self.computed_dims, values, strict=True)
        return {**given, **{dim.symbol: int(value) for dim, value in pairs}}

    def to_json(self) -> str:
        return json.dumps(self, indent=2, default=_fields_of) + "\n"

    def as_dict(self) -> dict[str, Any]:
        """What reading its JSON would give."""
        return dict(json.loads(json.dumps(self, default=_fields_of)))

    @staticmethod
    def from_json(text: bytes) -> Report:
        try:
            content = json.loads(text)
            if (version := content["format_version"]) != FORMAT_VERSION:
                raise Error(f"has format_version {version!r}; this Rivloom reads {FORMAT_VERSION}")
            return TypeAdapter(Report).validate_python(content)
        except ValidationError as error:
            problem = error.errors()[0]
            key = ".".join(map(str, problem["loc"]))
            raise Error(f"is damaged ({key}{': ' if key else ''}{problem['msg']})") from None
        except (ValueError, TypeError, KeyError):
            raise Error("is damaged, or is not one of Rivloom's reports") from None


def require_inside(files: Iterable[str]) -> None:
    for file in files:
        if any(part in ("", ".", "..") for part in file.replace("\\", "/").split("/")):
            raise ValueError(f"{file!r} is not a path inside the folder")


def _fields_of(part: Any) -> dict[str, object]:
    return {each.name: getattr(part, each.name) for each in fields(part)}
