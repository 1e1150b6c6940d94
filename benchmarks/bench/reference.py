"""The inputs that every compiler's code gets, and the outputs that onnxruntime gives for them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnxruntime

from rivloom.expr import Array
from rivloom.runners.comparison import Tolerance, compare

_TOKEN_LIMITS = {"input_ids": 30_000, "token_type_ids": 2}


@dataclass(frozen=True)
class Reference:
    inputs: dict[str, Array]
    outputs: dict[str, Array]

    @staticmethod
    def of(model: Path) -> Reference:
        session, random = onnxruntime.InferenceSession(model), np.random.default_rng(0)
        inputs = {at.name: _seeded(at.name, at.shape, random) for at in session.get_inputs()}
        names = [at.name for at in session.get_outputs()]
        return Reference(inputs, dict(zip(names, session.run(names, inputs), strict=True)))

    def judge(self, outputs: Sequence[Array], rtol: float) -> tuple[float | None, str]:
        """The worst error as a share of its output's largest value, and what is wrong, if any."""
        comparisons = [
            compare(name, actual, expected, Tolerance(rtol))
            for actual, (name, expected) in zip(outputs, self.outputs.items(), strict=True)
        ]
        problem = "; ".join(f"{at.tensor}: {at.problem}" for at in comparisons if not at.ok)
        if any(at.error is None for at in comparisons):
            return None, problem
        return max(at.error / at.largest for at in comparisons), problem


def _seeded(name: str, shape: list[int], random: np.random.Generator) -> Array:
    if name == "attention_mask":  # a sentence, then padding
        return np.broadcast_to(np.arange(shape[-1]) < 0.8 * shape[-1], shape).astype(np.int64)
    if name in _TOKEN_LIMITS:
        return random.integers(_TOKEN_LIMITS[name], size=shape)
    return random.standard_normal(shape, np.float32)
