"""What the pipeline makes of a model, before any of it is written to a file."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from rivloom.expr import Array, Dim, Expr, greatest
from rivloom.graph.ir import Shape, TensorType
from rivloom.isa.assembler import Assembly
from rivloom.labels import label_of
from rivloom.loops.ir import ON_CHIP, Function, Module, Space, has_tasks
from rivloom.quant.rounding import Rounding
from rivloom.targets import Target

CORE = "core"
ALIGNMENT = 64
"""In bytes, of the weights, the arena, and each tensor in them: a cache line."""


@dataclass(frozen=True)
class Port:
    """An input or an output of the model. Its elements lie in row-major order."""

    name: str
    type: TensorType
    scale: float = 1.0
    zero_point: int = 0
    """An element means `scale * (stored value - zero_point)`."""


@dataclass(frozen=True)
class Location:
    """Where a layer leaves its result."""

    tensor: str
    """The model's name for it; empty if the model has no such tensor."""
    type: TensorType
    strides: Shape
    """In elements."""
    output: int | None
    """Which of the model's outputs it is, or None if it lies in the arena."""
    offset: Dim
    """In bytes from the start of the arena, the state, the scratchpad or that output."""
    is_state: bool = False
    is_on_chip: bool = False


@dataclass(frozen=True)
class Argument:
    """Memory that a kernel is given for one call."""

    space: str
    """`weights`, `arena`, `state`, `input`, `output`, `scratchpad` or `accumulator`."""
    port: int
    """Which input or output."""
    offset: Dim
    bytes: Dim
    writable: bool
    buffer: str
    """Its name, which is the same for every call that is given it."""


@dataclass(frozen=True)
class Call:
    kernel: str
    """The label of the function."""
    arguments: tuple[Argument, ...]


@dataclass(frozen=True)
class Layer:
    """One fused group of the model's nodes."""

    nodes: tuple[str, ...]
    """The model's own names for them, the main one first. Empty for a copy that we added."""
    kind: str
    """`conv`, `depthwise`, `matmul`, `pool`, `softmax`, `elementwise`, `copy` and so on."""
    schedule: str
    """A few words on how its kernel is organised."""
    macs: Dim
    calls: tuple[Call, ...]
    """In the order in which they happen."""
    done: str
    """The label that the entry point passes each time the layer has finished."""
    result: Location
    graph: str
    """Its node in the fused graph, as text."""
    engine: str = CORE
    """Where it runs: on the core, or on the accelerator of this name."""
    reason: str = ""
    """Why there, if the target has an accelerator."""
    peak_macs: float | None = None
    """The most a cycle of its kind of products that the target can issue there."""

    @property
    def kernels(self) -> tuple[str, ...]:
        return tuple(call.kernel for call in self.calls)


@dataclass(frozen=True)
class CustomUse:
    """What became of one of the user's own instructions."""

    mnemonic: str
    count: int
    """How many times it stands in the code."""
    reason: str
    """Why it was not used, if it was not."""


@dataclass(frozen=True)
class Carried:
    """A tensor of the state."""

    input: Port
    output: str
    is_cache: bool
    span: range
    """Its bytes in the state."""


@dataclass(frozen=True)
class Version:
    """Code that is specialised to some values of the dimensions."""

    sizes: Mapping[Expr, int]
    layers: tuple[Layer, ...]
    arena: Dim


@dataclass(frozen=True)
class Entry:
    """One function of the C interface."""

    name: str
    """Empty for a program's only model, and for a pipeline's wired whole."""
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    dims: tuple[Expr, ...]
    """The symbolic dimensions, in the order of the `dims` argument."""
    computed_dims: tuple[Expr, ...]
    """Those that depend on the data. A call writes them to `dims`, after the others."""
    state: tuple[Carried, ...]
    caches: Mapping[str, tuple[Expr, Dim]]
    """As for a `Model`."""
    module: Module
    """The loop IR, with its memory planned, that the code was generated from."""
    layers: tuple[Layer, ...]
    """Of the general version."""
    versions: tuple[Version, ...]
    arena: Dim
    """The bytes that a call needs of it, whichever version runs."""
    index_limits: Mapping[str, int]
    """For each input that is used as indices, the shortest axis that it indexes."""
    roundings: Mapping[str, Rounding]
    """By name, of the tensors whose rounding the model leaves open."""

    def label(self, stem: str) -> str:
        """Of its own `run`, or of one of its buffers in the image."""
        return label_of(self.name, stem)


@dataclass(frozen=True)
class Compiled:
    target: Target
    entries: tuple[Entry, ...]
    notices: tuple[str, ...]
    reset: Function
    assembly: Assembly
    """Position-independent code that needs no relocation.

    Labels that start with `.L` are local. Any other starts a function: the entry points and
    `reset`, which the C interface exports behind the program's name, and the kernels.
    """
    weights: Array
    """Bytes, packed as the kernels read them."""
    arena_bytes: int
    """Enough for every entry point, and the largest value of every dimension."""
    peak_live_bytes: int
    """The largest total size of the tensors that are in the arena at one time."""
    state_bytes: int
    stack_bytes: int
    custom_instructions: tuple[CustomUse, ...]
    dumps: dict[str, str]
    """The text of each IR after each stage, by file name, if it was asked for."""

    @property
    def uses_accelerator(self) -> bool:
        modules = [entry.module for entry in self.entries]
        return any(self.bytes_in(space) for space in ON_CHIP) or any(
            has_tasks(kernel.body) for module in modules for kernel in module.kernels
        )

    def bytes_in(self, space: Space) -> int:
        """Of one of the accelerator's memories: all that it ever touches."""
        places = (item for entry in self.entries for item in entry.module.places.items())
        spans = sorted(
            (greatest(at.offset), greatest(x.bytes)) for x, at in places if at.space is space
        )
        total = end = 0
        for start, size in spans:
            total, end = total + max(start + size - max(start, end), 0), max(end, start + size)
        return total
