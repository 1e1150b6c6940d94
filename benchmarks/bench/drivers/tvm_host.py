"""Turns a Relax function, once its memory is planned, into the calls of a `Program`.

They stand in for TVM's virtual machine, which therefore costs it no cycles.
"""

from __future__ import annotations

import math
from typing import Any

import tvm
from tvm import relax

from bench.drivers.program import Address, Program, braced


def trace_main(main: relax.Function, program: Program) -> tuple[list[Address], list[str]]:
    """Returns where the outputs are, and the names of the kernels that were called."""
    host = _Host(program, dict(zip(main.params, program.inputs, strict=True)))
    for block in main.body.blocks:
        for binding in block.bindings:
            host.values[binding.var] = host.evaluate(binding.value)
    outputs = host.evaluate(main.body.body)
    return outputs if isinstance(outputs, list) else [outputs], list(host.kernels)


def _layout(tensor: relax.Expr) -> tuple[list[int], tvm.DataType]:
    return [int(extent) for extent in tensor.ty.shape.values], tvm.DataType(str(tensor.ty.dtype))


class _Host:
    def __init__(self, program: Program, values: dict[relax.Expr, Any]) -> None:
        self._program, self.values = program, values
        self.kernels: dict[str, str] = {}
        """The C name of each."""

    def evaluate(self, expression: relax.Expr) -> Any:
        """A tensor's value is its address, and a tuple's a list."""
        if expression in self.values:
            return self.values[expression]
        match expression:
            case tvm.ir.GenericConst():
                address = self._program.constant(expression.value.numpy().tobytes())
                return self.values.setdefault(expression, address)
            case relax.Tuple():
                return [self.evaluate(field) for field in expression.fields]
            case relax.TupleGetItem():
                return self.evaluate(expression.tuple_value)[expression.index]
            case tvm.ir.Call(op=tvm.ir.GlobalVar()):
                return self._call(expression.op.name_hint, expression.args)
            case tvm.ir.Call(op=tvm.ir.Op()):
                return self._built_in(expression)
        raise NotImplementedError(f"the harness cannot replay a {type(expression).__name__}")

    def _built_in(self, call: tvm.ir.Call) -> Address:
        first = call.args[0]
        match call.op.name.removeprefix("relax."):
            case "memory.alloc_storage":
                return self._program.buffer(int(first.values[0]))
            case "memory.alloc_tensor":
                return self.evaluate(first) + int(call.args[1])
            case "builtin.alloc_tensor":
                shape, dtype = _layout(call)
                return self._program.buffer(math.prod(shape) * dtype.itemsize)
            case "reshape":
                return self.evaluate(first)
        raise NotImplementedError(f"the harness cannot replay {call.op.name}")

    def _call(self, name: str, arguments: list[relax.Expr]) -> None:
        if name not in self.kernels:
            self.kernels[name] = self._program.declare(f'Kernel NAME __asm__("__tvm_ffi_{name}");')
        entries = (f"{{TENSOR_POINTER, 0, &{self._descriptor(each)}}}" for each in arguments)
        table = self._program.declare(f"static const Any NAME[] = {braced(entries)};")
        self._program.add(f"call({self.kernels[name]}, {table}, {len(arguments)});")

    def _descriptor(self, tensor: relax.Expr) -> str:
        shape, dtype = _layout(tensor)
        strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        fields = (
            f".data = {self.evaluate(tensor)}, .device_type = CPU, .rank = {len(shape)}",
            f".type_code = {int(dtype.type_code)}, .bits = {dtype.bits}, .lanes = 1",
            f".shape = (const int64_t[]){braced(shape)}",
            f".strides = (const int64_t[]){braced(strides)}",
        )
        return self._program.declare(f"static const Tensor NAME = {braced(fields)};")
