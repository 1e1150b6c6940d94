"""`rivloom run FILE.elf`: other compilers' programs, bare-metal and Linux."""

import json
import os
import random
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import rivloom
from rivloom.cli import main
from rivloom.targets import load_target
from rivloom.toolchain import CLANG
from support import tools
from support.onnx_models import assert_same_outputs, random_inputs, run_onnxruntime
from support.sample_programs import cnn, sequence

PROGRAMS = Path(__file__).parent / "programs"
EXIT = "li a7, 93; ecall"
BARE = ("-Wl,-Ttext=0x80000000,--image-base=0x80000000,-N", "-mcmodel=medany")


@dataclass
class Done:
    out: bytes
    err: str


@pytest.fixture
def run(tmp_path, monkeypatch, capfdbinary):
    """Runs `rivloom run` in a scratch folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RIVLOOM_TRACEBACK", "1")

    def invoke(*arguments, stdin=b"", status=0):
        Path("stdin").write_bytes(stdin)
        original = os.dup(0)
        with Path("stdin").open() as file, pytest.raises(SystemExit) as exit:
            os.dup2(file.fileno(), 0)
            main(["run", *map(str, arguments)])
        os.dup2(original, 0)
        os.close(original)
        out, err = capfdbinary.readouterr()
        assert exit.value.code in (status if isinstance(status, tuple) else [status]), err
        return Done(out, err.decode())

    return invoke


def build(source, *options, xlen=64):
    """`a.elf`, from a C file or from the assembly text of `_start`."""
    if isinstance(source, str):
        Path("a.s").write_text(f".globl _start\n_start: {source}\n")
        source = "a.s"
    machine = (f"--target=riscv{xlen}", f"-march=rv{xlen}g", "-fuse-ld=lld", "-nostdlib")
    tools.run(tools.llvm("clang"), *machine, "-O2", source, *options, "-o", "a.elf")
    return "a.elf"


@pytest.fixture(scope="module")
def hosted(tmp_path_factory):
    path = tmp_path_factory.mktemp("hosted") / "hosted"
    tools.run(*CLANG, "-target", "riscv64-linux-musl", "-O2", PROGRAMS / "hosted.c", "-o", path)
    return path


def test_a_musl_program_prints_what_it_does_under_qemu(run, hosted):
    arguments, numbers = ("one", "--json", "é and more"), b"14 -7\n3 1000\n"
    done = run(hosted, "--", *arguments, stdin=numbers)
    assert done.out == tools.run(tools.qemu(), hosted, *arguments, stdin=numbers)
    assert done.out.endswith(b" -1.000 0.429 2.000 142.857 5 1 4096 1\n")
    assert re.search(
        r"to stderr\n(note: .*\n)*hosted ran on spacemit-k1 .*\n +[\d,]+ cycles", done.err
    )


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("abort", "error: the program aborted"),
        ("open", "(?s)ENOSYS: 56.*error: the program exited with status 38"),
        ("unmapped", r"error: in main\+0x\w+, .* \(lbu .*\): it loads from 0x\w+000, where there"),
    ],
)
def test_a_process_has_only_its_own_memory_and_no_files(run, hosted, how, message):
    assert re.search(message, run(hosted, how, status=1).err)


@pytest.mark.parametrize("xlen", [32, 64])
def test_htif_reads_writes_and_exits(run, xlen):
    done = run(build(PROGRAMS / "htif.c", *BARE, xlen=xlen), "--json", stdin=b"c", status=1)
    figures = json.loads(done.out)
    assert (figures["stdout"], figures["exit_code"]) == ("acproxy\n", 6)
    assert figures["latency_s"] == pytest.approx(figures["cycles"] / 1.6e9)
    assert figures["source"] == "simulated"
    assert figures["energy_pj"] > 7 * figures["instructions"]  # what issuing them alone takes


def test_a_file_without_a_target_is_told_how_to_name_one(run):
    image = build(f"li a0, 0; {EXIT}", *BARE, xlen=32)
    assert "Name the program's own with -t" in run(image).err
    assert "-t" not in run(image, "-t", "mcu-scalar").err


@pytest.mark.parametrize("target", ["spacemit-k1", "mcu-scalar"])
def test_our_own_image_runs_on_the_target_of_its_folder(run, target):
    program = rivloom.compile(cnn(), target)
    program.save("out")
    figures, result = json.loads(run("out/model.elf", "--json").out), program.run()
    assert (figures["target"], figures["exit_code"]) == (target, 0)
    assert 0 < figures["instructions"] - result.instructions < 100  # the start-up code
    assert figures["cycles"] == pytest.approx(result.cycles, abs=100)


@pytest.mark.parametrize("target", ["spacemit-k1", "asic61"])
def test_our_own_linux_executable_computes_the_model(run, target):
    rivloom.compile(sequence(), target, dims={"seq": rivloom.Range(1, 9)}).save("out", emit="linux")
    inputs = random_inputs(sequence(), {"seq": 3})
    stream = b"".join(array.tobytes() for array in inputs.values())
    values = np.frombuffer(run("out/model-linux", "--", "seq=3", stdin=stream).out, np.float32)
    outputs = values[:15].reshape(3, 5), values[15:].reshape(6, 6)
    assert_same_outputs(outputs, run_onnxruntime(sequence(), inputs))


def test_fence_i_makes_changed_code_visible(run):
    text = f"""jal answer; la t0, answer; lw t1, other; sw t1, 0(t0); fence.i; jal answer; {EXIT}
        answer: li a0, 1; ret; other: li a0, 0"""
    run(build(text, *BARE))


def test_an_instruction_may_lie_across_any_boundary_of_a_large_program(run):
    text = f"la t0, far; li a0, 1; jr t0; .org (1 << 18) - 2; far: addi a0, a0, -1; {EXIT}"
    run(build(text, *BARE, "-mno-relax"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("nop; inner: nop; .word -1", r"in inner\+0x4, .* at 0x\w+ \(.insn 4, 0xffffffff\): ill"),
        ("nop; sw a0, 8(zero)", r"in _start\+0x4, .* \(sw a0, 8\(zero\)\): it stores to 0x8,"),
        ("la a0, _start; sw a0, 0(a0)", "no writable memory"),
        ("jalr zero", r"in _start\+0x0, .* no code here. It came from 0x\w+ \(jalr"),
        ("again: addi sp, sp, -2048; sd ra, 0(sp); j again", "it stores to"),
        ("ebreak", r"stopped at 0x\w+ \(ebreak\)"),
        ("j .", "reached the limit of 50,000 instructions"),
        (f"li a0, 1; li a1, 8; li a2, 4; li a7, 64; ecall; neg a0, a0; {EXIT}", "status 14"),
        (f"li a0, 3; mv a1, sp; li a2, 4; li a7, 64; ecall; neg a0, a0; {EXIT}", "status 9"),
    ],
)
def test_a_program_that_goes_wrong_fails_with_the_place_and_the_cause(run, text, message):
    done = run(build(text), "--limit", 50_000, status=1)
    assert re.search(f"\nerror: .*{message}", done.err)
    assert done.out == b""


def test_an_instruction_that_the_target_lacks_is_still_disassembled(run):
    error = run(build("fadd.d f0, f1, f2", xlen=32), "-t", "asic61", status=1).err
    assert "(fadd.d ft0, ft1, ft2): illegal instruction: asic61 does not list it" in error
    assert "instructions=false" not in error


def test_an_instruction_that_only_the_targets_list_lacks_comes_with_the_way_out(run):
    program = build(f"li a0, 0; fence; {EXIT}", xlen=32)
    assert "`--set instructions=false`" in run(program, "-t", "asic61", status=1).err
    run(program, "-t", "asic61", "--set", "instructions=false")


def test_the_trace_has_each_instruction_with_its_cycle_and_result(run):
    text = "li a0, -3; mul a1, a0, a0; fcvt.s.w fa0, a1; vsetivli zero, 1, e32, m2, tu, ma"
    build(f"{text}; vmv.v.x v2, a1; li a0, 0; {EXIT}", "-march=rv64gv", *BARE)
    lines = run("a.elf", "--trace", "--set", "vlen=128").err.splitlines()[:8]
    assert lines[0].split()[1:3] == ["80000000", "ffd00513"]
    assert [line.split()[-1] for line in lines[:3]] == [
        *("a0=0xfffffffffffffffd", "a1=0x9", "fa0=0xffffffff41100000")
    ]
    assert lines[4].endswith(f"v2=0x{9:032x} v3=0x{0:032x}")
    cycles = [int(line.split()[0]) for line in lines]
    assert cycles[2] - cycles[1] == load_target().core.units["mul"].latency
    run("a.elf", "--trace-file", "trace.txt", "--set", "vlen=128")
    assert Path("trace.txt").read_text().splitlines() == lines


@pytest.mark.parametrize(
    ("cause", "work", "each"),
    [
        ("dependency", "fadd.s f0, f0, f0", 3),
        ("pipe", "div zero, s0, s0", 19),
        ("memory", "addi sp, sp, -64; ld t0, 0(sp); add sp, sp, t0", 200),
        ("branch", "bnez zero, . + 8", 9),
    ],
)
def test_stalls_are_put_down_to_their_cause(run, cause, work, each):
    build(f"addi sp, sp, -64; .rept 100; {work}; .endr; {EXIT}")
    figures = json.loads(run("a.elf", "--counters", "--json").out)
    assert figures["stalls"][cause] == pytest.approx(100 * each, rel=0.05)
    assert sum(figures["stalls"].values()) == pytest.approx(100 * each, rel=0.05)
    assert figures["memories"]["l1"]["misses"] == (100 if cause == "memory" else 0)
    assert figures["cycles"] == json.loads(run("a.elf", "--json").out)["cycles"]


def test_the_profile_gives_each_symbol_its_own_instructions(run):
    build(
        f"jal quick; jal slow; jal quick; {EXIT}; quick: ret; slow: div a0, a0, sp; mv a0, a0; ret"
    )
    figures = json.loads(run("a.elf", "--profile", "--json").out)
    profile = figures["profile"]
    assert {at["symbol"]: at["instructions"] for at in profile} == {
        "_start": 5,
        "quick": 2,
        "slow": 3,
    }
    assert profile[0]["symbol"] == "slow"
    assert sum(at["cycles"] for at in profile) == figures["cycles"]
    assert re.search(r"slow +\d+ +[\d.]+% +3\n", run("a.elf", "--profile").err)


def test_what_is_no_static_risc_v_executable_is_refused(run):
    Path("text.elf").write_text("int main;")
    other = bytearray(Path(build(EXIT)).read_bytes())
    other[18] = 62
    Path("other.elf").write_bytes(other)
    for arguments, message in [
        (["text.elf"], "text.elf is truncated, or is not an ELF file"),
        (["absent.elf"], "cannot read absent.elf"),
        (["other.elf"], "is for x64, not little-endian RISC-V"),
        (["a.elf", "-t", "asic61"], "is for RV64, but asic61 is RV32"),
        (["a.elf", "--check"], "--check is for an output folder"),
        (["a.elf", "--limit", 0], "--limit must be 1 or more"),
        (["a.elf", "--trace-file", "no/such"], "cannot write the trace"),
        ([".", "-t", "asic61"], "--target is for an ELF file"),
    ]:
        assert message in run(*arguments, status=2).err
    assert "Link it first" in run(build(EXIT, "-c"), status=2).err
    dynamic = build(EXIT, "--target=riscv64-linux-gnu", "-pie")
    assert "Link it with -static" in run(dynamic, status=2).err


@pytest.mark.parametrize("options", [(), BARE], ids=["linux", "bare"])
def test_a_damaged_file_is_refused_or_runs(run, options):
    """With RIVLOOM_TRACEBACK set, a fault in Rivloom would raise."""
    whole, generator = Path(build(EXIT, *options)).read_bytes(), random.Random(1)
    for _ in range(40):
        damaged = bytearray(whole)
        for _ in range(3):
            at = generator.randrange(generator.choice([300, len(whole)]))
            damaged[at] = generator.choice([0, 1, 0x80, 0xFF])
        Path("b.elf").write_bytes(damaged)
        run("b.elf", "--limit", 100, "--json", status=(0, 1, 2))
    for size in (0, 20, 100, len(whole) - 70):
        Path("b.elf").write_bytes(whole[:size])
        assert "truncated" in run("b.elf", status=2).err
