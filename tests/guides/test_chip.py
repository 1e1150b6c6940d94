"""The guide to adding an instruction and sizing a chip, on one small layer."""

import json
import re

import numpy as np
import pytest

from rivloom.targets import load_target
from support.guides import follow

pytest.importorskip("sklearn", reason="the chip extra is not installed")
tm = pytest.importorskip("support.tflite_models", reason="the tflite extra is not installed")

ROWS, DEPTH, COLUMNS = 3, 126, 8
ONE_DESIGN = {"vlen=128,256,512": "vlen=256", "datapath=64,128": "datapath=128"}


def test_the_guide_ends_in_a_chip_with_the_instruction_and_room_for_firmware(tmp_path):
    operands = [tm.int8((ROWS, DEPTH), 0.05, 3), tm.weights((COLUMNS, DEPTH), np.int8, 0.01)]
    model = tm.single("FULLY_CONNECTED", operands, tm.int8((ROWS, COLUMNS), 0.3))
    (tmp_path / "model.tflite").write_bytes(model)
    _, compared, searched, sized = follow("chip", tmp_path, ONE_DESIGN)

    plain, with_dot = (
        int(n.replace(",", "")) for n in re.findall(r"total .* k +([\d,]+) ", compared)
    )
    assert with_dot < plain
    assert compared.count("Verified") == 2 and "Verified" in sized
    for folder in "plain", "with-dot", "chip":
        report = json.loads((tmp_path / folder / "report.json").read_text())
        assert report["macs"] == ROWS * DEPTH * COLUMNS
    assert report["mnemonics"]["vdot4.vx"]

    design = tmp_path / "designs" / "design-1.toml"
    assert "--set instructions=false" in searched
    assert "--set instructions=false" in design.read_text()
    assert "auipc" not in load_target(design).instruction_set.instructions
    chip = load_target(tmp_path / "chip" / "target.toml")
    assert "auipc" in chip.instruction_set.instructions
    assert (chip.vlen, chip.memory["dtcm"].size) == (256, 128 * 1024)
