"""Elementary functions, each with its exact meaning and an expansion into plain arithmetic."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from rivloom.expr.dtypes import Array
from rivloom.expr.node import Expr


@dataclass(frozen=True)
class Function:
    reference: Callable[[Array], Array]
    """The function over float64 arrays."""
    expand: Callable[[Expr], Expr]
    """Its approximation over an f32 expression, free of branches and tables."""


FUNCTIONS: dict[str, Function] = {"exp": Function(np.exp, lambda x: x)}
