"""The process in which trials run: it reads jobs on its standard input, and answers each.

A trial that crashes or hangs takes only this process with it. Between trials it keeps what it has
worked out about their kernels.
"""

from __future__ import annotations

import pickle
import signal
import sys
from contextlib import suppress
from functools import lru_cache

from rivloom.backend.selector import Selector
from rivloom.errors import Error, HostError
from rivloom.targets import Target
from rivloom.tuning.jobs import Errand, Job, Outcome
from rivloom.tuning.options import CYCLES, SIMULATOR
from rivloom.tuning.subject import Bench
from rivloom.tuning.timing import cost_of, timed

_KERNELS_KEPT = 64


@lru_cache(maxsize=2)
def _selector(target: str) -> Selector:
    return Selector(Target.model_validate_json(target))


@lru_cache(maxsize=_KERNELS_KEPT)
def _bench(subject: bytes, target: str, runner: str) -> Bench:
    return Bench(pickle.loads(subject), _selector(target), copies_inputs=runner == SIMULATOR)


@lru_cache(maxsize=_KERNELS_KEPT)
def _default_cycles_for_each(bench: Bench, objective: str) -> float:
    default = timed(*bench.program({}), SIMULATOR)[0].layers[-1]
    return default.cycles / cost_of(default, objective)


def _trial(job: Job) -> float:
    """Compiles the kernel, runs it and checks its result. Any objective is scaled so that the
    default's cost is its cycles, in whose terms the cost models work."""
    bench = _bench(job.subject, job.target, job.runner)
    result, cycles = timed(*bench.program(job.choices), job.runner, job.timeout)
    bench.check(result)
    if job.objective == CYCLES:
        return result.layers[-1].cycles if result.layers else cycles
    return cost_of(result.layers[-1], job.objective) * _default_cycles_for_each(
        bench, job.objective
    )


def perform(job: Job | Errand) -> Outcome:
    try:
        return Outcome(_trial(job)) if isinstance(job, Job) else Outcome(findings=job.work())
    except (HostError, OSError, MemoryError) as error:
        return Outcome(failure=str(error) or "there was not enough memory", is_lost=True)
    except Error as error:
        return Outcome(failure=str(error))
    except Exception as error:
        return Outcome(failure=f"a fault in Rivloom ({type(error).__name__}: {error})")


def _serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the tuner decides what an interrupt ends
    jobs, answers, sys.stdout = sys.stdin.buffer, sys.stdout.buffer, sys.stderr
    with suppress(EOFError):
        while True:
            answers.write(pickle.dumps(perform(pickle.load(jobs))))
            answers.flush()


if __name__ == "__main__":
    _serve()
