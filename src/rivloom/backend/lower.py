"""Lowers the statements of a loop IR function to blocks of machine instructions."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from rivloom.backend import abi
from rivloom.backend.accelerators import with_commands
from rivloom.backend.addressing import Addressing, Loop
from rivloom.backend.emitter import MUTABLE, Emitter, Scope
from rivloom.backend.legalize import legalized
from rivloom.backend.machine import RA, Argument, Block, MachineFunction, Register
from rivloom.backend.patterns import prefetch, store
from rivloom.backend.search import deep_recursion, home_of
from rivloom.backend.selector import Selector
from rivloom.backend.vector_state import needs_no_register, request
from rivloom.expr import Expr, as_dim, binary, const, least, var
from rivloom.expr.dtypes import INDEX
from rivloom.expr.node import node
from rivloom.isa.instruction_set import MissingInstructionError
from rivloom.loops import ir
from rivloom.loops.tasks import Command


def _can_fail(function: ir.Function) -> bool:
    """Whether the function returns a status."""
    return any(isinstance(statement, ir.Fail) for statement in ir.walk_block(function.body))


@deep_recursion()
def lower_kernel(function: ir.Function, selector: Selector) -> MachineFunction:
    function = legalized(with_commands(function, selector.target), selector.target.instruction_set)
    pointers = {buffer: buffer.pointer for buffer in function.buffers}
    parameters = [*pointers.values(), *function.dims, *function.constants]
    if len(parameters) > len(abi.ARGUMENTS):
        raise MissingInstructionError(
            f"it needs {len(parameters)} tensors and dimensions, and there are registers for "
            f"{len(abi.ARGUMENTS)}. Fix some of the dimensions with --dim."
        )
    lowering = Lowering(function.name, selector, pointers)
    for variable, register in zip(parameters, abi.ARGUMENTS, strict=False):
        lowering.receive(variable, register)
    lowering.block(function.body)
    return lowering.finish(returns_status=_can_fail(function))


class Lowering:
    def __init__(self, name: str, selector: Selector, pointers: Mapping[ir.Buffer, Expr]) -> None:
        self._name = name
        self._labels = 0
        self._blocks = [Block(self._label("entry"), 0)]
        self._exit = Block(self._label("exit"), 0)
        self._pointers = pointers
        self.emitter = Emitter(selector, self._blocks[0])
        self.addressing = Addressing(self.emitter, pointers)

    def receive(self, variable: Expr, argument: Register) -> None:
        register = Register("x")
        self.emitter.emit(self.emitter.idioms.copy(register, argument))
        self.addressing.define(variable, register)

    def finish(self, returns_status: bool) -> MachineFunction:
        leave = self.emitter.idioms.leave()
        if returns_status:
            self.emitter.emit(*self.emitter.idioms.constant(abi.RESULT, ir.Status.OK))
            leave = replace(leave, also_reads=(abi.RESULT,))
        self._exit.terminator = leave
        return MachineFunction(self._name, [*self._blocks, self._exit])

    def _label(self, stem: str) -> str:
        self._labels += 1
        return f".L{self._name}.{self._labels}.{stem}"

    def _start_block(self, label: str) -> None:
        self._blocks.append(Block(label, sum(scope.is_loop for scope in self.emitter.scopes)))
        self.emitter.scopes[-1].block = self._blocks[-1]

    @contextmanager
    def _scope(
        self, label: str, is_loop: bool = False, is_innermost: bool = False
    ) -> Iterator[None]:
        self.emitter.scopes.append(Scope(self._blocks[-1], is_loop, is_innermost))
        self._start_block(label)
        yield
        self.emitter.scopes.pop()

    def _jump(self, label: str) -> None:
        self.emitter.scopes[-1].block.terminator = self.emitter.idioms.jump(label)

    def _branch(self, condition: Expr, label: str) -> None:
        self.emitter.branch(self.addressing.lower(condition), label)

    def block(self, block: ir.Block) -> None:
        for statement in block:
            self._statement(statement)

    def _statement(self, statement: ir.Statement) -> None:
        emitter, addressing = self.emitter, self.addressing
        match statement:
            case ir.Let(variable, value):
                self._let(variable, value)
            case ir.Assign(variable, value):
                self._assign(variable, value)
            case ir.Store(element, value):
                emitter.perform(store(*addressing.lower_store(element, value)))
            case ir.Prefetch(element):
                self._prefetch(element)
            case ir.For():
                self._for(statement)
            case ir.Vector():
                self._vector(statement)
            case ir.Strips():
                self._strips(statement)
            case ir.If():
                self._if(statement)
            case ir.While():
                self._while(statement)
            case ir.Fail(status):
                emitter.emit(*emitter.idioms.constant(abi.RESULT, status))
                self._jump(self._exit.label)
                self._start_block(self._label("unreachable"))
            case ir.Call():
                self._call(statement)
            case ir.Mark(name):
                self._start_block(name)
            case Command():
                self._command(statement)

    def _command(self, command: Command) -> None:
        """A setting's constant is made afresh, since there are too many to keep in registers."""
        arguments: list[Argument] = []
        for operand in command.operands:
            if isinstance(operand, Expr):
                is_brief = command.is_setting and operand.op == "const" and operand.value
                into = Register("x") if is_brief else None
                arguments.append(self.emitter.compute(self.addressing.lower(operand), into=into))
            else:
                arguments.append(operand)
        self.emitter.emit(self.emitter.idioms.op(command.mnemonic, *arguments))

    def _prefetch(self, element: Expr) -> None:
        """It is only a hint, so the address may be rounded to what the instruction can state."""
        if step := self.emitter.selector.prefetch_step:
            base, offset = self.addressing.access(element).args[0].args
            rounded = const(offset.value - offset.value % step, base.dtype)
            self.emitter.perform(prefetch(node("add", base.dtype, (base, rounded))))

    def _assign(self, variable: Expr, value: Expr) -> None:
        emitter, lowered = self.emitter, self.addressing.lower(value)
        held = self.addressing.variable(variable) if variable.dtype is INDEX else variable
        if held not in emitter.registers:
            emitter.define(held, emitter.new_register(variable), MUTABLE)
            emitter.set_level(variable, MUTABLE)
        emitter.compute(lowered, home_of(variable), emitter.registers[held])

    def _let(self, variable: Expr, value: Expr) -> None:
        emitter, lowered = self.emitter, self.addressing.lower(value)
        register = emitter.compute(lowered, home_of(variable), emitter.new_register(variable))
        if variable.dtype is INDEX:
            self.addressing.define(variable, register)
        else:
            emitter.define(variable, register)

    @contextmanager
    def _loop(self, variable: Expr, start: Expr, trips: Expr, body: ir.Block) -> Iterator[Loop]:
        """Opens a loop whose test is at the bottom. The caller emits the body and the test."""
        after, level = self._label("done"), len(self.emitter.scopes)
        if least(trips) <= 0:
            self._branch(trips <= 0, after)
        inner = (each for each in ir.walk_block(body) if isinstance(each, ir.For | ir.Strips))
        loop = self.addressing.loops[level] = Loop(variable, start, next(inner, None) is None)
        self.emitter.set_level(variable, level)
        with self._scope(self._label(variable.value), is_loop=True, is_innermost=loop.is_innermost):
            yield loop
        del self.addressing.loops[level]
        self._start_block(after)

    def _step(self, variable: Expr, amount: Expr) -> None:
        register = self.emitter.registers[variable]
        self.emitter.compute(self.addressing.named(register, MUTABLE) + amount, into=register)

    def _for(self, statement: ir.For) -> None:
        emitter, addressing = self.emitter, self.addressing
        trips = statement.stop - statement.start
        with self._loop(statement.variable, statement.start, trips, statement.body) as loop:
            top = self._blocks[-1].label
            self.block(statement.body)
            inductions = [each for group in loop.inductions.values() for each in group]
            counter = next((each for each in inductions if least(each.stride) > 0), None)
            if counter is None:
                addressing.lower(statement.variable)
                inductions.append(counter := loop.inductions[statement.variable][0])
            end = Register("x")
            with emitter.outside(len(emitter.scopes) - 1):
                first = addressing.named(emitter.registers[counter.variable], MUTABLE)
                emitter.compute(first + addressing.lower(counter.stride * trips), into=end)
            for induction in inductions:
                self._step(induction.variable, addressing.lower(induction.stride))
            emitter.branch(binary("ne", first, addressing.named(end)), top)

    def _vector(self, statement: ir.Vector) -> None:
        emitter, length = self.emitter, as_dim(statement.length)
        if isinstance(length, int) and needs_no_register(
            emitter.selector.target, length, statement.lanes
        ):
            emitter.length = length
        else:
            lowered = self.addressing.lower(statement.length)
            may_change = emitter.level_of(lowered) == MUTABLE
            emitter.length = emitter.compute(lowered, into=Register("x") if may_change else None)
        emitter.lanes = statement.lanes
        emitter.emit(request(emitter.selector.target, emitter.length, statement.lanes))
        self.block(statement.body)
        emitter.lanes = 0

    def _strips(self, statement: ir.Strips) -> None:
        emitter, addressing = self.emitter, self.addressing
        remaining, granted = Register("x"), Register("x")
        emitter.compute(addressing.lower(statement.extent), into=remaining)
        with self._loop(statement.variable, const(0), statement.extent, statement.body) as loop:
            top = self._blocks[-1].label
            emitter.length, emitter.lanes = granted, statement.lanes
            emitter.emit(request(emitter.selector.target, granted, statement.lanes, remaining))
            self.block(statement.body)
            emitter.lanes = 0
            length = var(f"{statement.variable}.length")
            addressing.define(length, granted)
            for group in list(loop.inductions.values()):
                for induction in group:
                    self._step(induction.variable, addressing.lower(induction.stride * length))
            left = addressing.named(remaining, MUTABLE)
            emitter.compute(left - addressing.variable(length), into=remaining)
            emitter.branch(binary("ne", left, 0), top)

    def _if(self, statement: ir.If) -> None:
        otherwise, after = self._label("else"), self._label("done")
        self._branch(~statement.condition, otherwise if statement.otherwise else after)
        with self._scope(self._label("then")):
            self.block(statement.then)
            if statement.otherwise:
                self._jump(after)
        if statement.otherwise:
            with self._scope(otherwise):
                self.block(statement.otherwise)
        self._start_block(after)

    def _while(self, statement: ir.While) -> None:
        top, after = self._label("while"), self._label("done")
        with self._scope(top, is_loop=True):
            self._branch(~statement.condition, after)
            self._start_block(self._label("body"))
            self.block(statement.body)
            self._jump(top)
        self._start_block(after)

    def _call(self, call: ir.Call) -> None:
        emitter = self.emitter
        values = [*(self._pointers[buffer] for buffer in call.buffers), *call.function.dims]
        values += map(const, call.constants)
        registers = abi.ARGUMENTS[: len(values)]
        for value, register in zip(values, registers, strict=True):
            emitter.compute(self.addressing.lower(value), into=register)
        jump = emitter.idioms.op("jal", RA, call.function.name)
        emitter.scopes[-1].block.terminator = replace(
            jump, also_reads=registers, also_writes=abi.ALLOCATABLE["x"], comment=call.layer
        )
        emitter.forget()
        self._start_block(self._label("returned"))
        if _can_fail(call.function):
            status = self.addressing.named(abi.RESULT, MUTABLE)
            emitter.branch(binary("ne", status, 0), self._exit.label)
            self._start_block(self._label("passed"))
