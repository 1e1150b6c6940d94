"""How declared shapes and the user's flags become the inputs' shapes."""

import pytest

from rivloom.errors import Error
from rivloom.frontends.inputs import bind_inputs
from rivloom.options import Bindings, Range

DECLARED = {"ids": ["batch", "length"], "mask:0": ["batch", "length", 4]}


def test_an_open_leading_dimension_becomes_one_with_a_notice():
    bound = bind_inputs(DECLARED, Bindings(dims={"length": 7}))
    assert bound.shapes == {"ids": (1, 7), "mask:0": (1, 7, 4)}
    (notice,) = bound.notices
    assert "--dim batch=N" in notice


def test_other_open_dimensions_are_refused_with_the_flags_to_give():
    with pytest.raises(Error, match="--dim length=N --dim image:2=N"):
        bind_inputs(DECLARED | {"image": [None, 3, None]}, Bindings())


def test_a_shape_sets_its_named_dimensions_everywhere():
    bound = bind_inputs(DECLARED | {"free": None}, Bindings({"ids": (2, 5), "free": (9, 9)}))
    assert bound.shapes == {"ids": (2, 5), "mask:0": (2, 5, 4), "free": (9, 9)}
    assert bound.notices == bound.dims == ()


@pytest.mark.parametrize("key", ["length", "ids:1", "mask:0:1"])
def test_a_range_becomes_one_variable(key):
    bound = bind_inputs(DECLARED, Bindings(dims={key: Range(2, 32), "batch": Range(3, 3)}))
    (length,) = bound.dims
    assert (length.value, length.interval) == ("length", (2, 32))
    assert bound.shapes == {"ids": (3, length), "mask:0": (3, length, 4)}


@pytest.mark.parametrize(
    ("bindings", "message"),
    [
        (Bindings(dims={"lenght": 3}), "Did you mean 'length'"),
        (Bindings({"id": (1, 3)}), "Did you mean 'ids'"),
        (Bindings({"ids": (1, 3, 3)}), "3 axes, but it has 2"),
        (Bindings({"mask:0": (1, 3, 5)}), r"1x3x5 contradicts .* \[batch, length, 4\]"),
        (Bindings(dims={"mask:0:2": Range(1, 4)}), "contradicts"),
        (Bindings({"ids": (1, 3)}, {"length": 4}), "makes 'length' 4, but --shape ids=1x3"),
        (Bindings(dims={"length": 0}), "a size lies between 1"),
    ],
)
def test_flags_that_do_not_fit_are_refused(bindings, message):
    with pytest.raises(Error, match=message):
        bind_inputs(DECLARED, bindings)


def test_an_input_of_unknown_rank_asks_for_its_shape():
    with pytest.raises(Error, match="--shape x="):
        bind_inputs({"x": None}, Bindings())
