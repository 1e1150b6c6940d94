"""The optional dependencies, and what to tell a user who lacks one."""

from __future__ import annotations

from importlib.util import find_spec

from rivloom.errors import Error


def how_to_install(extra: str) -> str:
    return (
        f'Install the extra: pip install ".[{extra}]" in a checkout of Rivloom, '
        f'or "rivloom[{extra}]" from an index that has it.'
    )


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    if missing := [module for module in modules if find_spec(module) is None]:
        raise Error(f"{purpose} needs {' and '.join(missing)}. {how_to_install(extra)}")
