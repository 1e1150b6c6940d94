"""Generates text: the prompt goes through `prefill`, and each new token through `decode`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import inf
from numbers import Integral, Real

import numpy as np

from rivloom.errors import CheckError, Error
from rivloom.expr import Array
from rivloom.frontends.exporters.llama import LOGITS, PAST, SEQ, TOKENS
from rivloom.language.vocabulary import FILES, Vocabulary
from rivloom.output.bundle import Bundle
from rivloom.runners.result import Result
from rivloom.runners.session import Session

PREFILL, DECODE = "prefill", "decode"
FOLDER = "tokenizer"

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


@dataclass(frozen=True)
class Generation:
    text: str
    tokens: tuple[int, ...]
    """Those that were generated, without the one that ended the text."""
    prompt_tokens: int
    stop: str
    """`end` if the model chose to, and else `max_tokens` or `context`."""
    source: str
    first_token_cycles: int | None
    """For the whole prompt. Only the simulator counts cycles."""
    cycles_per_token: int | None
    """The mean of the later steps, if there were any."""


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    temperature: float
    seed: int

    def __post_init__(self) -> None:
        for flag, value, least in ("--max-tokens", self.max_tokens, 1), ("--seed", self.seed, 0):
            if not isinstance(value, Integral) or value < least:
                raise Error(f"{flag} takes a whole number, {least} or more, not {value!r}")
        if not (isinstance(self.temperature, Real) and 0 <= self.temperature < inf):
            raise Error(f"--temperature takes a number, 0 or more, not {self.temperature!r}")


def choose(logits: Array, temperature: float, generator: np.random.Generator) -> int:
    """The greatest logit after Gumbel noise is a draw from their softmax."""
    if np.isnan(logits).any():
        raise CheckError("the model gives NaN. Compile it at a higher precision.")
    noise = temperature * generator.gumbel(size=logits.size) if temperature else 0
    return int(np.argmax(logits.ravel() + noise))


def generate(
    bundle: Bundle,
    prompt: str,
    sampling: Sampling,
    runner: str,
    as_chat: bool,
    on_text: Callable[[str], object] | None,
) -> Generation:
    if [entry.entry for entry in bundle.report.entries] != [PREFILL, DECODE]:
        raise Error("the program is no language model. `rivloom generate MODEL -o DIR` makes one.")
    present = {name: bundle.files.get(f"{FOLDER}/{name}") for name in FILES}
    files = {name: bytes(content.view()) for name, content in present.items() if content}
    vocabulary = Vocabulary(files, f"the output folder's {FOLDER}")
    highs = {dim.name: dim.high for dim in bundle.report.through(PREFILL).dims}
    context, asked = highs[PAST] + 1, vocabulary.encode(prompt, as_chat=as_chat)
    if not 0 < len(asked) <= context:
        raise Error(
            f"the prompt has {len(asked):,} tokens, and the program takes 1 to {context:,}."
            + " Compile it with a larger --context." * bool(asked)
        )
    session, chunk = Session(bundle, runner), highs.get(SEQ, 1)

    def call(entry: str, tokens: Sequence[int]) -> Result:
        return session.run({TOKENS: np.array(tokens, np.int32)}, entry=entry)

    reading = [call(PREFILL, asked[at : at + chunk]) for at in range(0, len(asked), chunk)]
    latest, steps, text = reading[-1], list[int | None](), _Text(vocabulary, asked[-1], on_text)
    generator, stop = np.random.default_rng(sampling.seed), ""
    while not stop:
        token = choose(latest.outputs[LOGITS], sampling.temperature, generator)
        if token in vocabulary.ends:
            stop = "end"
        elif text.add(token) == sampling.max_tokens:
            stop = "max_tokens"
        elif len(asked) + len(text.tokens) > context:
            stop = "context"
        else:
            steps.append((latest := call(DECODE, [token])).cycles)
    first, later = (_total(each) for each in ([result.cycles for result in reading], steps))
    mean = None if later is None else round(later / len(steps))
    return Generation(
        text.finish(), tuple(text.tokens), len(asked), stop, latest.source, first, mean
    )


def _total(cycles: Sequence[int | None]) -> int | None:
    return sum(filter(None, cycles)) or None


class _Text:
    """Passes on each piece once it is whole, since a character may take several tokens."""

    def __init__(
        self, vocabulary: Vocabulary, before: int, on_text: Callable[[str], object] | None
    ) -> None:
        """Some tokenizers drop the space that starts a text, so it is decoded after `before`."""
        self._vocabulary, self._before, self._on_text = vocabulary, before, on_text
        self.tokens: list[int] = []
        self._shown = ""

    def add(self, token: int) -> int:
        """Gives their number."""
        self.tokens.append(token)
        self._show(self._whole().rstrip(_INCOMPLETE))
        return len(self.tokens)

    def finish(self) -> str:
        self._show(self._whole())
        return self._whole()

    def _whole(self) -> str:
        decode = self._vocabulary.decode
        if _INCOMPLETE in (start := decode([self._before])):
            return decode(self.tokens)
        return decode([self._before, *self.tokens]).removeprefix(start)

    def _show(self, text: str) -> None:
        if self._on_text and len(text) > len(self._shown):
            self._on_text(text[len(self._shown) :])
            self._shown = text
