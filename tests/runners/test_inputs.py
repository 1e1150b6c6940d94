"""Input data, as people save it."""

import numpy as np
import onnx
import pytest

import rivloom
from rivloom.runners.data import read_inputs, write_outputs
from support.onnx_models import random_inputs
from support.sample_programs import cnn, cnn_program, lookup, sequence, sequence_program

INPUTS = random_inputs(sequence(), {"seq": 3})


def save_tensor(path, array, name=""):
    onnx.save_tensor(onnx.numpy_helper.from_array(array, name), path)


def as_npz(folder):
    np.savez_compressed(folder / "data.npz", shift=INPUTS["shift"], x=INPUTS["x"])
    return (folder / "data.npz").rename(folder / "my data é.NPZ")


def as_odd_arrays(folder):
    np.save(folder / "x.npy", np.asfortranarray(INPUTS["x"].astype(np.float64)))
    np.save(folder / "shift.npy", INPUTS["shift"].astype(">f4"))
    (folder / "README.txt").write_text("not data")
    return folder


def as_onnx_test_data(folder):
    for stem, name in (("input_0", "x"), ("input_1", "shift"), ("output_0", "x")):
        save_tensor(folder / f"{stem}.pb", INPUTS[name])
    return folder


def as_named_tensors(folder):
    save_tensor(folder / "a.pb", INPUTS["shift"], "shift")
    save_tensor(folder / "b.pb", INPUTS["x"], "x")
    return folder


@pytest.mark.parametrize("save", [as_npz, as_odd_arrays, as_onnx_test_data, as_named_tensors])
def test_every_form_of_data_gives_the_same_outputs(save, tmp_path):
    expected = sequence_program().run(INPUTS).outputs
    np.testing.assert_equal(sequence_program().run(save(tmp_path)).outputs, expected)


def test_a_lone_array_serves_the_only_input_and_a_conversion_is_noted(tmp_path):
    inputs = random_inputs(cnn())
    np.save(tmp_path / "cat.npy", inputs["x"].astype(np.float64))
    result = cnn_program().run(tmp_path / "cat.npy")
    np.testing.assert_equal(result.outputs, cnn_program().run(inputs).outputs)
    assert "from float64 to float32" in result.notices[0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"shfit": 0}, "no input 'shfit'. Did you mean 'shift'"),
        ({"shift": None}, "no data for input 'shift'"),
        ({"x": np.zeros((3, 7))}, r"'x' has the shape \[3, 7\], but .* f32\[seq, 6\]"),
        ({"x": np.zeros(18)}, r"'x' has the shape \[18\]"),
        ({"x": np.zeros((41, 6))}, r"'seq' must lie in 1\.\.40"),
        ({"shift": np.zeros((4, 5))}, "makes 'seq' 3"),
        ({"x": np.full((3, 6), "a")}, "takes float32 numbers"),
        ({"x": np.zeros((3, 6), complex)}, "not complex128"),
        ({"x": [[1], [1, 2]]}, "not an array"),
    ],
)
def test_wrong_inputs_are_refused(change, message):
    inputs = {name: value for name, value in (INPUTS | change).items() if value is not None}
    with pytest.raises(rivloom.Error, match=message):
        sequence_program().run(inputs)


def test_a_stack_of_samples_is_refused_with_the_way_to_take_one():
    x = random_inputs(cnn())["x"]
    with pytest.raises(rivloom.Error, match=r"stack of samples.*array\[:1\].*--dim x:0=3"):
        cnn_program().run({"x": np.concatenate([x] * 3)})
    with pytest.raises(rivloom.Error, match=r"stack of samples.*array\[0\]"):
        cnn_program().run({"x": np.stack([x] * 3)})
    with pytest.raises(rivloom.Error, match="Reshape the data"):
        cnn_program().run({"x": x[..., 1:]})


@pytest.mark.parametrize(("name", "way_out"), [("a.BMP", "Resize and scale"), ("a.txt", "tokens")])
def test_images_and_text_are_refused_with_what_to_make_of_them(name, way_out, tmp_path):
    (tmp_path / name).touch()
    for path in (tmp_path / name, tmp_path):
        with pytest.raises(rivloom.Error, match=rf"{way_out}.*\nThe program takes 'x' f32\[1, "):
            cnn_program().run(path)


def test_integers_are_converted_only_without_loss():
    program = rivloom.compile(lookup())
    assert program.verify({"ids": np.full(20, 2.0)}).ok
    with pytest.raises(rivloom.Error, match=r"cannot hold the data's 1\.5"):
        program.run({"ids": np.full(20, 1.5)})


def test_seeded_inputs_are_announced_repeatable_and_in_range():
    program = rivloom.compile(lookup())
    first, second = program.run(), program.run()
    assert "seeded" in first.notices[0]
    np.testing.assert_equal(first.outputs, second.outputs)
    assert len(np.unique(first.outputs["y"], axis=0)) == 3


@pytest.mark.parametrize("suffix", [".npz", ".npy", ".pb"])
def test_a_truncated_file_is_refused_by_name(suffix, tmp_path):
    path = tmp_path / f"x{suffix}"
    {".npz": np.savez, ".npy": np.save, ".pb": save_tensor}[suffix](path, INPUTS["x"])
    for size in (0, 3, path.stat().st_size - 9):
        (cut := tmp_path / f"cut{suffix}").write_bytes(path.read_bytes()[:size])
        with pytest.raises(rivloom.Error, match=rf"cut\{suffix} is truncated"):
            read_inputs(cut, ["x"])


def test_files_that_hold_no_input_are_refused(tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "x.csv").write_text("1,2")
    np.save(tmp_path / "x.npy", np.array([{}], object))
    np.save(tmp_path / "other.npy", np.zeros(1))
    refusals = {
        "absent.npz": "does not exist",
        "empty": "holds no .npz",
        "x.csv": "is not input data",
        "x.npy": "file of numbers",
        "other.npy": "named after none of the inputs",
    }
    for name, message in refusals.items():
        with pytest.raises(rivloom.Error, match=message):
            read_inputs(tmp_path / name, ["x", "shift"])


def test_outputs_of_any_name_are_saved_for_numpy(tmp_path):
    outputs = {"file": np.arange(3), "/head/Gemm:0": np.float32(2.5), "é": np.eye(2)}
    write_outputs(tmp_path / "out.npz", outputs)
    with np.load(tmp_path / "out.npz") as saved:
        np.testing.assert_equal(dict(saved), outputs)
