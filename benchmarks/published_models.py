"""Checks every model in a folder against its own runtime, on several seeded inputs.

    python benchmarks/published_models.py FOLDER [NAME...] [--const INPUT=VALUE] [--target NAME]

FOLDER's SOURCES.tsv has a `file` column, and an `inputs` column with each input's shape in JSON. A
`--const` applies to every model that has such an input. The rules are those of `rivloom verify`:
floats agree to 1e-4 of the largest output, a quantized ONNX model to one step in every layer, and
TFLite's integers exactly. The status is 1 if any model is refused or differs.
"""

import argparse
import csv
import json
import sys
from pathlib import Path

import numpy as np

import rivloom
from rivloom.expr.dtypes import DTYPES
from rivloom.targets import DEFAULT_TARGET

AMPLITUDES = (1, 0.3, 0.05)
"""Noise at full scale saturates many networks, and would leave most of their range untried."""


def listed_models(folder: Path) -> dict[str, dict[str, list[int]]]:
    with (folder / "SOURCES.tsv").open(newline="") as file:
        rows = csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE)
        return {row["file"]: json.loads(row["inputs"]) for row in rows}


def seeded_inputs(ports: list[dict], seed: int) -> dict[str, np.ndarray]:
    random, amplitude = np.random.default_rng(seed), AMPLITUDES[seed % len(AMPLITUDES)]
    inputs = {}
    for port in ports:
        dtype, values = DTYPES[port["type"]], amplitude * random.standard_normal(port["shape"])
        if not dtype.is_float:
            values = np.clip(np.rint(64 * values) + port["zero_point"], *dtype.limits)
        inputs[port["name"]] = values.astype(dtype.numpy)
    return inputs


def check(path: Path, shapes: dict, consts: dict, target: str, samples: int) -> bool:
    """Prints a row of the table."""
    fixed = {name: value for name, value in consts.items() if name in shapes}
    try:
        program = rivloom.compile(path, target, shapes=shapes, consts=fixed)
        ports = program.report["inputs"]
        # A last layer such as softmax can hide an error, so the inner ones are compared too.
        runs = [program.verify(seeded_inputs(ports, n), per_layer=True) for n in range(samples)]
    except rivloom.Error as error:
        print(f"| `{path.name}` | | | | refused: {error} |", flush=True)
        return False
    outputs = [output for run in runs for output in run.outputs]
    tensors = [*outputs, *(layer.comparison for run in runs for layer in run.layers)]
    error = max(np.inf if x.error is None else x.error / (x.largest or 1) for x in outputs)
    is_exact, passed = all(x.error == 0 for x in tensors), all(run.ok for run in runs)
    verdict = "WRONG" if not passed else "exact" if is_exact else "within tolerance"
    row = (f"`{path.name}`", runs[0].runtime, len(runs[0].layers), f"{error:.2g}", verdict)
    print(f"| {' | '.join(map(str, row))} |", flush=True)
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", help="files of the folder; default: all")
    parser.add_argument("--const", action="append", default=[], metavar="INPUT=VALUE")
    parser.add_argument("--target", default=DEFAULT_TARGET)
    parser.add_argument("--samples", type=int, default=len(AMPLITUDES))
    options = parser.parse_args()
    models = listed_models(options.folder)
    consts = {name: json.loads(value) for name, value in (c.split("=") for c in options.const)}
    print("| Model | Reference | Layers compared | Error | Result |\n|---|---|---|---|---|")
    passed = [
        check(options.folder / name, models[name], consts, options.target, options.samples)
        for name in options.names or sorted(models)
    ]
    print(f"\n{sum(passed)} of {len(passed)} match, on {options.samples} inputs each.")
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
