"""Interprets IREE's host code, and notes in a `Program` each command that it gives the device.

With static shapes, the host code decides nothing from the data. So its commands can be replayed,
and IREE's virtual machine, allocator and scheduler cost it no cycles.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
from iree.compiler import ir

from bench.drivers.program import Address, Program, braced

Buffer = Address | int
"""A recorded command may name a buffer by its slot in a table that comes when it is executed."""
Command = Callable[[Sequence[Address]], str]

_WITHOUT_EFFECT = re.compile(
    r"hal\.(fence\..*|.*\.assert|memory_type|buffer_usage|element_type|encoding_type|devices\.get"
    r"|device\.(allocator|queue\.(dealloca|barrier))|command_buffer\.(execution_barrier|finalize))"
    r"|util\.(null|status\.check_ok)"
)
_DEVICE_DISCOVERY = ("hal.device.query", "hal.executable.create")
_RESOURCE = re.compile(r'^ *"?([^\s"]+)"?: "0x.{8}(\w*)"', re.MULTILINE)  # 4 bytes of alignment


def trace_host_code(text: str, program: Program) -> tuple[list[Address], list[str]]:
    """Returns where the outputs are, and the symbols of the kernels that were called."""
    code, _, resources = text.partition("{-#")
    with ir.Context() as context:
        context.enable_multithreading(False)
        module = ir.Module.parse(code)
        top_level = [each.operation for each in module.body.operations]
        functions = {_text(f, "sym_name"): f for f in top_level if f.name == "util.func"}
        host = _Host(program, functions, dict(_RESOURCE.findall(resources)))
        for each in top_level:
            if each.name == "util.initializer" and not _discovers_devices(each):
                host.call(each, [])
        program.start_inference()
        (entry,) = (functions[name] for name in functions if f"{name}$async" in functions)
        return host.call(entry, program.inputs), list(host.kernels)


def _text(operation: ir.Operation, attribute: str) -> str:
    return operation.attributes[attribute].value


def _discovers_devices(initializer: ir.Operation) -> bool:
    names = (each.operation.name for block in initializer.regions[0] for each in block)
    return any(name in _DEVICE_DISCOVERY for name in names)


def _segments(operation: ir.Operation, operands: Sequence[Any]) -> list[list[Any]]:
    rest = iter(operands)
    return [list(islice(rest, size)) for size in operation.attributes["operandSegmentSizes"]]


def _located(buffer: Buffer, offset: int, table: Sequence[Address]) -> Address:
    return (table[buffer] if isinstance(buffer, int) else buffer) + offset


def _copy(source: Buffer, start: int, target: Buffer, offset: int, size: int) -> Command:
    return lambda table: (
        f"memcpy({_located(target, offset, table)}, {_located(source, start, table)}, {size});"
    )


def _fill(target: Buffer, offset: int, size: int, pattern: int, width: int) -> Command:
    content = (pattern % (1 << 8 * width)).to_bytes(width, "little")
    if len(set(content)) == 1:
        return lambda table: f"memset({_located(target, offset, table)}, {content[0]}, {size});"
    word = int.from_bytes(content * (4 // width), "little")
    return lambda table: f"fill_words({_located(target, offset, table)}, {word}u, {size // 4});"


class _Host:
    def __init__(
        self, program: Program, functions: dict[str, ir.Operation], resources: dict[str, str]
    ) -> None:
        self._program, self._functions, self._resources = program, functions, resources
        self._globals: dict[str, Any] = {}
        self.kernels: dict[str, str] = {}
        """The C name of each symbol."""

    def call(self, function: ir.Operation, arguments: Sequence[Any]) -> list[Any]:
        block, values = function.regions[0].blocks[0], {}
        while True:
            values.update(zip(block.arguments, arguments, strict=True))
            *body, last = (each.operation for each in block)
            for operation in body:
                results = self._evaluate(operation, [values[each] for each in operation.operands])
                values.update(dict.fromkeys(operation.results))
                values.update(zip(operation.results, results, strict=False))
            arguments = [values[each] for each in last.operands]
            if last.name == "util.return":
                return arguments
            way = 0
            if last.name == "cf.cond_br":
                (condition,), *ways = _segments(last, arguments)
                way = 0 if condition else 1
                arguments = ways[way]
            block = last.successors[way]

    def _evaluate(self, operation: ir.Operation, operands: list[Any]) -> Sequence[Any]:
        program = self._program
        match operation.name, operands:
            case "arith.constant", _:
                return [int(operation.attributes["value"].value)]
            case "arith.select", [condition, first, second]:
                return [first if condition else second]
            case "util.call", _:
                return self.call(self._functions[_text(operation, "callee")], operands)
            case "util.global.load", _:
                return [self._globals.get(_text(operation, "global"))]
            case "util.global.store", [value]:
                self._globals[_text(operation, "global")] = value
            case "util.buffer.constant", _:
                return [program.constant(b"".join(self._parts(operation.attributes["value"])))]
            case "hal.allocator.import", [*_, source, offset, _]:
                return [True, source + offset]
            case "hal.allocator.allocate" | "hal.device.queue.alloca", [*_, size]:
                return [program.buffer(size)]
            case "hal.buffer.subspan" | "hal.buffer_view.create", [buffer, offset, *_]:
                return [buffer + offset]
            case "hal.buffer_view.buffer", _:
                return operands
            case "hal.executable.lookup.function", _:
                return [
                    self._kernel(ir.SymbolRefAttr(operation.attributes["entry_point"]).value[-1])
                ]
            case "hal.command_buffer.create", _:
                return [[]]
            case _ if not _WITHOUT_EFFECT.fullmatch(operation.name):
                self._command(operation, operands)
        return []

    def _command(self, operation: ir.Operation, operands: list[Any]) -> None:
        def width(operand: int) -> int:
            return ir.IntegerType(operation.operands[operand].type).width // 8

        match operation.name.removeprefix("hal."), operands:
            case "command_buffer.dispatch", [commands, _, kernel, x, y, z, *_]:
                *_, constants, buffers, offsets, sizes = _segments(operation, operands)
                bindings = list(zip(buffers, offsets, strict=True))
                commands.append(self._dispatch(kernel, (x, y, z), constants, bindings, sizes))
            case "command_buffer.fill_buffer", [commands, *arguments]:
                commands.append(_fill(*arguments, width(4)))
            case "command_buffer.copy_buffer", [commands, *arguments]:
                commands.append(_copy(*arguments))
            case "device.queue.fill", _:
                self._program.add(_fill(*operands[4:], width(7))([]))
            case "device.queue.copy", _:
                self._program.add(_copy(*operands[4:])([]))
            case "device.queue.execute" | "device.queue.execute.indirect", _:
                commands, *bindings = operands[4:]
                count = len(bindings) // 3  # the buffers, then their offsets, then their sizes
                table = [bindings[slot] + bindings[count + slot] for slot in range(count)]
                for command in commands:
                    self._program.add(command(table))
            case _:
                raise NotImplementedError(f"the harness cannot replay {operation.name}")

    def _kernel(self, symbol: str) -> str:
        if symbol not in self.kernels:
            self.kernels[symbol] = self._program.declare(f'Kernel NAME __asm__("{symbol}");')
        return self.kernels[symbol]

    def _dispatch(
        self,
        kernel: str,
        grid: tuple[int, int, int],
        constants: Sequence[int],
        bindings: Sequence[tuple[Buffer, int]],
        sizes: Sequence[int],
    ) -> Command:
        def command(table: Sequence[Address]) -> str:
            addresses = (_located(buffer, offset, table) for buffer, offset in bindings)
            fields = (
                ".workgroup_size_x = 1, .workgroup_size_y = 1, .workgroup_size_z = 1",
                ".count_x = {}, .count_y = {}, .count_z = {}, .max_concurrency = 1".format(*grid),
                f".constant_count = {len(constants)}, .binding_count = {len(bindings)}",
                f".constants = (const uint32_t[]){braced(each % 2**32 for each in constants)}",
                f".bindings = (void *const[]){braced(addresses)}",
                f".binding_sizes = (const size_t[]){braced(sizes)}",
            )
            state = self._program.declare(f"static const Dispatch NAME = {braced(fields)};")
            return f"dispatch({kernel}, &{state});"

        return command

    def _parts(self, constant: ir.Attribute) -> Iterator[bytes]:
        """The bindings cannot open a `#util.composite`, but it prints one part to a line."""
        lines = str(constant).splitlines()
        for line in lines[1:-1] or lines:
            if resource := re.match(r'\s*dense_resource<"?(.*?)"?>', line):
                yield bytes.fromhex(self._resources[resource[1]])
            else:
                yield np.array(ir.DenseElementsAttr(ir.Attribute.parse(line.strip(" ,")))).tobytes()
