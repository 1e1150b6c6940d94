"""The GEMM's pipelining, prefetching and copying of rows, with every access checked as it runs."""

import numpy as np
import pytest

import rivloom
from support import onnx_models as om
from support.onnx_models import node, weights


def checked_run(model, **options):
    program, feeds = rivloom.compile(model, **options), om.random_inputs(model)
    result = program.run(feeds, check=True)
    om.assert_same_outputs(list(result.outputs.values()), om.run_onnxruntime(model, feeds))
    return program, result


@pytest.mark.parametrize(
    ("rows", "depth", "columns"), [(1, 64, 40), (7, 9, 33), (101, 8, 32), (49, 1030, 129)]
)
def test_reading_an_iteration_ahead_stays_inside_the_buffers(rows, depth, columns):
    checked_run(om.single("MatMul", (rows, depth), weights(depth, columns)))
    checked_run(om.single("Gemm", (depth, rows), (depth, columns), transA=1))


@pytest.mark.parametrize("filters", [(16, 16, 3, 3), (16, 1, 3, 3)], ids=["dense", "depthwise"])
def test_a_convolution_of_halves_is_about_as_fast_as_one_of_f32(filters):
    def run(dtype):
        x, w = om.Input((1, 16, 9, 9), dtype), weights(*filters).astype(np.float16).astype(dtype)
        model = om.single("Conv", x, w, group=16 // filters[1], pads=[1, 1, 1, 1])
        feeds = {"x0": weights(*x.shape).astype(np.float16).astype(dtype)}
        return rivloom.compile(model).run(feeds, check=True), om.run_onnxruntime(model, feeds)

    (halves, expected), (singles, _) = run(np.float16), run(np.float32)
    om.assert_same_outputs([halves.outputs["y"]], expected, tolerance=1e-3)
    assert halves.cycles < 1.5 * singles.cycles


def test_rows_that_would_share_cache_sets_are_nearly_as_fast_as_others():
    def cycles_for_each(depth):
        return checked_run(om.single("MatMul", (24, depth), weights(depth, 256)))[1].cycles / depth

    assert cycles_for_each(2048) < 1.15 * cycles_for_each(2048 + 48)


def test_a_strided_pointwise_convolution_gathers_its_rows():
    nodes = [
        node("Relu", "x", "a"),
        node("Conv", "a w", "b", strides=[2, 2]),
        node("Neg", "b", "y"),
    ]
    checked_run(om.model(nodes, {"x": (2, 512, 7, 9), "w": weights(128, 512, 1, 1)}))


@pytest.mark.parametrize(
    "model",
    [
        om.single("MatMul", (12, 256), weights(256, 512)),
        om.model(
            [node("Conv", "x w", "a", group=48), node("Conv", "a w", "y", group=48)],
            {"x": (1, 48, 20, 200), "w": weights(48, 1, 3, 3)},
        ),
    ],
    ids=["matmul", "depthwise"],
)
def test_prefetches_save_cycles_and_need_their_extension(model):
    (program, with_them), (other, without) = (
        checked_run(model, march=march) for march in ("rv64gcv_zbb_zicbop", "rv64gcv_zbb")
    )
    assert "prefetch.r" in program.report["mnemonics"]
    assert "prefetch.r" not in other.report["mnemonics"]
    assert with_them.cycles < 0.9 * without.cycles
