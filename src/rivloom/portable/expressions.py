"""Expressions as C. Values that are used twice, or lie too deep, get a line of their own."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import count

from rivloom.expr import DType, Expr, least, var, walk
from rivloom.expr.dots import expand_dots
from rivloom.expr.dtypes import F16, F32, U16, integer
from rivloom.expr.formats import decode, encode
from rivloom.expr.math import expand_functions
from rivloom.loops.ir import Buffer
from rivloom.portable import operators
from rivloom.portable.operators import ARITHMETIC, BITWISE, COMPARISONS, HALVES, c_type, literal

_LEAVES = ("const", "var", "vector")
_DEEPEST = 8
_EXACT = ("select", "min", "max", "abs", "neg", "copysign")
"""The operators whose result for halves is a half without rounding."""


class Translator:
    def __init__(self, name_of: Callable[[Expr], str], functions: dict[str, str]) -> None:
        """`functions` collects the definitions that the text needs, each after those it calls."""
        self._name_of, self._functions = name_of, functions
        self._temporaries: Iterator[int] = count()

    def translate(self, *roots: Expr) -> tuple[list[str], list[str]]:
        """Declarations to come first, and the text of each root."""
        roots = tuple(expand_functions(expand_dots(root)) for root in roots)
        order = walk(*roots)
        uses = Counter(arg for found in order for arg in found.args) + Counter(roots)
        lines, texts, depths = [], dict[Expr, str](), dict[Expr, int]()
        for found in order:
            texts[found] = self._text(found, [texts[arg] for arg in found.args])
            depths[found] = 1 + max((depths[arg] for arg in found.args), default=0)
            if found.op not in _LEAVES and (uses[found] > 1 or depths[found] > _DEEPEST):
                name = f"t{next(self._temporaries)}"
                lines.append(f"const {c_type(found.dtype)} {name} = {bare(texts[found])};")
                texts[found], depths[found] = name, 0
        return lines, [bare(texts[root]) for root in roots]

    def stored(self, text: str, dtype: DType) -> str:
        """A value as memory holds it."""
        return self._half(dtype, "code", text) if dtype in HALVES else text

    def _text(self, found: Expr, args: list[str]) -> str:
        """Safe to use as an operand."""
        op, dtype = found.op, found.dtype
        if op == "const":
            text = literal(found.value, dtype)
            return f"({text})" if text.startswith("-") else text
        if op in ("var", "vector"):
            return self._name_of(found)
        if op == "load":
            element = f"{array_of(found.value)}[{bare(args[0])}]"
            return self._half(dtype, "value", element) if dtype in HALVES else element
        if op == "sum":
            return _polynomial(args, *found.value)
        if op == "product":
            return f"({' * '.join(args)})"
        if op == "bitcast":
            return self._bitcast(dtype, found.args[0].dtype, args[0])
        if op in ("cast", "rint"):
            text = self._conversion(op, dtype, _held_as(found.args[0].dtype), args[0])
        elif op == "fma" and dtype is F16:
            text = self._call("odd_fma", F32, [F32] * 3, args)
        else:
            text = self._operator(found, args)
        if dtype in HALVES and op not in _EXACT:
            return self._half(dtype, "value", self._half(dtype, "code", text))
        return text

    def _operator(self, found: Expr, args: list[str]) -> str:
        op, dtype = found.op, _held_as(found.dtype)
        infix = COMPARISONS | BITWISE | (ARITHMETIC if dtype.is_float else {})
        if op in ("floordiv", "mod") and least(found.args[0]) >= 0:
            infix = {"floordiv": "/", "mod": "%"}
        if op in infix:
            return f"({args[0]} {infix[op]} {args[1]})"
        if op == "neg":
            return f"(-{args[0]})"
        return self._call(op, dtype, [_held_as(arg.dtype) for arg in found.args], args)

    def _call(self, op: str, dtype: DType, types: list[DType], args: list[str]) -> str:
        name = f"{op}_{dtype}"
        if name not in self._functions:
            self._functions[name] = operators.definition(op, dtype, *types)
        return f"{name}({', '.join(map(bare, args))})"

    def _conversion(self, op: str, to: DType, source: DType, value: str) -> str:
        if to.is_float or not source.is_float:
            return f"(({c_type(to)}){value})"
        if op == "rint":
            value = self._call("nearest", source, [source], [value])
        name = f"{to}_from_{source}"
        self._functions.setdefault(name, operators.saturating_cast(name, to, source))
        return f"{name}({bare(value)})"

    def _bitcast(self, to: DType, source: DType, value: str) -> str:
        if source.is_float:
            value = (
                self.stored(value, source) if source in HALVES else f"bits_{source}({bare(value)})"
            )
        if not to.is_float:
            return f"(({c_type(to)}){value})"
        bits = f"({c_type(integer(to.bits, signed=False))}){value}"
        return self._half(to, "value", bits) if to in HALVES else f"{to}_of({bits})"

    def _half(self, dtype: DType, part: str, argument: str) -> str:
        """A call for the `code` of the nearest half, or for the `value` of a code."""
        name = f"{dtype}_{part}"
        if name not in self._functions:
            given = var("a", F32 if part == "code" else U16)
            result = (encode if part == "code" else decode)(given, dtype)
            lines, (text,) = Translator(lambda _: "a", self._functions).translate(result)
            body = "".join(f"    {line}\n" for line in (*lines, f"return {text};"))
            if dtype is F16:
                body = f"#ifdef HAS_HALVES\n    return host_{name}(a);\n#else\n{body}#endif\n"
            heading = operators.signature(name, result.dtype, given.dtype)
            self._functions[name] = f"{heading} {{\n{body}}}"
        return f"{name}({bare(argument)})"


def pointer_type(buffer: Buffer) -> str:
    return f"{'const ' * (not buffer.writable)}{buffer.dtype}_element *"


def array_of(buffer: Buffer) -> str:
    return f"(({pointer_type(buffer)}){buffer.name})" if buffer.base else buffer.name


def bare(text: str) -> str:
    """Without parentheses around the whole."""
    depth = 0
    for at, letter in enumerate(text):
        depth += (letter == "(") - (letter == ")")
        if not depth:
            return text[1:-1] if 0 < at == len(text) - 1 else text
    return text


def _held_as(dtype: DType) -> DType:
    return F32 if dtype in HALVES else dtype


def _polynomial(terms: list[str], coefficients: tuple[int, ...], constant: int) -> str:
    parts = [
        (c, term if abs(c) == 1 else f"{abs(c)} * {term}")
        for c, term in zip(coefficients, terms, strict=True)
    ]
    parts += [(constant, str(abs(constant)))] if constant else []
    text = "".join(f" {'-' if c < 0 else '+'} {part}" for c, part in parts)
    return f"({'-' * (parts[0][0] < 0)}{text[3:]})"
