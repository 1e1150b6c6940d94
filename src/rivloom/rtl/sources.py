"""The Verilog files of a design: the generated NPU, the packaged core, and what joins them."""

from __future__ import annotations

from functools import cache
from importlib.resources import files
from pathlib import Path

from rivloom.frontends.extras import require_extra
from rivloom.output.templating import render
from rivloom.rtl.yosys import run_yosys
from rivloom.targets.buildable import Design

NPU, _CORE, _MEMORIES, _SOC, TESTBENCH = "npu.v", "picorv32.v", "memories.v", "soc.v", "testbench.v"
CORE_PARAMETERS = {
    "BARREL_SHIFTER": 1,
    "ENABLE_FAST_MUL": 1,
    "ENABLE_DIV": 1,
    "ENABLE_PCPI": 1,
}
_TO_VERILOG = f"""
read_rtlil npu.il
proc -norom
techmap -map even_widths.v
opt_clean -purge
write_verilog -noattr -noparallelcase {NPU}
"""
_TIMESCALE = "`timescale 1 ns / 1 ps\n"


@cache
def sources(design: Design) -> dict[str, str]:
    """All that is synthesizable, by the names of its files."""
    require_extra("chip", "RTL", "amaranth", "pyosys", "pythondata_cpu_picorv32")
    return {
        _CORE: core(),
        _MEMORIES: memories(),
        NPU: _TIMESCALE + _npu(design),
        _SOC: _rendered(_SOC, design=design, core_parameters=CORE_PARAMETERS),
    }


def core() -> str:
    from pythondata_cpu_picorv32 import data_location

    return Path(data_location, _CORE).read_text("utf-8")


def memories() -> str:
    return _fixed(_MEMORIES)


def testbench(design: Design, image: str = "", tohost: int = 0) -> str:
    """The image and the address are its defaults."""
    return _rendered(TESTBENCH, design=design, image=image, tohost=tohost)


def generator_texts() -> list[str]:
    """All that decides the Verilog, besides the design and the packages that make it."""
    package = Path(__file__).parent.parent
    paths = [
        *package.glob("rtl/**/*.*"),
        *package.glob("isa/**/npu*.*"),
        package / "targets/buildable.py",
    ]
    return [path.read_text("utf-8") for path in sorted(paths) if path.suffix != ".pyc"]


def _fixed(name: str) -> str:
    return (files("rivloom.rtl") / "templates" / name).read_text("utf-8")


def _rendered(name: str, **values: object) -> str:
    return render(name, package="rivloom.rtl", word=lambda value: f"32'h{value:08x}", **values)


def _npu(design: Design) -> str:
    from amaranth.back import rtlil

    from rivloom.rtl.hardware.npu import Npu

    top = Npu(design)
    modules = (rtlil.convert(x, x.name, emit_src=False) for x in (top, top.column, top.requantizer))
    return run_yosys(
        _TO_VERILOG, {"npu.il": "".join(modules), "even_widths.v": _fixed("even_widths.v")}, NPU
    )[0]
