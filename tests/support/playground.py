"""A playground on a free port of this machine."""

import threading
from contextlib import contextmanager

from rivloom.playground.jobs import Limits
from rivloom.playground.server import Playground

AMPLE = Limits(120, 1 << 32)


@contextmanager
def serving(folder, limits=AMPLE):
    with Playground(0, limits, folder / "uploads") as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
