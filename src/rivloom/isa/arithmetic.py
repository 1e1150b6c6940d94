"""The constant expressions of assembly text, with GNU's operators and their precedence."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable
from dataclasses import dataclass, field

from rivloom.errors import Error
from rivloom.isa.immediates import split_immediate
from rivloom.isa.source import SYMBOL

_TOKEN = re.compile(r"%\w+(?=\s*\()|[\w.$@]+|<<|>>|[<>=!]=|&&|\|\||\S")
_NAME = re.compile(rf"({SYMBOL}|[0-9]+[bf])(?:@plt)?")
_NUMBER = re.compile(r"0x[0-9a-f]{1,32}|0b[01]{1,128}|(0[0-7]{0,43})|[1-9][0-9]{0,39}", re.I)
_WORD_BITS = 64
_MAX_TOKENS = 256


def _quotient(left: int, right: int) -> int:
    if right == 0:
        raise Error("the expression divides by zero")
    return abs(left) // abs(right) * (-1 if (left < 0) != (right < 0) else 1)


def _shift_amount(amount: int) -> int:
    if not 0 <= amount < _WORD_BITS:
        raise Error(f"cannot shift by {amount} bits")
    return amount


_LEVELS: list[dict[str, Callable[[int, int], int]]] = [
    {"||": lambda a, b: int(bool(a or b))},
    {"&&": lambda a, b: int(bool(a and b))},
    {
        "==": lambda a, b: -(a == b),
        "!=": lambda a, b: -(a != b),
        "<": lambda a, b: -(a < b),
        "<=": lambda a, b: -(a <= b),
        ">": lambda a, b: -(a > b),
        ">=": lambda a, b: -(a >= b),
    },
    {"+": operator.add, "-": operator.sub},
    {"|": operator.or_, "&": operator.and_, "^": operator.xor},
    {
        "*": operator.mul,
        "/": _quotient,
        "%": lambda a, b: a - b * _quotient(a, b),
        "<<": lambda a, b: (a << _shift_amount(b)) % (1 << _WORD_BITS),
        ">>": lambda a, b: a % (1 << _WORD_BITS) >> _shift_amount(b),
    },
]
_BINARY = {sign: (level, apply) for level, row in enumerate(_LEVELS) for sign, apply in row.items()}
_UNARY: dict[str, Callable[[int], int]] = {
    "+": operator.pos,
    "-": operator.neg,
    "~": operator.invert,
    "!": lambda value: int(not value),
}


@dataclass(frozen=True)
class Value:
    number: int
    is_address: bool = False
    """As a branch's target, an address is a place, and any other number a distance."""


@dataclass(frozen=True)
class Symbols:
    """What the names in one statement stand for."""

    value_of: Callable[[str], Value]
    xlen: int
    distances: dict[int, int] = field(default_factory=dict)
    """What each `%pcrel_hi` has to span, by its own address. `%pcrel_lo` finds the rest here."""


def evaluate(text: str, symbols: Symbols) -> Value:
    return _Parser(text.strip(), symbols).whole()


class _Parser:
    def __init__(self, text: str, symbols: Symbols) -> None:
        self._text, self._symbols = text, symbols
        self._tokens: list[str] = ["", *reversed(_TOKEN.findall(text))]

    def whole(self) -> Value:
        if len(self._tokens) > _MAX_TOKENS:
            raise Error("the expression is too long. Name its parts with .equ")
        value = self._binary(0)
        self._expect("")
        return value

    def _malformed(self) -> Error:
        return Error(f"{self._text!r} is not a number or an expression")

    def _expect(self, token: str) -> None:
        if self._tokens.pop() != token:
            raise self._malformed()

    def _binary(self, lowest: int) -> Value:
        left = self._primary()
        while (sign := self._tokens[-1]) in _BINARY and _BINARY[sign][0] >= lowest:
            level, apply = _BINARY[self._tokens.pop()]
            right = self._binary(level + 1)
            is_address = sign in ("+", "-") and left.is_address != right.is_address
            left = Value(apply(_signed(left.number), _signed(right.number)), is_address)
        return left

    def _primary(self) -> Value:
        token = self._tokens.pop()
        if token in _UNARY:
            return Value(_UNARY[token](self._primary().number))
        if token == "(":
            value = self._binary(0)
            self._expect(")")
            return value
        if token.startswith("%") and token != "%":
            return Value(self._part(token.lower(), self._primary().number))
        if name := _NAME.fullmatch(token):
            return self._symbols.value_of(name[1])
        if number := _NUMBER.fullmatch(token):
            return Value(int(token, 8 if number[1] else 0))
        raise self._malformed()

    def _part(self, function: str, address: int) -> int:
        symbols = self._symbols
        if function == "%pcrel_hi":
            here = symbols.value_of(".").number
            address = symbols.distances[here] = address - here
        elif function == "%pcrel_lo":
            if address not in symbols.distances:
                raise Error("%pcrel_lo takes the label of an instruction with %pcrel_hi")
            address = symbols.distances[address]
        elif function not in ("%hi", "%lo"):
            raise Error(f"{function} is none of %hi, %lo, %pcrel_hi and %pcrel_lo")
        upper, lower = split_immediate(address)
        # RV64 extends the upper part by its sign, so only RV32's addresses wrap round.
        if function == "%pcrel_hi" and symbols.xlen > 32 and not -(1 << 19) <= upper < 1 << 19:
            raise Error("the address is more than 2 GiB away")
        return upper & 0xFFFFF if function.endswith("hi") else lower


def _signed(number: int) -> int:
    """Assemblers compute in signed 64-bit words."""
    return number - (1 << _WORD_BITS) if number >> _WORD_BITS - 1 == 1 else number
