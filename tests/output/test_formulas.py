"""Symbolic sizes keep their value as text in the report and in C."""

import itertools

import pytest

from rivloom.errors import Error
from rivloom.expr import equal, maximum, minimum, select, var
from rivloom.output.formulas import c_formula, evaluate, formula, symbols_for
from support import tools

A, B = var("batch size", interval=(1, 9)), var("x:1", interval=(1, 30))
SYMBOLS = symbols_for([A, B])
POINTS = list(itertools.product((1, 2, 9), (1, 4, 7, 30)))
CASES = [
    (3 * A * B - 2 * A - B + 7, lambda a, b: 3 * a * b - 2 * a - b + 7),
    (40 - B, lambda a, b: 40 - b),
    ((B + 1) // 2 * A, lambda a, b: (b + 1) // 2 * a),
    ((A - B) // 4 + 9, lambda a, b: (a - b) // 4 + 9),
    (50 - 3 * ((A - B) % 7), lambda a, b: 50 - 3 * ((a - b) % 7)),
    (B // A + B % A, lambda a, b: b // a + b % a),
    (minimum(A, B) * maximum(B - 5, 2), lambda a, b: min(a, b) * max(b - 5, 2)),
    (select((A < B) & ~equal(B, 7), A, B + 1), lambda a, b: a if a < b != 7 else b + 1),
]


@pytest.mark.parametrize(("size", "meaning"), CASES)
def test_a_formula_reads_back_to_the_same_values(size, meaning):
    text = formula(size, SYMBOLS)
    for a, b in POINTS:
        assert evaluate(text, {"batch_size": a, "x_1": b}) == meaning(a, b)


def test_c_gives_the_same_values_even_for_unsigned_arguments():
    source = ""
    for at, (size, meaning) in enumerate(CASES):
        source += f"#define SIZE{at}(batch_size, x_1) {c_formula(size, SYMBOLS)}\n"
        for a, b in POINTS:
            source += f'_Static_assert(SIZE{at}({a}u, {b}u) == {meaning(a, b)}, "");\n'
    tools.run(tools.llvm("clang"), "-fsyntax-only", "-xc", "-", stdin=source.encode())


def test_dimensions_get_distinct_identifiers():
    names = ["a b", "a-b", "A_B", "if", "min", "2", "é", "?"]
    symbols = symbols_for([var(name, interval=(1, 2)) for name in names]).values()
    assert len(set(symbols)) == len(names)
    assert evaluate(" + ".join(symbols), dict.fromkeys(symbols, 1)) == len(names)


@pytest.mark.parametrize("text", ["print(1)", "n.real", "n ** n", "other", "1 +", "n // 0", "1.5"])
def test_text_that_is_no_size_is_refused(text):
    with pytest.raises(Error, match="is no size"):
        evaluate(text, {"n": 3})
