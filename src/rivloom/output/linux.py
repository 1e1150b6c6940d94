"""`--emit linux`: a static executable around the model, for a board or for QEMU."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from pathlib import Path

from rivloom.errors import Error
from rivloom.output.content import Content
from rivloom.output.names import WEIGHTS, Names
from rivloom.output.report import Report
from rivloom.output.status import MEANINGS
from rivloom.output.templating import render
from rivloom.progress import task
from rivloom.targets import Target
from rivloom.toolchain import CLANG, run_compiler

_DRIVER = Path(__file__).parent / "templates" / "linux.c"
_FLAGS = (
    *("-Os", "-g0", "-static", "-nostdlib", "-ffreestanding", "-mcmodel=medany", "-mno-relax"),
    *("-fno-stack-protector", "-fno-sanitize=all", "-fno-asynchronous-unwind-tables"),
)


def linux_executable(report: Report, target: Target, file: Callable[[str], Content]) -> Content:
    """It is built from the folder's own header, object and weights, as a user's program is."""
    names = Names(report.name)
    binding = render(
        "linux_model.h", report=report, name=names.stem, NAME=names.stem.upper(), errors=MEANINGS
    )
    sources = {n: file(n) for n in (f"{names.stem}.h", f"{names.stem}.o", "weights.s", WEIGHTS)}
    sources |= {"linux-model.h": Content.of_text(binding), "linux.c": Content.of_file(_DRIVER)}
    # The driver needs no more of the target than its ABI does.
    features = "".join(f"+{name}" for name in "mfd" if name in target.instruction_set.extensions)
    try:
        with task(f"Linking {names.linux}"), tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            for name, content in sources.items():
                content.write_to(folder / name)
            # zig's cache does not see `.incbin`, and would link in an earlier model's weights.
            no_cache = (f"ZIG_{scope}_CACHE_DIR={folder}/.cache" for scope in ("GLOBAL", "LOCAL"))
            command = [
                *("env", *no_cache, *CLANG, "-target", f"riscv{target.xlen}-linux-none"),
                *(f"-mcpu=generic_rv{target.xlen}{features}", f"-mabi={target.abi}", *_FLAGS),
                *("linux.c", f"{names.stem}.o", "weights.s", "-o", names.linux),
            ]
            run_compiler(command, folder)
            return Content.of_file(folder / names.linux)
    except OSError as error:
        raise Error(
            f"cannot build {names.linux} in {tempfile.gettempdir()}: {error.strerror}. "
            "Set TMPDIR to another folder."
        ) from None
