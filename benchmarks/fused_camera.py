"""The camera example as one graph, beside its parts run one after another.

python benchmarks/fused_camera.py MODEL.onnx...
"""

from __future__ import annotations

import sys
from pathlib import Path

import numpy as np
import onnx

import rivloom
from rivloom.frontends.onnx.text import parse_text

EXAMPLE = Path(__file__).parent.parent / "examples" / "camera"
CAMERA, LABEL = EXAMPLE / "camera.onnxtxt", EXAMPLE / "label.onnxtxt"
TARGET = "spacemit-k1-ime"
FRAME = np.random.default_rng(0).integers(0, 256, (720, 640), np.uint8)


def operators_apart() -> list[onnx.ModelProto]:
    """As a library would run them. The last two nodes are one change of layout."""
    whole, models, array = parse_text(CAMERA.read_bytes()), [], FRAME
    *singles, transpose, unsqueeze = whole.graph.node
    for nodes in [*([node] for node in singles), [transpose, unsqueeze]]:
        models.append(model := onnx.ModelProto())
        model.CopyFrom(whole)
        type = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        given = onnx.helper.make_tensor_value_info(nodes[0].input[0], type, array.shape)
        result = onnx.ValueInfoProto(name=nodes[-1].output[0])
        model.graph.CopyFrom(
            onnx.helper.make_graph(nodes, "part", [given], [result], whole.graph.initializer)
        )
        (array,) = rivloom.compile(model).run({given.name: array}).outputs.values()
    return models


def ram(program, given: np.ndarray, result) -> int:
    """All that one call needs at once."""
    ports = given.nbytes + sum(array.nbytes for array in result.outputs.values())
    return program.report["arena_bytes"] + program.report["stack_bytes"] + ports


def in_turn(parts: list) -> tuple[int, int]:
    """Each finds the caches as the one before left them, and may reuse all of its memory."""
    models, sizes = {f"part{at}": part for at, part in enumerate(parts)}, {"classes": 1000}
    session = rivloom.compile(models, TARGET, dims=sizes).session()
    array, cycles, most = FRAME, 0, 0
    for name, model in models.items():
        alone = rivloom.compile(model, TARGET, dims=sizes if model is LABEL else {})
        result = session.run({alone.report["inputs"][0]["name"]: array}, entry=name)
        cycles, most = cycles + result.cycles, max(most, ram(alone, array, result))
        array = next(iter(result.outputs.values()))
    return cycles, most


def fused(network) -> tuple[int, int]:
    program = rivloom.compile({"camera": CAMERA, "net": network, "top": LABEL}, TARGET, fuse=True)
    check = program.verify({"camera.frame": FRAME})
    assert check.ok
    return check.result.cycles, ram(program, FRAME, check.result)


def main(paths: list[str]) -> None:
    operators = operators_apart()
    (pixels,) = rivloom.compile(CAMERA).run({"frame": FRAME}).outputs.values()
    print("| Network | Each operator apart | Three models apart | Fused |\n|---|---|---|---|")
    for path in map(Path, paths):
        calibration = [{onnx.load(path).graph.input[0].name: pixels}]
        in_bytes = rivloom.quantize(path, TARGET, calibration=calibration).model
        for precision, network in ("f32", path), ("int8", in_bytes):
            apart = (in_turn([*before, network, LABEL]) for before in (operators, [CAMERA]))
            cells = (
                f"{n / 1e6:.2f} M, {size / 1024:,.0f} KiB" for n, size in (*apart, fused(network))
            )
            print(f"| {path.stem}, {precision} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
