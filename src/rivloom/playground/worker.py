"""The process that answers one request, in the folder where it is started."""

from __future__ import annotations

import faulthandler
import json
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import rivloom
from rivloom.errors import Error
from rivloom.expr import Array, greatest
from rivloom.frontends.formats import format_of
from rivloom.options import Bindings
from rivloom.output.names import PAGE
from rivloom.output.units import byte_text, count_text, energy_text, time_text
from rivloom.playground.jobs import ANSWER, REQUEST
from rivloom.playground.request import Request, parse_request
from rivloom.program import Program
from rivloom.quantizer.driver import NothingToQuantizeError
from rivloom.runners.verification import Verification

_LONGEST_STAGE = 1 << 19
_CALIBRATION_SAMPLES = 8
_GRACE_SECONDS = 10
_KINDS = {".graph": "Graph", ".loops": "Loops", ".machine": "Machine"}


def compiled(request: Request) -> dict[str, Any]:
    model = Path("model").with_suffix(Path(request.model or "a.onnxtxt").suffix)
    if request.model is None:
        model.write_text(request.text, "utf-8")
    if request.model is None and not request.text.strip():
        raise Error("there is no model yet. Pick an example, or type one.")
    program, notices = _program(model, request)
    verification = program.verify() if request.run else None
    result, report = verification.result if verification else None, program.report
    program.save(folder := Path("out"), result=result)
    notices += report["notices"]
    notices += [x.partition(" Give ")[0] for x in verification.notices] if verification else []
    sizes = {"code": "code_bytes", "weights": "weight_bytes", "arena": "arena_bytes"}
    return {
        "stages": [*_stages(folder)],
        "layers": [
            {key: layer[key] for key in ("name", "kind", "engine", "schedule", "kernels")}
            | {"cycles": result.layers[at].cycles if result else None}
            for at, layer in enumerate(report["layers"])
        ],
        "figures": {"MACs": count_text(report["macs"])}
        | {title: byte_text(report[key]) for title, key in sizes.items()},
        "verdict": _verdict(verification) if verification else None,
        "notices": notices,
        "report": (folder / PAGE).read_text("utf-8"),
    }


def _program(model: Path, request: Request) -> tuple[Program, list[str]]:
    compile_as = partial(rivloom.compile, model, request.target, dims=request.dims, dump_ir=True)
    samples = [*_samples(model, request)] if request.precision == "int8" else None
    try:
        program = compile_as(precision=request.precision, calibration=samples)
    except NothingToQuantizeError:
        return compile_as(), ["It has no layer with weights to quantize, so it stays fp32."]
    return program, ["It was calibrated on random inputs."] if samples else []


def _samples(model: Path, request: Request) -> Iterator[dict[str, Array]]:
    inputs = format_of(model).read(model, Bindings(dims=request.dims)).inputs
    generator = np.random.default_rng(1)
    for _ in range(_CALIBRATION_SAMPLES):
        sample = {}
        for x in inputs:
            shape, (low, high) = (
                [*map(greatest, x.shape)],
                x.dtype.limits if x.dtype.bits == 8 else (0, 1),
            )
            values = (
                generator.standard_normal(shape)
                if x.dtype.is_float
                else generator.integers(low, high + 1, shape)
            )
            sample[x.name] = np.asarray(values).astype(x.dtype.numpy)
        yield sample


def _stages(folder: Path) -> Iterator[dict[str, str]]:
    """A pass that changed nothing is left out."""
    previous = ""
    for path in [*sorted((folder / "ir").iterdir()), folder / "model.s"]:
        if (text := path.read_text("utf-8")) != previous:
            more = "\n... `rivloom compile --dump-ir` writes all of it.\n" * (
                len(text) > _LONGEST_STAGE
            )
            name = (
                f"{_KINDS[path.suffix]}: {path.stem.partition('-')[2]}"
                if path.suffix in _KINDS
                else "Assembly"
            )
            yield {"name": name, "text": text[:_LONGEST_STAGE] + more}
        previous = text


def _verdict(verification: Verification) -> dict[str, Any]:
    result, text = verification.result, f"Verified against {verification.runtime}"
    checks = [*verification.outputs, *(layer.comparison for layer in verification.layers)]
    if not verification.ok:
        problems = [f"{x.tensor}: {x.problem}" for x in checks if not x.ok] + [
            *verification.problems
        ]
        text = f"Departs from {verification.runtime}. {problems[0]}"
    figures = {
        "cycles, simulated": count_text(result.cycles or 0),
        "latency": time_text(result.latency_s or 0),
        "energy, estimated": energy_text(result.energy_pj or 0),
    }
    return {"ok": verification.ok, "text": text, "figures": figures}


def main(seconds: float) -> None:
    # Its server ends it sooner, unless that has been killed.
    faulthandler.dump_traceback_later(seconds + _GRACE_SECONDS, exit=True)
    try:
        answer = compiled(parse_request(Path(REQUEST).read_bytes()))
    except Error as error:
        answer = {"error": str(error).replace(f"{Path.cwd()}/", "").removeprefix("model.onnxtxt: ")}
    except MemoryError:
        answer = {"error": "there is not enough memory for it"}
    Path(ANSWER).write_text(json.dumps(answer), "utf-8")


if __name__ == "__main__":
    main(float(sys.argv[1]))
