"""Virtual environments for what the benchmark installs from PyPI, and the models' export."""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

_EXPORTER = Path(__file__).parents[1] / "export_models.py"
_EXPORT_STEPS = (
    ("torch==2.13.0", "onnxscript", "transformers", "pillow"),
    ("--no-deps", "torchvision==0.29.1", "timm"),
)


def python_with(folder: Path, *steps: Sequence[str]) -> Path:
    """The interpreter of an environment in which pip has installed each step's arguments."""
    python, stamp = folder / "bin" / "python", folder / "installed.txt"
    wanted = "".join(" ".join(step) + "\n" for step in steps)
    if not stamp.exists() or stamp.read_text() != wanted:
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        for step in steps:
            subprocess.run([python, "-m", "pip", "install", "--quiet", *step], check=True)
        stamp.write_text(wanted)
    return python


def export(name: str, models: Path, environments: Path) -> None:
    """By way of another folder, so that an interrupted export leaves no part of a model."""
    python, drafts = python_with(environments / "export", *_EXPORT_STEPS), models / "drafts"
    subprocess.run([python, _EXPORTER, drafts, name], check=True)
    (drafts / f"{name}.onnx").replace(models / f"{name}.onnx")
    (drafts / f"{name}.torchscript.onnx").unlink()
