"""Turns whatever goes wrong in reading a damaged model into a refusal."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from rivloom.errors import Error, MalformedError, excerpt

_SIGNS_OF_DAMAGE = (
    ArithmeticError,
    AssertionError,
    AttributeError,
    LookupError,
    MalformedError,
    RuntimeError,
    TypeError,
    ValueError,
)


@contextmanager
def refusing_damage(where: str, format: str) -> Iterator[None]:
    """Says where in the model a refusal arose.

    A damaged model can break any assumption of the code that reads it, in onnx-ir and NumPy too,
    so whatever those raise becomes a refusal as well, and stays attached as its cause.
    """
    try:
        yield
    except Error as error:
        raise Error(f"{where}: {error}".rstrip()) from error
    except OSError as error:
        raise Error(f"{where}: {error.strerror}") from error
    except MemoryError as error:
        raise Error(f"{where}: it needs more memory than there is") from error
    except _SIGNS_OF_DAMAGE as error:
        cause: BaseException = error
        while earlier := cause.__cause__ or cause.__context__:
            cause = earlier
        raise Error(
            f"{where}: it does not seem to be valid {format} ({excerpt(cause, 200)}). "
            "Copy or export it again. If other runtimes accept it, the fault is Rivloom's."
        ) from error
