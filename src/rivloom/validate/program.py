"""All the checks, in two rounds: on the planned loop IR, and on the finished program."""

from __future__ import annotations

from rivloom.compiled import Compiled
from rivloom.expr import greatest
from rivloom.loops import ir
from rivloom.validate.accesses import validate_accesses
from rivloom.validate.code import validate_code
from rivloom.validate.memory import validate_capacity, validate_plan
from rivloom.validate.rules import ENTRY


def validate_module(module: ir.Module, arena_bytes: int, weight_bytes: int) -> None:
    for function in (module.entry, *module.kernels):
        validate_accesses(function, module.layers.get(function.name, ENTRY))
    validate_plan(module, {ir.Space.ARENA: arena_bytes, ir.Space.WEIGHTS: weight_bytes})


def validate_program(compiled: Compiled, module: ir.Module) -> None:
    assembly = compiled.assembly
    functions = {
        offset: module.layers.get(label, ENTRY)
        for label, offset in assembly.labels.items()
        if not label.startswith(".L")
    }
    validate_code(assembly.code, compiled.target, functions, compiled.stack_bytes)
    ports = sum(greatest(port.type.bytes) for port in compiled.inputs + compiled.outputs)
    data = compiled.arena_bytes + compiled.stack_bytes + ports
    validate_capacity(
        compiled.target,
        {"code": len(assembly.code), "weights": len(compiled.weights), "data": data},
        "the whole program",
    )
