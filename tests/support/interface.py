"""Lists the public interface, a line for each name, parameter and flag.

After an addition, run this file to bring `tests/stored/interface.txt` up to date.
"""

import dataclasses
import inspect
from pathlib import Path

import typer

import rivloom
from rivloom.cli.commands import app
from rivloom.exploration.result import Exploration
from rivloom.language.generation import Generation
from rivloom.ppa.energy import Energy
from rivloom.primitives import Tensor
from rivloom.program import Program
from rivloom.quantizer.options import Keywords
from rivloom.quantizer.result import Quantized
from rivloom.runners.comparison import Comparison
from rivloom.runners.result import LayerResult, Result, SymbolCost
from rivloom.runners.session import Session
from rivloom.runners.verification import LayerComparison, Verification
from rivloom.sim.machine import Traffic
from rivloom.tuning.options import TuningKeywords

LIST = Path(__file__).parents[1] / "stored" / "interface.txt"
RESULTS = Program, Session, Quantized, Exploration, Generation, rivloom.Range, Tensor
RESULTS += Result, LayerResult, SymbolCost, Traffic, Energy
RESULTS += Verification, LayerComparison, Comparison


def interface():
    lines = [*_command("rivloom", typer.main.get_command(app))]
    for module in rivloom, rivloom.primitives, rivloom.onnx_backend:
        for name in module.__all__:
            lines += _member(f"{module.__name__}.{name}", getattr(module, name))
    for domain in rivloom.image, rivloom.signal:
        for name in dir(domain):
            schema, title = domain[name].op_schema, f"{domain.domain}.{name}"
            lines += [f"{title}({at}: {each.name})" for at, each in enumerate(schema.inputs)]
            lines += [f"{title}(*: {each})" for each in schema.attributes]
    for kind in RESULTS:
        fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
        for name in {*vars(kind), *(field.name for field in fields)}:
            if not name.startswith("_"):
                lines += _member(f"{kind.__name__}.{name}", getattr(kind, name, None))
    lines += [f"quantizing keyword {name}" for name in Keywords.__annotations__]
    lines += [f"tuning keyword {name}" for name in TuningKeywords.__annotations__]
    return set(lines)


def _command(name, command):
    yield name
    yield from (f"{name} {flag}" for x in command.params for flag in x.opts if flag[0] == "-")
    for word, inner in getattr(command, "commands", {}).items():
        yield from _command(f"{name} {word}", inner)


def _member(name, value):
    yield name
    if inspect.isfunction(value):
        for at, each in enumerate(inspect.signature(value).parameters.values()):
            if each.name != "self" and each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL):
                yield f"{name}({'*' if each.kind is each.KEYWORD_ONLY else at}: {each.name})"


if __name__ == "__main__":
    LIST.write_text("".join(f"{line}\n" for line in sorted(interface())), "utf-8")
