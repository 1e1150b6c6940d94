"""`rivloom demo`: a small classifier from model to verified machine code, on labelled images."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import numpy as np

import rivloom
from rivloom.cli import summaries
from rivloom.cli.terminal import Part, show, show_json, show_table
from rivloom.program import verify_each
from rivloom.runners.verification import Verification

_FOLDER = Path(rivloom.__file__).parent / "demo"


def run_demo(
    target: str, settings: Mapping[str, object], folder: Path | None, as_json: bool
) -> bool:
    """Returns whether the program agrees with onnxruntime on every image."""
    program = rivloom.compile(_FOLDER / "fashion.onnx", target, settings=settings)
    with np.load(_FOLDER / "samples.npz") as stored:
        images, labels, classes = stored["images"], stored["labels"], stored["classes"].tolist()
    checks = verify_each(program, ({"image": x[None, None] / np.float32(255)} for x in images))
    samples = [_sample(*pair, classes) for pair in zip(checks, labels, strict=True)]
    worst = max(checks, key=lambda check: (not check.ok, check.outputs[0].error or 0))
    if folder is not None and worst.ok:
        program.save(folder, result=checks[0].result)

    if as_json:
        figures = summaries.result_json(checks[0].result)
        show_json(
            {"ok": worst.ok, "target": program.report["target"], "samples": samples} | figures
        )
        return worst.ok
    summaries.show_heading(program.report, "compiled for")
    summaries.show_sizes(program.report)
    summaries.show_cycles(checks[0].result)
    _show_samples(samples)
    summaries.show_verdict(worst)
    if folder is not None and worst.ok:
        show(f"Wrote {folder}.")
    show("Next: ", ("rivloom compile YOUR_MODEL.onnx -o out --verify", "bold"))
    return worst.ok


def _sample(check: Verification, label: int, classes: list[str]) -> summaries.Json:
    (probabilities,) = np.nan_to_num(check.result.outputs["probabilities"])
    return {
        "label": classes[label],
        "predicted": classes[probabilities.argmax()],
        "probability": float(probabilities.max()),
    }


def _show_samples(samples: list[summaries.Json]) -> None:
    rows: list[list[Part]] = []
    for sample in samples:
        mark = ("right", "green") if sample["predicted"] == sample["label"] else ("wrong", "yellow")
        rows.append([sample["label"], sample["predicted"], f"{sample['probability']:.0%}", mark])
    right = sum(sample["predicted"] == sample["label"] for sample in samples)
    show()
    show_table(rows, "llrl", ["image of", "predicted", "confidence", ""])
    show("  ", (f"{right} of {len(samples)} Fashion-MNIST test images are named right.", "dim"))
