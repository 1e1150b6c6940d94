"""Writes the C program that stands in for a peer's runtime: its buffers, and its calls in order."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from bench.drivers.job import CONSTANTS, PROGRAM, Job

ALIGNMENT = 64


@dataclass(frozen=True)
class Address:
    symbol: str
    offset: int = 0

    def __add__(self, offset: int) -> Address:
        return replace(self, offset=self.offset + offset)

    def __str__(self) -> str:
        return f"{self.symbol} + {self.offset}"


def braced(items: Iterable[object]) -> str:
    """An initializer. C has no empty ones."""
    return "{" + (", ".join(map(str, items)) or "0") + "}"


class Program:
    """Statements go to the untimed `bench_prepare` until `start_inference`, then to `bench_run`."""

    def __init__(self, job: Job, header: str) -> None:
        self._job = job
        self._declarations = [f'#include "{header}"', "extern char constants[];"]
        self._constants = bytearray()
        self._scratch: dict[str, int] = {}
        self._prepare: list[str] = []
        self._statements = self._prepare
        self.inputs = [self.buffer(size) for size in job.input_bytes]

    def start_inference(self) -> None:
        self._statements, self._scratch = [], {}

    def declare(self, template: str) -> str:
        """Add a declaration with `NAME` in it, and return the name that it got."""
        name = f"item_{len(self._declarations)}"
        self._declarations.append(template.replace("NAME", name, 1))
        return name

    def buffer(self, size: int) -> Address:
        name = self.declare(f"_Alignas({ALIGNMENT}) static char NAME[{max(size, 1)}];")
        self._scratch[name] = size
        return Address(name)

    def constant(self, content: bytes) -> Address:
        self._constants += bytes(-len(self._constants) % ALIGNMENT)
        address = Address("constants", len(self._constants))
        self._constants += content
        return address

    def add(self, statement: str) -> None:
        self._statements.append(statement)

    def write(self, outputs: Sequence[Address]) -> int:
        """Returns the bytes of the inference's buffers, less the outputs that lie in them."""
        self._job.path(CONSTANTS).write_bytes(self._constants)
        lines = [
            *self._declarations,
            f'INCLUDE_CONSTANTS("{CONSTANTS}");',
            f"void *const bench_inputs[] = {braced(self.inputs)};",
            f"void *const bench_outputs[] = {braced(outputs)};",
            *("void bench_prepare(void) {", *self._prepare, "}"),
            *("void bench_run(void) {", *self._statements, "}"),
        ]
        self._job.path(PROGRAM).write_text("\n".join(lines) + "\n")
        return max(sum(self._scratch.values()) - sum(self._job.output_bytes), 0)
