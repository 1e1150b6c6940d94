"""The commands and their options. Each imports what it needs, so that `--help` is quick."""

import shlex
import sys
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import rivloom
from rivloom.cli import exploring, flags, quantizing, summaries, terminal, tuning
from rivloom.cli.groups import taking
from rivloom.cli.isa import app as isa_app
from rivloom.cli.parameters import (
    COMPILING,
    KINDS_OF_MODEL,
    OPERATORS,
    Consts,
    Data,
    Dims,
    DumpIr,
    Entry,
    Folder,
    Json,
    March,
    Models,
    Name,
    Runner,
    Settings,
    Shapes,
    Target,
    Verify,
)
from rivloom.cli.resuming import records_for
from rivloom.cli.targets import app as targets_app
from rivloom.options import DEFAULT_EXPLORED_TARGET, DEFAULT_TARGET

app = typer.Typer(
    help="Compile a trained model to a fast, verified bare-metal RISC-V program.",
    epilog="Exit status: 0 done, 1 a check failed, 2 the input was refused.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.add_typer(targets_app, name="targets")
app.add_typer(isa_app, name="isa")

_DEFAULT_TRIALS, _DEFAULT_RECORDS = 300, Path("rivloom-records.sqlite")


@app.command()
def demo(
    folder: Annotated[
        Path | None, Option("-o", "--output", metavar="DIR", help="Also write the output folder.")
    ] = None,
    target: Target = DEFAULT_TARGET,
    settings: Settings = None,
    as_json: Json = False,
) -> None:
    """Compile, run and verify the model that ships in the package."""
    from rivloom.cli.demo import run_demo

    if not run_demo(target, flags.parse_settings(settings or ()), folder, as_json):
        raise typer.Exit(1)


@app.command()
@taking(COMPILING, quantizing.OPTIONS, tuning.RECORDS, tuning.SEARCH)
def compile(
    context: typer.Context,
    models: Models,
    folder: Annotated[Path, Option("-o", "--output", metavar="DIR", help="The output folder.")],
    target: Target = DEFAULT_TARGET,
    name: Name = "model",
    verify: Verify = False,
    dump_ir: DumpIr = False,
    as_json: Json = False,
) -> None:
    """Compile one model, or several, into a folder of code, weights and reports."""
    given = context.params
    records = (
        records_for(folder, given["records"]) if given["tune"] else nullcontext(given["records"])
    )
    with records as path:
        _compile(models, folder, given | {"records": path})


@app.command()
@taking(tuning.SEARCH, COMPILING, quantizing.OPTIONS)
def tune(
    context: typer.Context,
    models: Models,
    tune: Annotated[
        int,
        Option("--trials", "--tune", metavar="N", min=1, help="In all, earlier runs' included."),
    ] = _DEFAULT_TRIALS,
    records: Annotated[
        Path, Option(metavar="FILE", help="Where trials are kept, for `compile --records`.")
    ] = _DEFAULT_RECORDS,
    folder: Annotated[
        Path | None, Option("-o", "--output", metavar="DIR", help="Also write the output folder.")
    ] = None,
    target: Target = DEFAULT_TARGET,
    name: Name = "model",
    verify: Verify = False,
    dump_ir: DumpIr = False,
    as_json: Json = False,
) -> None:
    """Search for faster schedules of a model's kernels, and record them."""
    _compile(models, folder, context.params)
    if not as_json:
        flag = f"--records {shlex.quote(str(records))}"
        terminal.show("To use these schedules, compile with ", (flag, "bold"))


def _compile(models: list[str], folder: Path | None, given: Mapping[str, Any]) -> None:
    from rivloom.output.bundle import extra_kinds
    from rivloom.output.folder import require_writable

    extras = extra_kinds(given["emit"] or ())
    if folder is not None:
        require_writable(folder)
    program = rivloom.compile(
        flags.parse_models(models),
        given["target"],
        settings=flags.parse_settings(given["settings"] or ()),
        place=flags.parse_places(given["place"] or ()),
        shapes=flags.parse_shapes(given["shapes"] or ()),
        dims=flags.parse_dims(given["dims"] or ()),
        consts=flags.parse_consts(given["consts"] or ()),
        specialize=flags.parse_specials(given["specialize"] or ()),
        state=flags.parse_state(given["state"] or ()),
        wires=flags.parse_wires(given["wire"] or ()),
        fuse=bool(given["fuse"]),
        **{name: given[name] for name in ("march", "mabi", "max_ram", "name", "dump_ir")},
        **quantizing.keywords(given),
        **tuning.keywords(given),
    )
    terminal.show_notices(program.report["notices"])
    verification = program.verify() if given["verify"] else None
    passed = verification is None or verification.ok
    if passed and folder is not None:
        program.save(folder, extras, result=verification.result if verification else None)
    summaries.compiled(program.report, folder if passed else None, verification, given["as_json"])
    if not passed:
        if folder is not None:
            terminal.show_error(f"{folder} was not written. To look into it, leave out --verify.")
        raise typer.Exit(1)


@app.command()
@taking(quantizing.OPTIONS, OPERATORS)
def quantize(
    context: typer.Context,
    model: Annotated[Path, Argument(metavar="MODEL", help=KINDS_OF_MODEL)],
    output: Annotated[
        Path, Option("-o", "--output", metavar="OUT.onnx", help="The file to write.")
    ],
    target: Target = DEFAULT_TARGET,
    settings: Settings = None,
    march: March = None,
    shapes: Shapes = None,
    dims: Dims = None,
    consts: Consts = None,
    as_json: Json = False,
) -> None:
    """Quantize a float model to standard QDQ ONNX: int8 by default."""
    quantizing.require_output(model, output)
    quantized = rivloom.quantize(
        model,
        target,
        settings=flags.parse_settings(settings or ()),
        march=march,
        shapes=flags.parse_shapes(shapes or ()),
        dims=flags.parse_dims(dims or ()),
        consts=flags.parse_consts(consts or ()),
        **quantizing.keywords(context.params),
    )
    quantized.save(output)
    quantizing.show_result(quantized, output, context.params)


@app.command()
def generate(
    invocation: typer.Context,
    model: Annotated[
        Path, Argument(metavar="MODEL|DIR", help="hf:ORG/NAME, a checkpoint or an output folder.")
    ],
    prompt: Annotated[str | None, Argument(metavar="[PROMPT]")] = None,
    folder: Annotated[
        Path | None, Option("-o", "--output", metavar="DIR", help="Also write the output folder.")
    ] = None,
    target: Annotated[
        str | None, Option("-t", "--target", metavar="NAME|FILE", help="Default: spacemit-k1.")
    ] = None,
    settings: Settings = None,
    context: Annotated[
        int | None, Option(metavar="N", help="The most tokens that it holds. Default: 512.")
    ] = None,
    precision: Annotated[
        str | None,
        Option(metavar="P", help="Of the weights: fp32 (default), int8, int4 and so on."),
    ] = None,
    calibration: Annotated[
        Path | None, Option(metavar="FILE", help="Text to quantize on. Default: the model's own.")
    ] = None,
    emit: Annotated[list[str] | None, Option(metavar="KIND,...", help="As for `compile`.")] = None,
    max_tokens: Annotated[int, Option(metavar="N", help="The most to generate.")] = 32,
    temperature: Annotated[float, Option(metavar="T", help="0 takes the likeliest token.")] = 0,
    seed: Annotated[int, Option(metavar="N", help="For a temperature above 0.")] = 0,
    raw: Annotated[bool, Option("--raw", help="Continue the text, with no chat template.")] = False,
    runner: Annotated[str, Option(metavar="sim|c", help="What runs the program.")] = "sim",
    as_json: Json = False,
) -> None:
    """Compile a language model of the Llama architecture, and generate text with it."""
    from rivloom.cli import generating

    generating.generate(model, prompt, invocation.params)


@app.command()
@taking(exploring.OPTIONS)
def explore(
    context: typer.Context,
    models: Annotated[list[str], Argument(metavar="[NAME=]MODEL...", help=KINDS_OF_MODEL)],
    folder: Annotated[
        Path, Option("-o", "--output", metavar="DIR", help="For the plot and the target files.")
    ] = Path("exploration"),
    target: Target = DEFAULT_EXPLORED_TARGET,
    settings: Settings = None,
    shapes: Shapes = None,
    dims: Dims = None,
    consts: Consts = None,
    as_json: Json = False,
) -> None:
    """Search for the chips that run some models best, within limits."""
    with records_for(folder, context.params["records"]) as path:
        is_within_limits = exploring.explore(models, folder, context.params | {"records": path})
    if not is_within_limits:
        raise typer.Exit(1)


@app.command()
def rtl(
    context: typer.Context,
    program: Annotated[
        Path | None, Argument(metavar="[DIR]", help="An output folder, for its target and image.")
    ] = None,
    folder: Annotated[
        Path, Option("-o", "--output", metavar="DIR", help="For the Verilog.")
    ] = Path("rtl"),
    target: Annotated[
        str | None, Option("-t", "--target", metavar="NAME|FILE", help="Default: npu8.")
    ] = None,
    settings: Settings = None,
    data: Data = None,
    entry: Entry = None,
    synthesize: Annotated[
        bool, Option("--synthesize", help="Find the logic's area and critical path with Yosys.")
    ] = False,
    liberty: Annotated[
        Path | None, Option(metavar="FILE", help="The standard cells: .lib or .lib.gz.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Write Verilog for a target's NPU, a small SoC around it, and a test bench."""
    from rivloom.cli.rtl import write

    write(program, folder, context.params)


@app.command()
def playground(
    port: Annotated[
        int, Option(metavar="N", min=0, max=65535, help="0 takes any free one.")
    ] = 8642,
    time_limit: Annotated[float, Option(metavar="S", min=1, help="For each compilation.")] = 120,
    memory_limit: Annotated[str, Option(metavar="SIZE", help="Likewise.")] = "4GiB",
) -> None:
    """Serve a page, to this machine alone, that shows each stage of a compilation."""
    from rivloom.playground.jobs import Limits
    from rivloom.playground.server import Playground
    from rivloom.targets.quantities import size_in_bytes
    from rivloom.toolchain import cache_folder

    limits = Limits(time_limit, size_in_bytes("--memory-limit", memory_limit))
    with Playground(port, limits, cache_folder() / "uploads") as server:
        terminal.show("The playground is at ", (server.url, "bold"), ". Ctrl-C stops it.")
        with suppress(KeyboardInterrupt):
            server.serve_forever()


@app.command()
def run(
    program: Annotated[
        Path, Argument(metavar="DIR|FILE.elf", help="An output folder, or any static RISC-V ELF.")
    ],
    arguments: Annotated[
        list[str] | None, Argument(metavar="[-- ARGUMENT...]", help="For the ELF's program.")
    ] = None,
    data: Data = None,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="OUT.npz", help="Save the outputs.")
    ] = None,
    entry: Entry = None,
    runner: Runner = "sim",
    repeat: Annotated[int, Option(metavar="N", help="Call the model N times in a row.")] = 1,
    check: Annotated[
        bool, Option("--check", help="Trap any access outside the running kernel's buffers.")
    ] = False,
    target: Annotated[
        str | None, Option("-t", "--target", metavar="NAME|FILE", help="The target for an ELF.")
    ] = None,
    settings: Settings = None,
    march: March = None,
    trace: Annotated[
        bool, Option("--trace", help="Print each instruction on standard error.")
    ] = False,
    trace_file: Annotated[
        Path | None, Option(metavar="FILE", help="Write the trace to a file instead.")
    ] = None,
    profile: Annotated[bool, Option("--profile", help="Show the cycles of each symbol.")] = False,
    counters: Annotated[
        bool, Option("--counters", help="Show traffic, stalls, and energy and area by component.")
    ] = False,
    report: Annotated[
        bool, Option("--report", help="Put this run's figures in the folder's reports.")
    ] = False,
    limit: Annotated[int | None, Option(metavar="N", help="Stop after N instructions.")] = None,
    as_json: Json = False,
) -> None:
    """Run a compiled model and show its cycles layer by layer, or simulate any static ELF."""
    from rivloom.cli import running
    from rivloom.runners.probes import Probes

    probes = Probes(trace_file or (sys.stderr if trace else None), profile, counters, limit)
    for_folder = {"--input": data, "--output": output, "--check": check, "--entry": entry}
    for_folder |= {"--runner": runner != "sim", "--repeat": repeat != 1, "--report": report}
    for_file = {"--target": target, "--set": settings, "--march": march, "an argument": arguments}
    if running.is_executable(program):
        running.refuse(for_folder, f"is for an output folder, and {program} is a file")
        overrides = flags.parse_settings(settings or ())
        running.run_file(program, arguments or (), target, overrides, march, probes, as_json)
    else:
        running.refuse(for_file, "is for an ELF file. A folder runs on its own target.toml.")
        running.run_folder(
            program, entry, data, output, runner, repeat, check, report, probes, as_json
        )


@app.command()
@taking(OPERATORS)
def verify(
    folder: Folder,
    model: Annotated[
        Path | None, Option("--model", metavar="MODEL", help="Default: the one that was compiled.")
    ] = None,
    data: Data = None,
    per_layer: Annotated[
        bool, Option("--per-layer", help="List each layer, and find the first that departs.")
    ] = False,
    rtol: Annotated[
        float, Option(metavar="R", help="Error allowed, as a share of a tensor's largest value.")
    ] = 1e-4,
    atol: Annotated[float, Option(metavar="A", help="Error allowed on top of that.")] = 0,
    entry: Entry = None,
    runner: Runner = "sim",
    as_json: Json = False,
) -> None:
    """Compare a compiled model's results with those of its source."""
    program = rivloom.load(folder)
    verification = program.verify(
        data, entry=entry, model=model, per_layer=per_layer, rtol=rtol, atol=atol, runner=runner
    )
    summaries.verified(program.report, verification, per_layer, as_json)
    if not verification.ok:
        raise typer.Exit(1)


@app.command()
@taking(OPERATORS)
def ops(
    model: Annotated[Path | None, Argument(metavar="[MODEL]", help=KINDS_OF_MODEL)] = None,
    target: Target = DEFAULT_TARGET,
    settings: Settings = None,
    march: March = None,
    shapes: Shapes = None,
    dims: Dims = None,
    consts: Consts = None,
    as_json: Json = False,
) -> None:
    """List the supported operators, or all that keeps a model from compiling."""
    from rivloom.cli.ops import check_model, list_operators
    from rivloom.options import Bindings
    from rivloom.targets import load_target

    machine = load_target(target, flags.parse_settings(settings or ()), march=march)
    bindings = Bindings(
        flags.parse_shapes(shapes or ()),
        flags.parse_dims(dims or ()),
        flags.parse_consts(consts or ()),
    )
    if model is None:
        list_operators(as_json)
    elif not check_model(model, machine, bindings, as_json):
        raise typer.Exit(1)
