import numpy as np
import pytest

import rivloom
from support import onnx_models as om
from support.compiling import check, layers
from support.onnx_models import Input, node, single, weights


@pytest.mark.parametrize("right", [weights(523, 75), (523, 75)], ids=["constant", "input"])
def test_a_product_blocked_for_both_caches_is_right_at_prime_sizes(right):
    program = check(single("MatMul", (53, 523), right), settings={"memory.l2.size": "64 KiB"})
    assert int(layers(program, "schedule")[0].rpartition("depth block")[2]) < 523


@pytest.mark.parametrize(
    ("vlen", "tile"), [(128, "x16 tile"), (256, "x32 tile"), (512, "x64 tile")]
)
def test_the_register_tile_follows_the_vector_length(vlen, tile):
    settings = {"vlen": vlen, "core.datapath": vlen}
    program = check(single("MatMul", (96, 128), weights(128, 256)), settings=settings)
    assert tile in layers(program, "schedule")[0]


def test_a_product_reaches_sixty_percent_of_the_peak():
    result = rivloom.compile(single("MatMul", (128, 256), weights(256, 512))).run()
    assert 0.6 <= 128 * 256 * 512 / 8 / result.cycles < 1


def test_a_convolution_reads_no_padding_and_makes_no_copy_of_it():
    x = weights(1, 8, 9, 9)
    x[0, :, 0, 0] = np.inf  # a product with a stored zero would turn this into NaN elsewhere
    model = single("Conv", x.shape, np.abs(weights(16, 8, 3, 3)), pads=[1, 1, 1, 1])
    program = check(model, inputs={"x0": np.abs(x)})
    assert program.report["arena_bytes"] <= x.nbytes + 64


@pytest.mark.parametrize("activation", ["Relu", "Erf"])
@pytest.mark.parametrize("group", [1, 24])
def test_bias_residual_and_activation_are_part_of_the_convolution(activation, group):
    nodes = [
        node("Conv", "x w b", "c", pads=[1, 1, 1, 1], group=group, name="conv"),
        node("Add", "c x", "s", name="residual"),
        node(activation, "s", "y", name="activation"),
    ]
    tensors = {"x": (1, 24, 7, 15), "w": weights(24, 24 // group, 3, 3) / 9, "b": weights(24)}
    assert layers(check(om.model(nodes, tensors)), "nodes")[-1] == [
        "conv",
        "residual",
        "activation",
    ]


def test_an_epilogue_that_vectors_cannot_do_leaves_the_product_tiled():
    nodes = [node("MatMul", "x w", "p"), node("Cast", "p", "y", to=11)]
    settings = {"isa": "rv64imfd_zve32f"}
    program = check(om.model(nodes, {"x": (9, 20), "w": weights(20, 37)}), settings=settings)
    assert "tile" in layers(program, "schedule")[0]


def test_equal_layers_share_a_kernel_and_equal_weights_are_stored_once():
    nodes = [node("MatMul", "x w", "a"), node("MatMul", "a w", "y")]
    program = check(om.model(nodes, {"x": (4, 32), "w": weights(32, 32)}))
    first, second = layers(program, "kernels")
    assert first == second
    assert program.report["weight_bytes"] < 2 * 32 * 32 * 4


def test_a_channel_shuffle_is_one_vector_copy():
    nodes = [
        node("Reshape", "x split", "a"),
        node("Transpose", "a", "b", perm=[0, 2, 1, 3, 4]),
        node("Reshape", "b whole", "y"),
    ]
    tensors = {"x": (1, 12, 5, 7), "split": [1, 3, 4, 5, 7], "whole": [1, 12, 5, 7]}
    program = check(om.model(nodes, tensors))
    assert layers(program) == ["copy"]
    assert "lanes" in layers(program, "schedule")[0]


def test_a_concatenation_may_have_more_inputs_than_there_are_registers():
    check(single("Concat", *[(2, size) for size in range(1, 41)], axis=1))


def test_producers_write_straight_into_a_concatenation():
    nodes = [
        node("Conv", "x w", "a"),
        node("Conv", "x v", "b"),
        node("Concat", "a b", "both", axis=1),
        node("MaxPool", "both", "y", kernel_shape=[2, 2]),
    ]
    tensors = {"x": (1, 1, 6, 7), "w": weights(5, 1, 1, 1), "v": weights(9, 1, 1, 1)}
    program = check(om.model(nodes, tensors))
    assert layers(program) == ["conv", "conv", "pool"]
    assert program.verify(per_layer=True).ok


def test_a_sum_may_have_more_terms_than_there_are_registers():
    check(single("Sum", *[(7,)] * 30))


@pytest.mark.parametrize("target", ["mcu-scalar", "mcu-vector"])
@pytest.mark.parametrize("group", [1, 12])
def test_floats_are_tiled_in_scalar_registers_where_vectors_have_none(target, group):
    model = single("Conv", (1, 12, 9, 9), weights(12, 12 // group, 3, 3), group=group)
    program = check(model, target=target)
    assert "tile" in layers(program, "schedule")[-1]
    assert not any(mnemonic.startswith("vf") for mnemonic in program.report["mnemonics"])


def test_a_long_chain_of_elementwise_nodes_is_cut_into_kernels_that_fit():
    nodes = [node("Add", f"v{at} x{at % 12}", f"v{at + 1}") for at in range(150)]
    tensors = {"v0": (45,)} | {f"x{at}": (45,) for at in range(12)}
    assert 1 < len(layers(check(om.model(nodes, tensors, "v150")))) < 30


def test_an_output_may_be_an_input_a_constant_or_another_output():
    nodes = [node("Identity", *names) for names in (("x", "a"), ("c", "b"), ("r", "d"))]
    tensors = {"x": (3, 5), "c": weights(4)}
    check(om.model([node("Relu", "x", "r"), *nodes], tensors, "a b r d"))


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.float64])
def test_products_of_other_types_are_right(dtype):
    check(single("MatMul", Input((2, 7, 19), dtype), Input((2, 19, 21), dtype)))


def test_a_window_too_wide_to_unroll_takes_the_general_kernel():
    program = check(single("Conv", (1, 1, 200), weights(3, 1, 70), pads=[35, 34]))
    assert "tile" not in layers(program, "schedule")[0]


@pytest.mark.parametrize("index", [-11, 10, 2**32 + 1])
def test_an_index_out_of_range_gives_an_error_code(index):
    model = single("Gather", weights(10, 20), Input((3,), np.int64))
    program = check(model, inputs={"x1": np.int64([-10, 9, 0])})
    with pytest.raises(rivloom.Error, match="MODEL_ERR_INDEX"):
        program.run({"x1": np.int64([0, index, 0])})


def test_empty_tensors_take_no_code_and_reduce_to_the_identity():
    nodes = [node("Relu", "x", "r"), node("ReduceSum", "r axes", "y")]
    check(om.model(nodes, {"x": (3, 0), "axes": [1]}, "r y"))
