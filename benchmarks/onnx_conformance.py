"""Runs ONNX's node test cases as machine code in the simulator, at the suite's own tolerances.

    python benchmarks/onnx_conformance.py --operator Gemm --operator Softmax
    python benchmarks/onnx_conformance.py --jobs 2 --results run.jsonl --table docs/operators.md

A case has passed, is refused (`rivloom.Error` names the cause), is wrong, or has crashed. One that
is right only because an output was computed from its inputs at compile time is folded, and has not
passed. The exit status is 1 if any is wrong or has crashed.
"""

import argparse
import json
import multiprocessing
import pickle
import re
import signal
import sys
import time
import traceback
import warnings
from collections import Counter, defaultdict
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.runner import Runner

import rivloom
from rivloom import onnx_backend
from rivloom.errors import CheckError
from rivloom.frontends.onnx import import_model
from rivloom.frontends.onnx.deciding import with_deciding_inputs
from rivloom.graph.interpreter import interpret
from rivloom.options import Bindings
from rivloom.targets import DEFAULT_TARGET

CACHE = Path(__file__).parents[1] / "build" / f"onnx-{onnx.__version__}-cases.pickle"
OUTCOMES = ("passed", "folded", "refused", "wrong", "crashed")
SECONDS_PER_CASE = 120
TABLE_MARK = "<!-- benchmarks/onnx_conformance.py writes the rest of this page. -->\n"


@dataclass(frozen=True)
class Case:
    name: str
    operator: str
    """For a case that spells out an operator's function body, that operator."""
    model: onnx.ModelProto
    data_sets: list
    rtol: float
    atol: float


@dataclass(frozen=True)
class Result:
    name: str
    mode: str
    """The target's name, or "interpreter"."""
    outcome: str
    cause: str = ""
    fixed_inputs: list = field(default_factory=list)
    seconds: float = 0


def has_only_tensors(model):
    types = [info.type for info in (*model.graph.input, *model.graph.output)]
    return all(t.tensor_type.elem_type not in (0, onnx.TensorProto.STRING) for t in types)


def as_arrays(tensors):
    return [
        numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x)
        for x in tensors
    ]


def collect_cases():
    """The cases with no strings, sequences or optionals among their inputs and outputs."""
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        found = {case.name: case for case in collect_testcases() if has_only_tensors(case.model)}
    for name, case in sorted(found.items()):
        nodes = found.get(re.sub(r"_expanded(_ver\d+)?$", "", name), case).model.graph.node
        data_sets = [tuple(map(as_arrays, data_set)) for data_set in case.data_sets]
        yield name, nodes[-1].op_type, case.model, data_sets, case.rtol, case.atol


def load_cases():
    """Building the cases takes longer than running a few, so they are kept."""
    if not CACHE.exists():
        CACHE.parent.mkdir(exist_ok=True)
        CACHE.write_bytes(pickle.dumps(list(collect_cases())))
    return [Case(*fields) for fields in pickle.loads(CACHE.read_bytes())]


def imported(model, inputs):
    """The graph, the arrays for its inputs, and the names of those that were fixed instead."""
    feeds = dict(zip((info.name for info in model.graph.input), inputs, strict=False))
    found, fixed = with_deciding_inputs(model, feeds, partial(import_model, bindings=Bindings()))
    return found.graph, [feeds[value.name] for value in found.graph.inputs], fixed


def interpreted(model, inputs):
    graph, arrays, fixed = imported(model, inputs)
    return interpret(graph, arrays), fixed


def has_constant_output(graph):
    """Whether any output depends on none of the inputs that are left for run time."""
    dependent = set(graph.inputs)
    for node in graph.nodes:
        if not dependent.isdisjoint(node.inputs):
            dependent.update(node.outputs)
    return not dependent.issuperset(graph.outputs)


def simulated(model, inputs, target):
    prepared = onnx_backend.prepare(model, target=target)
    return prepared.run(inputs), prepared.fixed_inputs


def judge(case, mode):
    """The outcome, its cause, and the inputs that were fixed at compile time."""
    execute = interpreted if mode == "interpreter" else partial(simulated, target=mode)
    for inputs, expected in case.data_sets:
        try:
            outputs, fixed = execute(case.model, inputs)
        except Exception as error:
            return *classify(error), []
        try:
            Runner.assert_similar_outputs(expected, list(outputs), case.rtol, case.atol)
        except AssertionError as error:
            return "wrong", " ".join(str(error).split())[:300], fixed
    if fixed and has_constant_output(imported(case.model, inputs)[0]):
        return "folded", "an output depends only on inputs that are fixed at compile time", fixed
    return "passed", "", fixed


