"""`model-linux`, run under QEMU with no Rivloom involved."""

import re
import subprocess

import numpy as np
import pytest

import rivloom
from support import tools
from support.onnx_models import assert_same_outputs, random_inputs, run_onnxruntime
from support.sample_programs import cnn, sequence, sequence_program


@pytest.fixture(scope="module")
def executable(tmp_path_factory):
    folder = tmp_path_factory.mktemp("linux")
    sequence_program().save(folder, emit=["linux"])
    return folder / "model-linux"


def start(executable, *arguments, stdin=b"", cpu="max,vlen=256"):
    command = [tools.qemu(), "-cpu", cpu, executable, *arguments]
    return subprocess.run(command, input=stdin, capture_output=True, check=False)


def raw(arrays):
    return b"".join(array.tobytes() for array in arrays)


@pytest.mark.parametrize("length", [1, 17, 40])
def test_one_binary_serves_every_length_until_the_input_ends(executable, length):
    calls = [random_inputs(sequence(), {"seq": length}, seed) for seed in range(3)]
    stdin = b"".join(raw(inputs.values()) for inputs in calls)
    done = start(executable, f"seq={length}", stdin=stdin)
    assert (done.returncode, done.stderr) == (0, b"")
    for inputs, values in zip(calls, np.frombuffer(done.stdout, "f4").reshape(3, -1), strict=True):
        actual = [values[: 5 * length].reshape(-1, 5), values[5 * length :].reshape(-1, 6)]
        assert_same_outputs(actual, run_onnxruntime(sequence(), inputs))


def test_time_prints_one_line_a_call(executable):
    done = start(executable, "--time", "seq=1", stdin=bytes(2 * 44))
    assert re.fullmatch(rb"(\d+\.\d{9} s\n){2}", done.stderr)


def test_no_input_gives_no_output(executable):
    done = start(executable, "seq=1")
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")


@pytest.mark.parametrize(
    ("size", "message"),
    [(44 + 3, b"3 of the 24 bytes of x"), (44 + 24, b"0 of the 20 bytes of shift")],
)
def test_short_input_is_refused_after_the_whole_calls(executable, size, message):
    done = start(executable, "seq=1", stdin=bytes(size))
    assert (done.returncode, len(done.stdout)) == (2, 4 * (5 + 12))
    assert message in done.stderr


@pytest.mark.parametrize(
    "arguments", ["", "seq=0", "seq=41", "seq=", "seq=4x", "seq=-1", f"seq={2**64 + 1}", "len=4"]
)
def test_bad_dimensions_are_refused_with_the_range(executable, arguments):
    done = start(executable, *arguments.split(), stdin=bytes(44))
    assert (done.returncode, done.stdout) == (2, b"")
    assert b"seq=1..40" in done.stderr


@pytest.mark.parametrize(
    ("cpu", "message"), [("max,vlen=128", b"VLEN 256"), ("rv64,v=false", b"needs rv64gcv")]
)
def test_the_wrong_processor_is_told_what_is_needed(executable, cpu, message):
    done = start(executable, "seq=1", stdin=bytes(44), cpu=cpu)
    assert (done.returncode, done.stdout) == (1, b"")
    assert message in done.stderr


def test_models_that_differ_only_in_weights_each_get_their_own(tmp_path):
    for seed in (1, 2):
        rivloom.compile(cnn(seed=seed)).save(tmp_path, emit=["linux"])
        assert (tmp_path / "weights.bin").read_bytes() in (tmp_path / "model-linux").read_bytes()
