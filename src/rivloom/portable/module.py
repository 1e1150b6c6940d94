"""A whole program as one C file: the kernels, and the entry points that call them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from importlib.resources import files

from rivloom.compiled import Compiled
from rivloom.expr import Expr
from rivloom.expr.dtypes import integer
from rivloom.loops import ir
from rivloom.portable.expressions import pointer_type
from rivloom.portable.operators import HALVES, c_type
from rivloom.portable.statements import Body

_WORDS = [integer(bits, signed) for bits in (8, 16, 32, 64) for signed in (True, False)]
"""What a buffer may be viewed as."""
_PARAMETERS = ("weights", "arena", "state", "inputs", "outputs", "dims")


def c_source(compiled: Compiled, stem: str, comment: Callable[[str], str]) -> str:
    """`comment` makes a user's text safe in a comment."""
    modules = [entry.module for entry in compiled.entries]
    dims = dict.fromkeys(dim for at in compiled.entries for dim in at.dims + at.computed_dims)
    names = {dim: f"dim{at}" for at, dim in enumerate(dims)}
    offsets = {offset: str(offset) for module in modules for offset in module.offsets}
    writer = _Writer(names, offsets, stem, comment)
    kernels = dict.fromkeys(kernel for module in modules for kernel in module.kernels)
    code = [*map(writer.kernel, kernels), *map(writer.entry, modules), writer.reset(compiled.reset)]
    heading = f'/* {stem} as portable C99, compiled by Rivloom. */\n#include "{stem}.h"'
    prelude = files(__package__).joinpath("prelude.h").read_text("utf-8").strip()
    used = (buffer.dtype for module in modules for buffer in module.entry.buffers)
    types = "\n".join(
        f"typedef {'uint16_t' if dtype in HALVES else c_type(dtype)} MAY_ALIAS {dtype}_element;"
        for dtype in dict.fromkeys((*used, *_WORDS))
    )
    return "\n\n".join([heading, prelude, types, *writer.functions.values(), *code]) + "\n"


@dataclass(frozen=True)
class _Writer:
    dims: dict[Expr, str]
    offsets: dict[Expr, str]
    """The names of the dimensions, and of the offsets that depend on them."""
    stem: str
    comment: Callable[[str], str]
    functions: dict[str, str] = field(default_factory=dict)

    def kernel(self, kernel: ir.Function) -> str:
        parameters = [f"{pointer_type(b)}restrict {b}" for b in kernel.buffers]
        parameters += [f"ptrdiff_t {self.dims[dim]}" for dim in kernel.dims]
        parameters += [f"ptrdiff_t {each}" for each in kernel.constants]
        heading = f"KERNEL int {kernel.name}({', '.join(parameters) or 'void'})"
        return self._function(heading, [], kernel, map(str, kernel.buffers), {})

    def reset(self, reset: ir.Function) -> str:
        heading = f"void {self.stem}_reset(void *state)"
        if not reset.body:
            return f"{heading} {{ (void)state; }}"
        return f"{self.kernel(reset)}\n\n{heading} {{ {reset.name}((i32_element *)state); }}"

    def entry(self, module: ir.Module) -> str:
        """A buffer whose offset depends on the dimensions is spelt out in each call."""
        entry, start = module.entry, f"int {self.stem}_{module.entry.name}("
        heading = (
            f"{start}const void *weights, void *arena, void *state,\n"
            f"{' ' * len(start)}const void *const inputs[], void *const outputs[], int32_t *dims)"
        )
        lines = [" ".join(f"(void){name};" for name in _PARAMETERS), "int status = 0;"]
        used = {b for each in ir.walk_block(entry.body) for b in ir.buffers_of(each)}
        places = {buffer: module.places[buffer] for buffer in entry.buffers if buffer in used}
        for space, status in (ir.Space.DIMS, ir.Status.DIMS), (ir.Space.STATE, ir.Status.STATE):
            if any(place.space is space for place in places.values()):
                lines.append(f"if (!{space.value}) {self._failure(status)}")
        spelt = {}
        for buffer, place in places.items():
            pointer = pointer_type(buffer)
            if isinstance(place.offset, Expr):
                spelt[buffer] = f"({pointer}){_address(buffer, place)}"
            elif place.space is not ir.Space.DIMS:
                lines.append(f"{pointer}const {buffer} = ({pointer}){_address(buffer, place)};")
        taken = [*_PARAMETERS, "status", *map(str, used)]
        return self._function(heading, lines, entry, taken, spelt, result="status")

    def _function(
        self,
        heading: str,
        first: list[str],
        function: ir.Function,
        taken: Iterable[str],
        spelt: Mapping[ir.Buffer, str],
        result: str = "0",
    ) -> str:
        names = self.dims | self.offsets | {each: str(each) for each in function.constants}
        interface = partial(self._interface, spelt)
        body = Body(function, names, self.functions, interface, taken, self.offsets).lines()
        lines = (*first, *body, f"return {result};")
        return "".join([f"{heading} {{\n", *(f"    {line}\n" for line in lines), "}"])

    def _failure(self, status: ir.Status) -> str:
        return f"return {self.stem.upper()}_ERR_{status.name};"

    def _interface(
        self, spelt: Mapping[ir.Buffer, str], statement: ir.Call | ir.Fail
    ) -> Iterator[str]:
        if isinstance(statement, ir.Fail):
            yield self._failure(statement.status)
            return
        kernel = statement.function
        arguments = [spelt.get(buffer, str(buffer)) for buffer in statement.buffers]
        arguments += (self.dims[dim] for dim in kernel.dims)
        arguments += map(str, statement.constants)
        yield f"/* {self.comment(statement.layer)} */"
        yield f"if ((status = {kernel.name}({', '.join(arguments)}))) return status;"


def _address(buffer: ir.Buffer, place: ir.Place) -> str:
    is_port = place.space in (ir.Space.INPUT, ir.Space.OUTPUT)
    base = f"{place.space.value}s[{place.port}]" if is_port else place.space.value
    if place.offset == 0:
        return base
    return f"(({'const ' * (not buffer.writable)}char *){base} + {place.offset})"
