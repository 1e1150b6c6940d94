"""The simulator and QEMU run the same program to the same bytes."""

from unittest.mock import Mock

import numpy as np
import pytest

import rivloom
from rivloom.errors import CheckError
from rivloom.output.bundle import load_bundle
from rivloom.runners import native, process, qemu
from rivloom.runners.feed import checked_feed
from rivloom.targets import load_target
from rivloom.targets.peak import peak_macs
from support import tools
from support.onnx_models import assert_same_outputs, random_inputs, run_onnxruntime
from support.sample_programs import (
    CNN_MACS,
    RV32,
    cnn,
    cnn_program,
    lookup,
    sequence,
    sequence_program,
)


@pytest.fixture(params=["sim", "qemu"])
def runner(request):
    if request.param == "qemu":
        tools.qemu()
    return request.param


@pytest.mark.parametrize("length", [1, 17, 40])
def test_a_symbolic_length_is_taken_from_the_inputs(runner, length):
    inputs = random_inputs(sequence(), {"seq": length})
    outputs = sequence_program().run(inputs, runner).outputs
    assert list(outputs) == ["y", "twice"]
    assert_same_outputs(outputs.values(), run_onnxruntime(sequence(), inputs))


@pytest.mark.parametrize("properties", [(), qemu.AGNOSTIC_ONES], ids=["undisturbed", "ones"])
@pytest.mark.parametrize("settings", [{}, {"vlen": 1024}, RV32], ids=["k1", "wide", "rv32"])
def test_qemu_gives_the_simulators_bytes(settings, properties, tmp_path):
    program, inputs = rivloom.compile(cnn(), settings=settings), random_inputs(cnn())
    program.save(tmp_path)
    bundle = load_bundle(tmp_path)
    tools.qemu(bundle.target.xlen)
    theirs = qemu.run(bundle, checked_feed(bundle.report, inputs), properties=properties)
    assert theirs.outputs["y"].tobytes() == program.run(inputs).outputs["y"].tobytes()
    assert (theirs.cycles, theirs.instructions, theirs.latency_s) == (None, None, None)


def test_an_error_code_is_a_failed_check_with_its_meaning(runner):
    with pytest.raises(CheckError, match=r"MODEL_ERR_INDEX: .* out of range"):
        rivloom.compile(lookup()).run({"ids": np.full(20, 3)}, runner)


def test_repeated_calls_agree(runner):
    once, thrice = (cnn_program().run(runner=runner, repeat=count) for count in (1, 3))
    assert thrice.outputs["y"].tobytes() == once.outputs["y"].tobytes()
    assert thrice.cycles == once.cycles


def test_cycles_start_from_cold_caches():
    result = cnn_program().run(repeat=2)
    assert result.cycles > cnn_program().report["weight_bytes"] / 3.4  # DRAM's bytes a cycle
    assert result.warm_cycles < result.cycles


def test_layers_add_up_to_the_whole():
    result = cnn_program().run()
    assert sum(layer.cycles for layer in result.layers) == result.cycles
    assert sum(layer.instructions for layer in result.layers) == result.instructions
    assert result.latency_s == pytest.approx(result.cycles / 1.6e9)
    working = [layer for layer in result.layers if layer.macs]
    assert [layer.name for layer in working] == ["first", "second", "dense"]
    assert [layer.macs for layer in working] == CNN_MACS
    for layer in working:
        assert layer.share_of_peak == pytest.approx(layer.macs / layer.cycles / 8)
        assert 0 < layer.share_of_peak < 1


def test_macs_follow_the_length_of_the_run():
    result = sequence_program().run(random_inputs(sequence(), {"seq": 7}))
    assert sum(layer.macs for layer in result.layers) == 7 * 6 * 5


@pytest.mark.parametrize(
    ("settings", "peak"),
    [
        ({}, 8),
        ({"vlen": 1024}, 8),
        ({"vlen": 1024, "core.datapath": 1024}, 32),
        ({"core.units.vfma.occupancy": [2, 4, 8, 16]}, 4),
        ({"isa": "rv64gc"}, 1),
        ({"isa": "rv64im"}, None),
    ],
)
def test_the_peak_follows_the_targets_timing(settings, peak):
    assert peak_macs(load_target("spacemit-k1", settings)) == peak


def test_the_simulator_runs_the_images_own_bytes_and_names_the_layer_that_traps(tmp_path):
    cnn_program().save(tmp_path)
    image = tmp_path / "model.elf"
    bundle = load_bundle(tmp_path)
    (kernel, *_) = next(layer.kernels for layer in bundle.report.layers if layer.name == "second")
    symbols = tools.run(tools.llvm("llvm-nm"), image).decode().split()
    address = int(symbols[symbols.index(kernel) - 2], 16)
    content = bytearray(image.read_bytes())
    offset = 0x1000 + address - 0x8000_0000
    content[offset : offset + 4] = b"\xff" * 4
    image.write_bytes(content)
    with pytest.raises(CheckError, match=rf"layer 'second'.*{address:#x}.*illegal instruction"):
        rivloom.load(tmp_path).run()


def test_qemu_says_when_it_cannot_be_the_target():
    with pytest.raises(rivloom.Error, match="128 to 1024"):
        qemu.cpu_options(load_target("spacemit-k1", {"vlen": 2048}))


@pytest.mark.parametrize(
    "options",
    [
        *({"target": name} for name in ("asic61", "mcu-vector", "mcu-scalar")),
        {"march": "rv32gc", "mabi": "ilp32"},
    ],
    ids=str,
)
def test_the_32_bit_targets_run_under_qemu(options):
    tools.qemu(32)
    assert rivloom.compile(cnn(), **options).verify(runner="qemu").ok


@pytest.mark.parametrize("vlen", [128, 512, 2048, 4096])
def test_the_simulator_runs_any_vector_length(vlen):
    assert rivloom.compile(cnn(), settings={"vlen": vlen}).verify().ok


def test_the_native_runner_refuses_another_host(monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    with pytest.raises(rivloom.Error, match="needs a riscv64 Linux host, and this one is x86_64"):
        cnn_program().run(runner="native")


def test_the_native_runner_reports_the_time_that_the_executable_measures(monkeypatch):
    """QEMU stands in for the RISC-V host."""
    launcher, execute, printed = [tools.qemu(), "-cpu", "max,vlen=256"], process.execute, []

    def under_qemu(bundle, feed, repeat, _, options):
        done = execute(bundle, feed, repeat, launcher, options)
        printed.extend(map(float, done.stderr.split()[::2]))
        return done

    monkeypatch.setattr(native, "platform", Mock(machine=lambda: "riscv64", system=lambda: "Linux"))
    monkeypatch.setattr(process, "execute", under_qemu)
    result = cnn_program().run(runner="native", repeat=3)
    assert result.outputs["y"].tobytes() == cnn_program().run().outputs["y"].tobytes()
    assert (result.source, result.cycles, result.latency_s) == (
        "measured",
        None,
        sorted(printed)[1],
    )
