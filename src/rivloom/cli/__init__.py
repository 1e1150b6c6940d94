"""The `rivloom` command."""

from __future__ import annotations

import atexit
import errno
import gc
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from rivloom import progress
from rivloom.cli import terminal
from rivloom.cli.commands import app
from rivloom.errors import CheckError, Error

_FAILED, _REFUSED = 1, 2
_FAULTS_OF_THE_HOST = errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.EIO
_ALLOCATIONS_BETWEEN_COLLECTIONS = 200_000


def main(arguments: Sequence[str] | None = None) -> None:
    """Exits with 0 when done, 1 if a check failed, and 2 if the input was refused."""
    # Imports and compilation build many objects that last. Searching them for garbage, on the way
    # and at exit, would be a good part of a short command's time.
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)
    try:
        with _interrupted_by_signals(), progress.shown_by(terminal.ProgressBars()):
            app(arguments, prog_name="rivloom")
    except Error as error:
        terminal.show_error(str(error))
        sys.exit(_FAILED if isinstance(error, CheckError) else _REFUSED)
    except MemoryError:
        terminal.show_error("there is not enough memory. Use a smaller model or narrower --dim.")
        sys.exit(_REFUSED)
    except Exception as error:
        if os.environ.get("RIVLOOM_TRACEBACK"):
            raise
        if isinstance(error, OSError) and error.errno in _FAULTS_OF_THE_HOST:
            terminal.show_error(str(error))
            sys.exit(_REFUSED)
        terminal.show_error(
            f"a fault in Rivloom ({type(error).__name__}: {error}). "
            "Please report it; RIVLOOM_TRACEBACK=1 shows where it arose."
        )
        sys.exit(_FAILED)


@contextmanager
def _interrupted_by_signals() -> Iterator[None]:
    """`kill` and a closed terminal end a command as Ctrl-C does, with its drafts cleared away."""
    with ExitStack() as stack:
        for each in signal.SIGTERM, signal.SIGHUP:
            if signal.getsignal(each) is signal.SIG_DFL:  # and not ignored, as under `nohup`
                signal.signal(each, signal.default_int_handler)
                stack.callback(signal.signal, each, signal.SIG_DFL)
        yield
