import numpy as np
import pytest

from support import onnx_models as om
from support.compiling import check
from support.onnx_models import Input, node, weights


@pytest.mark.parametrize("condition", [False, True])
def test_only_the_chosen_branch_decides_the_result(condition):
    then = om.graph([node("Conv", "c w", "a"), node("Add", "a c", "t")], {}, "t")
    otherwise = om.graph([node("Identity", "c", "e")], {}, "e")
    nodes = [
        node("Conv", "x w", "c"),
        node("If", "condition", "chosen", then_branch=then, else_branch=otherwise),
        node("Mul", "chosen c", "y"),
    ]
    tensors = {"x": (1, 5, 4, 3), "w": weights(5, 5, 1, 1), "condition": Input((), np.bool_)}
    check(om.model(nodes, tensors), inputs={"condition": np.array(condition)})


@pytest.mark.parametrize("rounds", [0, 1, 5])
def test_a_loop_may_swap_its_carried_values_and_read_an_outer_one(rounds):
    body = om.graph(
        [
            node("Identity", "go", "again"),
            node("MatMul", "a w", "p"),
            node("Add", "p outer", "next_b"),
            node("Identity", "b", "next_a"),
        ],
        {"round": Input((), np.int64), "go": Input((), np.bool_), "a": (3, 8), "b": (3, 8)},
        "again next_a next_b",
    )
    nodes = [node("Neg", "x", "outer"), node("Loop", "rounds _ x outer", "y z", body=body)]
    tensors = {"x": (3, 8), "w": weights(8, 8) / 3, "rounds": Input((), np.int64)}
    check(om.model(nodes, tensors, "y z"), inputs={"rounds": np.array(rounds)})
