"""Wherever a model keeps a tensor, its external data lies in the model's folder."""

import numpy as np
import pytest
from onnx import TensorProto, helper

import rivloom
from rivloom.frontends.onnx import import_model
from rivloom.frontends.onnx.survey import survey_model
from rivloom.options import Bindings
from support import onnx_models as om
from support.importing import run
from support.onnx_models import Input, node

DATA = np.float32([1, 2, 3])


def stored_at(location, offset=0):
    tensor = TensorProto(name="w", data_type=TensorProto.FLOAT, dims=[3])
    tensor.data_location = TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=location)
    tensor.external_data.add(key="offset", value=str(offset))
    return tensor


def in_the_graph(tensor):
    proto = om.model([node("Neg", "w", "y")], {})
    proto.graph.initializer.append(tensor)
    return proto


def in_an_attribute(tensor):
    return om.model([node("Constant", "", "w", value=tensor), node("Neg", "w", "y")], {})


def in_a_branch(tensor):
    branches = {
        "then_branch": in_the_graph(tensor).graph,
        "else_branch": in_an_attribute(tensor).graph,
    }
    return om.model([node("If", "c", "z", **branches)], {"c": Input((), np.bool_)}, "z")


def in_a_function(tensor):
    body, opsets = in_an_attribute(tensor).graph.node, [helper.make_opsetid("", om.OPSET)]
    function = helper.make_function("own", "F", [], ["y"], body, opsets)
    return om.model([node("F", "", "y", domain="own")], {}, functions=[function])


PLACES = [in_the_graph, in_an_attribute, in_a_branch, in_a_function]


@pytest.fixture
def saved(tmp_path):
    """The folder `model-other` has the model's folder's name as a prefix."""
    for name in ("model/data", "model-other"):
        (tmp_path / name).mkdir(parents=True)
        DATA.tofile(tmp_path / name / "w.bin")
    (tmp_path / "model/file-link").symlink_to("../model-other/w.bin")
    (tmp_path / "model/folder-link").symlink_to("../model-other")
    (tmp_path / "model/inner-link").symlink_to("data/w.bin")
    (tmp_path / "model/loop").symlink_to("loop")

    def save(proto):
        (path := tmp_path / "model/m.onnx").write_bytes(proto.SerializeToString())
        return path

    return save


@pytest.mark.parametrize("place", PLACES)
def test_data_anywhere_inside_the_folder_is_read(saved, place):
    for location in ("data/w.bin", "inner-link"):
        imported = import_model(saved(place(stored_at(location))), Bindings())
        np.testing.assert_array_equal(run(imported, {"c": np.True_})[0], -DATA)


@pytest.mark.parametrize("place", PLACES)
def test_no_way_leads_out_of_the_folder(saved, tmp_path, place):
    absolute = str(tmp_path / "model-other/w.bin")
    climbing = ("../model-other/w.bin", "data/../../model-other/w.bin")
    for location in (absolute, *climbing, "file-link", "folder-link/w.bin"):
        path = saved(place(stored_at(location)))
        with pytest.raises(rivloom.Error, match="outside the model's folder"):
            import_model(path, Bindings())
        assert "outside the model's folder" in survey_model(path, Bindings()).obstacles[0].problem


@pytest.mark.parametrize(
    ("location", "offset"), [("data", 0), ("", 0), ("loop", 0), ("a\0", 0), ("data/w.bin", -4)]
)
def test_a_location_or_an_offset_that_holds_no_data_is_refused(saved, location, offset):
    with pytest.raises(rivloom.Error, match="tensor 'w'"):
        import_model(saved(in_the_graph(stored_at(location, offset))), Bindings())


def test_verifying_reads_nothing_outside_the_folder_either(saved):
    program = rivloom.compile(om.model([node("Neg", "w", "y")], {"w": DATA}))
    assert program.verify(model=saved(in_the_graph(stored_at("data/w.bin")))).ok
    for location in ("../model-other/w.bin", "file-link", "folder-link/w.bin"):
        with pytest.raises(rivloom.Error):
            program.verify(model=saved(in_the_graph(stored_at(location))))
