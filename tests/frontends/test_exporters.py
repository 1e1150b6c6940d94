"""Models from PyTorch, TensorFlow and the Hugging Face Hub, against their own frameworks."""

import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import onnx
import pytest

import rivloom
from rivloom.frontends import extras
from rivloom.frontends.exporters import export
from support import onnx_models as om


def needs(extra, *modules):
    missing = [module for module in modules if find_spec(module) is None]
    return pytest.mark.skipif(bool(missing), reason=f"needs the {extra} extra: `make extras`")


needs_torch = needs("torch", "torch", "onnxscript")
needs_hub = needs("hf", "huggingface_hub", "transformers", "torch", "onnxscript")
needs_tensorflow = needs("tensorflow", "tensorflow", "tf2onnx")


def reloaded(program, folder):
    program.save(folder)
    return rivloom.load(folder)


def network():
    import torch

    class Network(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.dropout = torch.nn.Linear(6, 4), torch.nn.Dropout()

        def forward(self, x, shift):
            return self.dropout(self.linear(x)).relu() + shift

    torch.manual_seed(0)
    return Network(), torch.randn(3, 6), torch.randn(4)


@needs_torch
def test_a_module_keeps_an_open_axis_and_its_folder_verifies_by_itself(tmp_path, capfd):
    module, x, shift = network()
    dims = {"x:0": rivloom.Range(1, 8)}
    program = rivloom.compile(module, example_inputs={"shift": shift, "x": x}, dims=dims)
    assert capfd.readouterr() == ("", "")
    assert module.training and module.dropout.training
    assert ["training mode" in notice for notice in program.report["notices"]] == [True]
    program = reloaded(program, tmp_path)
    assert program.verify().ok
    outputs = program.run({"x": x[:2].numpy(), "shift": shift.numpy()}).outputs
    om.assert_same_outputs(outputs.values(), [module.eval()(x[:2], shift).detach().numpy()])
    assert __file__.encode() not in (tmp_path / "source.onnx").read_bytes()

    (tmp_path / "source.onnx").write_bytes(b"other")
    with pytest.raises(rivloom.Error, match=r"source\.onnx is gone or has changed"):
        rivloom.load(tmp_path).verify()


@needs_torch
def test_an_archive_verifies_after_it_is_deleted(tmp_path):
    import torch

    module, x, shift = network()
    torch.export.save(torch.export.export(module.eval(), (x, shift)), tmp_path / "m.pt2")
    program = reloaded(rivloom.compile(tmp_path / "m.pt2"), tmp_path / "out")
    (tmp_path / "m.pt2").unlink()
    assert program.report["notices"] == []
    assert program.verify().ok
    outputs = program.run({"x": x.numpy(), "shift": shift.numpy()}).outputs
    om.assert_same_outputs(outputs.values(), [module(x, shift).detach().numpy()])


@needs_torch
def test_what_pytorch_cannot_export_is_refused(tmp_path):
    module, x, shift = network()
    (tmp_path / "m.pt2").write_text("not an archive")
    for model, options, message in [
        (module, {}, "needs example_inputs"),
        (module, {"example_inputs": x}, "missing a required argument: 'shift'"),
        (module, {"example_inputs": (x, shift), "dims": {"batch": 2}}, "INPUT:AXIS"),
        (tmp_path / "m.pt2", {}, "torch.export.load cannot read it"),
        (tmp_path / "m.onnx", {"example_inputs": x}, "only for a torch.nn.Module"),
    ]:
        with pytest.raises(rivloom.Error, match=message):
            rivloom.compile(model, **options)


def test_an_export_that_departs_from_its_framework_is_refused():
    model, x = om.single("Neg", (3,)), om.weights(3)
    assert export.check_export(model, "It", {"x0": x}, [-x]) == ()
    with pytest.raises(rivloom.Error, match="output 'y' differs from It's own"):
        export.check_export(model, "It", {"x0": x}, [-x * 1.01])


@pytest.mark.parametrize(
    ("name", "extra"), [("m.pt2", "torch"), ("m.h5", "tensorflow"), ("hf:some/model", "hf")]
)
def test_a_missing_extra_is_named_with_its_install_command(name, extra, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name.replace("/", "")).touch()
    monkeypatch.setattr(extras, "find_spec", lambda module: None)
    with pytest.raises(rivloom.Error, match=rf'pip install "\.\[{extra}\]" in a checkout'):
        rivloom.compile(name)


_SAVE_KERAS_MODEL = """
import keras, numpy
keras.utils.set_random_seed(0)
image, extra = keras.Input((6, 6, 2), name="image"), keras.Input((3,), name="extra")
features = keras.layers.Flatten()(keras.layers.Conv2D(4, 3, activation="relu")(image))
scores = keras.layers.Add(name="scores")([keras.layers.Dense(3)(features), extra])
model = keras.Model([image, extra], scores)
model.save("m.keras"), model.save("m.h5"), model.export("saved")
inputs = {"image": numpy.random.randn(1, 6, 6, 2), "extra": numpy.random.randn(1, 3)}
numpy.savez("inputs.npz", **inputs), numpy.save("scores.npy", model(list(inputs.values())))
"""


@needs_tensorflow
def test_keras_files_and_saved_models_agree_with_keras(tmp_path):
    command = [sys.executable, "-c", _SAVE_KERAS_MODEL]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    for name in ("m.keras", "m.h5", "saved"):
        program = reloaded(rivloom.compile(tmp_path / name), tmp_path / "out")
        assert not any("not compared" in notice for notice in program.report["notices"])
        assert program.verify().ok
        outputs = program.run(tmp_path / "inputs.npz").outputs
        om.assert_same_outputs(outputs.values(), [np.load(tmp_path / "scores.npy")])


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """A folder that stands in for every repository on the Hub."""
    folder = tmp_path / "repository"
    (folder / "onnx").mkdir(parents=True)

    def files(name):
        return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*.*"))

    monkeypatch.setattr("huggingface_hub.list_repo_files", files)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda name, file: folder / file)
    return folder