def classify(error):
    """Every case is valid, so a refusal that blames the model hides a crash."""
    root = error
    while root.__cause__ is not None:
        root = root.__cause__
    if isinstance(root, rivloom.Error) and not isinstance(root, CheckError):
        return "refused", str(error).removeprefix("ONNX model: ")
    frame = traceback.extract_tb(root.__traceback__)[-1]
    return "crashed", f"{root!r} at {Path(frame.filename).name}:{frame.lineno}"


def give_up(*_):
    raise TimeoutError(f"it took more than {SECONDS_PER_CASE} s")


def run_case(case, mode):
    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(SECONDS_PER_CASE)
    start = time.process_time()
    verdict = judge(case, mode)
    signal.alarm(0)
    return Result(case.name, mode, *verdict, round(time.process_time() - start, 3))


def run_cases(cases, mode, jobs):
    run = partial(run_case, mode=mode)
    if jobs == 1:
        yield from map(run, cases)
        return
    with multiprocessing.get_context("fork").Pool(jobs) as pool:
        yield from pool.imap_unordered(run, cases, chunksize=4)


def saved_results(path, mode):
    lines = path.read_text().splitlines() if path and path.exists() else []
    results = (Result(**json.loads(line)) for line in lines)
    return {result.name: result for result in results if result.mode == mode}


def summary(results):
    counts = Counter(result.outcome for result in results)
    listed = ", ".join(f"{counts[outcome]:,} {outcome}" for outcome in OUTCOMES)
    return f"{counts.total():,} cases: {listed}"


def table(cases, results, target):
    """The generated part of the manual's page."""
    by_operator = defaultdict(list)
    for case in cases:
        by_operator[case.operator].append(results[case.name])
    lines = [
        f"\nonnx {onnx.__version__}, simulated on `{target}`. {summary(results.values())}.\n",
        "| Operator | Passed | Inputs fixed at compile time |\n|---|---|---|",
    ]
    failures = defaultdict(list)
    for operator, own in sorted(by_operator.items()):
        passed = [result for result in own if result.outcome == "passed"]
        fixed = sorted({f"`{name}`" for result in own for name in result.fixed_inputs})
        lines.append(f"| {operator} | {len(passed)} of {len(own)} | {', '.join(fixed)} |")
        for result in own:
            if result.outcome != "passed":
                failures[operator, result.outcome, brief_cause(result)].append(result.name)
    lines.append("\n### Cases that do not pass\n\n| Operator | Outcome | Cause | Cases |")
    lines.append("|---|---|---|---|")
    for (operator, outcome, cause), names in failures.items():
        listed = ", ".join(f"`{name.removeprefix('test_')}`" for name in names)
        lines.append(f"| {operator} | {outcome} | {cause} | {listed} |")
    return "\n".join(lines) + "\n"


def brief_cause(result):
    if result.outcome == "wrong":
        count = re.search(r"Mismatched elements: (\d+) / (\d+)", result.cause)
        if count:
            return f"{count[1]} of {count[2]} elements are outside the tolerance"
    cause = re.sub(r"node '[^']*' \(\w+\): | \(node '[^)]*\)", "", result.cause)
    return cause.split(". ")[0].replace("|", "\\|")


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--operator", action="append", help="only its cases; may be repeated")
    parser.add_argument("--name", default="", help="only cases that match this regular expression")
    parser.add_argument("--target", default=DEFAULT_TARGET)
    parser.add_argument("--interpreter", action="store_true", help="quick: no machine code")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--results", type=Path, help="keep results here, and skip those it has")
    parser.add_argument("--retry", action="store_true", help="run saved failures again")
    parser.add_argument("--table", type=Path, help="rewrite the operator table in this page")
    arguments = parser.parse_args()
    if arguments.table and (arguments.interpreter or arguments.operator or arguments.name):
        parser.error("--table needs every case, as machine code")
    return arguments


def main():
    arguments = parse_arguments()
    mode = "interpreter" if arguments.interpreter else arguments.target
    cases = [
        case
        for case in load_cases()
        if re.search(arguments.name, case.name)
        and case.operator in (arguments.operator or [case.operator])
    ]
    saved = saved_results(arguments.results, mode)
    results = {case.name: saved[case.name] for case in cases if case.name in saved}
    if arguments.retry:
        results = {name: result for name, result in results.items() if result.outcome == "passed"}
    for result in run_cases([c for c in cases if c.name not in results], mode, arguments.jobs):
        results[result.name] = result
        if arguments.results:
            with arguments.results.open("a") as file:
                print(json.dumps(asdict(result)), file=file)
    for name, result in sorted(results.items()):
        if result.outcome != "passed":
            print(f"{result.outcome:8}{name}: {result.cause}")
    print(summary(results.values()))
    if arguments.table:
        prose, _ = arguments.table.read_text().split(TABLE_MARK)
        arguments.table.write_text(prose + TABLE_MARK + table(cases, results, mode))
    return int(any(result.outcome in ("wrong", "crashed") for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
