"""The whole NPU, with a port for the core's instructions, one for its loads and stores, and one to
main memory."""

from __future__ import annotations

from amaranth import Cat, Module
from amaranth.lib.wiring import Component, In, Out

from rivloom.loops.tasks import Queue as QueueNumber
from rivloom.rtl.hardware.decoder import COMMANDS, Decoder
from rivloom.rtl.hardware.execute import Executor
from rivloom.rtl.hardware.finish import Finisher
from rivloom.rtl.hardware.lanes import Column, Requantizer
from rivloom.rtl.hardware.memories import Banked, MainPort
from rivloom.rtl.hardware.queues import Events, Queue
from rivloom.rtl.hardware.transfers import Memories, Mover
from rivloom.targets.buildable import ACCUMULATOR_BANKS, SCRATCHPAD_BANKS, Design


class Npu(Component):
    name = "rivloom_npu"

    def __init__(self, design: Design) -> None:
        self._design, port = design, design.memory_port
        self.column, self.requantizer = Column(design.array, design.has_depthwise), Requantizer()
        instructions = {"offered": In(1), "instruction": In(32), "rs1": In(32)}
        instructions |= {"is_known": Out(1), "accepted": Out(1)}
        core = {"core_read": In(1), "core_write": In(4), "core_address": In(32)}
        core |= {"core_write_data": In(32), "core_read_data": Out(32)}
        memory = {"memory_request": Out(1), "memory_write": Out(port), "memory_address": Out(32)}
        memory |= {"memory_write_data": Out(8 * port), "memory_read_data": In(8 * port)}
        super().__init__(instructions | core | memory)

    def elaborate(self, platform: object) -> Module:
        m, design = Module(), self._design
        memories = self._memories(m)
        m.submodules.events = events = Events()
        load, execute, store = queues = [Queue(n, events) for n in design.queue_entries]
        for number, queue in enumerate(queues, QueueNumber.LOAD):
            m.submodules[f"{QueueNumber(number)}_queue"] = queue
        # The order in which they are made is that of their ports' priority.
        m.submodules.executor = executor = Executor(execute.registers, memories, self.column)
        m.submodules.finisher = finisher = Finisher(store.registers, memories, self.requantizer)
        m.submodules.loader = loader = Mover("load", load.registers, memories)
        m.submodules.storer = storer = Mover("store", store.registers, memories)
        load.units = {("npu.move",): loader}
        execute.units = {("npu.multiply", "npu.add", "npu.max"): executor}
        store.units = {("npu.move",): storer, ("npu.finish",): finisher}
        m.d.comb += [
            executor.is_reduction.eq(execute.command != COMMANDS["npu.multiply"]),
            executor.is_max.eq(execute.command == COMMANDS["npu.max"]),
        ]
        self._issue(m, queues, events)
        return m

    def _memories(self, m: Module) -> Memories:
        """The core's ports go first, so it never waits."""
        design, width = self._design, self._design.array
        m.submodules.scratchpad = near = Banked(
            len(design.scratchpad), SCRATCHPAD_BANKS, width, 8, False
        )
        m.submodules.accumulator = sums = Banked(
            design.accumulator_bytes // 4, ACCUMULATOR_BANKS, width, 32, True
        )
        m.submodules.main = main = MainPort(design.memory_port)
        reader, writer = near.reader("core_in"), near.writer("core_out")
        m.d.comb += [
            reader.request.eq(self.core_read),
            reader.address.eq(self.core_address),
            self.core_read_data.eq(reader.data),
            writer.request.eq(self.core_write.any()),
            writer.address.eq(self.core_address),
            writer.mask.eq(self.core_write),
            writer.data.eq(self.core_write_data),
            self.memory_request.eq(main.outside.request),
            self.memory_address.eq(main.outside.address),
            self.memory_write.eq(main.outside.mask),
            self.memory_write_data.eq(main.outside.data),
            main.read_data.eq(self.memory_read_data),
        ]
        return Memories(design, near, sums, main)

    def _issue(self, m: Module, queues: list[Queue], events: Events) -> None:
        m.submodules.decoder = decoder = Decoder(self.instruction, self.rs1)
        command, is_ours = decoder.command, self.offered & decoder.is_known
        for number, queue in enumerate(queues, QueueNumber.LOAD):
            m.d.comb += [
                queue.fifo.push.eq(is_ours & (decoder.queue == number) & queue.fifo.has_room),
                queue.fifo.entering.eq(Cat(command, decoder.value)),
            ]
        is_own = is_ours & (decoder.queue == QueueNumber.HOST)
        is_idle = Cat(queue.fifo.level == 0 for queue in queues).all()
        m.d.comb += events.clear.eq(is_own & (command == COMMANDS["npu.drain"]) & is_idle)
        done = events.clear | events.passes(is_own, command, decoder.value)
        done |= is_own & (command == COMMANDS["npu.unit"])
        m.d.comb += self.is_known.eq(is_ours)
        m.d.comb += self.accepted.eq(done | Cat(queue.fifo.push for queue in queues).any())