@needs_hub
def test_a_repository_gives_its_own_onnx_file_with_its_external_data(repository, tmp_path):
    model, x = om.single("MatMul", (2, 40), om.weights(40, 30)), om.weights(2, 40)
    onnx.save(om.single("Neg", (3,)), repository / "onnx/small.onnx")
    onnx.save(model, repository / "onnx/large.onnx", save_as_external_data=True, location="w.data")
    with pytest.raises(rivloom.Error, match=r"Choose one, as in hf:a/b/onnx/large\.onnx"):
        rivloom.compile("hf:a/b")
    (repository / "onnx/large.onnx").rename(repository / "onnx/model.onnx")
    program = reloaded(rivloom.compile("hf:a/b"), tmp_path / "out")
    assert program.report["source"]["path"] == "hf:a/b/onnx/model.onnx"
    assert program.verify().ok
    om.assert_same_outputs(program.run({"x0": x}).outputs.values(), [x @ om.weights(40, 30)])
    assert rivloom.compile("hf:a/b/onnx/small.onnx").report["inputs"][0]["shape"] == [3]
    (repository / "onnx/w.data").unlink()
    with pytest.raises(rivloom.Error, match=r"lacks 'onnx/w\.data'"):
        rivloom.compile("hf:a/b")


@needs_hub
def test_a_repository_without_onnx_is_exported_with_transformers(repository, monkeypatch):
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=50, num_hidden_layers=1, **sizes)
    model = transformers.BertForSequenceClassification(config).eval()
    model.save_pretrained(repository)
    # transformers takes a name that is also a folder for that folder.
    monkeypatch.chdir(repository.parent)
    program = rivloom.compile("hf:repository", dims={"sequence_length": 4})
    assert not any("not compared" in notice for notice in program.report["notices"])
    names = {layer["name"] for layer in program.report["layers"]}
    assert {"bert.encoder.layer.0.attention.self.query/MatMul", "classifier/Gemm"} <= names
    inputs = {"input_ids": [[3, 49, 7, 0]], "attention_mask": [[1, 1, 1, 0]]}
    inputs["token_type_ids"] = [[0, 0, 1, 1]]
    expected = model(**{name: torch.tensor(value) for name, value in inputs.items()}).logits
    outputs = program.run(inputs).outputs
    om.assert_same_outputs([outputs["logits"]], [expected.detach().numpy()], 1e-4)
