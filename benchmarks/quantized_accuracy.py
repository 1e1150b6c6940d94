"""Accuracy and size at each precision, beside those of onnxruntime's static quantizer.

    python benchmarks/quantized_accuracy.py images resnet50.onnx IMAGES WORK [NAME...]
    python benchmarks/quantized_accuracy.py sentences minilm.onnx TEXT WORK [NAME...]

IMAGES is a folder with one image of each ImageNet class, so that a label is its place in sorted
order. Such a sample may well be from the training set: it compares precisions, and its figure is
no validation accuracy. TEXT is WikiText-2's `test.txt`. Every fifth sample calibrates, and the
others evaluate.

A NAME is a preset, `WEIGHTS+ACTIVATIONS`, `int8@METHOD`, or `onnxruntime@METHOD`. The outputs come
from the compiled program, as C on this host, or with `--runner onnxruntime` from the QDQ model.
WORK keeps the quantized models and all outputs, and a run goes on where the last one stopped.
"""

import argparse
import json
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx.numpy_helper import to_array

import rivloom
from rivloom.frontends.onnx.reference import open_session
from rivloom.quantizer.images import image_reader
from rivloom.quantizer.options import Options
from rivloom.quantizer.ports import Port
from rivloom.quantizer.preparation import prepare

PRESETS = ("fp16", "bf16", "int8", "fp8", "int4", "fp4")
BASELINES = ("onnxruntime@MinMax", "onnxruntime@Percentile")
IMAGENET = Options(resize=256, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))
TOKENIZER = "Xenova/all-MiniLM-L6-v2"
SENTENCES, TOKENS = 1000, 64
SAVE_EVERY = 20

Feed = dict[str, np.ndarray]


@dataclass(frozen=True)
class Task:
    count: int
    feed: Callable[[int], Feed]
    summarize: Callable[[np.ndarray], np.ndarray]
    """Makes one vector of the first output."""
    score: Callable[[np.ndarray, np.ndarray], dict[str, float]]
    """Given the vectors of a model and those of the float one."""
    dims: dict[str, int | rivloom.Range]

    @property
    def evaluated(self) -> list[int]:
        return [at for at in range(self.count) if at % 5]

    def calibration(self) -> Iterator[Feed]:
        return map(self.feed, range(0, self.count, 5))


def images(model: onnx.ModelProto, folder: Path) -> Task:
    files = sorted(file for file in folder.iterdir() if file.suffix.lower() == ".jpeg")
    name, shape = model.graph.input[0].name, (1, 3, 224, 224)
    reader = image_reader([Port(name, np.dtype(np.float32), shape, shape, shape)], IMAGENET)

    def feed(at: int) -> Feed:
        return {name: np.ascontiguousarray(reader.read(files[at])[np.newaxis])}

    def score(logits: np.ndarray, floats: np.ndarray) -> dict[str, float]:
        return {
            "top-1 %": 100 * np.mean(logits.argmax(1) == task.evaluated),
            "agreement %": 100 * np.mean(logits.argmax(1) == floats.argmax(1)),
            "logit error %": 100 * np.linalg.norm(logits - floats) / np.linalg.norm(floats),
        }

    task = Task(len(files), feed, np.ravel, score, {})
    return task


def sentences(model: onnx.ModelProto, text: Path) -> Task:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_pretrained(TOKENIZER)
    tokenizer.no_padding()
    tokenizer.enable_truncation(TOKENS)
    found = re.findall(r"[^.=\n]{60,} \.", text.read_text(encoding="utf-8").replace(" @-@ ", "-"))
    chosen = [sentence for sentence in dict.fromkeys(found) if "<unk>" not in sentence][:SENTENCES]

    def feed(at: int) -> Feed:
        ids = np.array([tokenizer.encode(chosen[at]).ids])
        return {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}

    def embedding(states: np.ndarray) -> np.ndarray:
        mean = states[0].mean(axis=0)
        return mean / np.linalg.norm(mean)

    def score(vectors: np.ndarray, floats: np.ndarray) -> dict[str, float]:
        cosines = (vectors * floats).sum(axis=1)
        nearest = [(v @ v.T - 2 * np.eye(len(v))).argmax(1) for v in (vectors, floats)]
        return {
            "mean cosine %": 100 * cosines.mean(),
            "least cosine %": 100 * cosines.min(),
            "same neighbour %": 100 * np.mean(nearest[0] == nearest[1]),
        }

    batch, length = (axis.dim_param for axis in model.graph.input[0].type.tensor_type.shape.dim)
    return Task(len(chosen), feed, embedding, score, {batch: 1, length: rivloom.Range(1, TOKENS)})


def quantize_with_onnxruntime(source: Path, task: Task, method: str, path: Path) -> None:
    """QDQ with a scale for each channel. Of a transformer it takes only the products with weights,
    for rounding every tensor would do it no justice."""
    import onnx_ir
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        """In slices, which is how onnxruntime's histograms come to fit in memory."""

        def __len__(self) -> int:
            return len(range(0, task.count, 5))

        def set_range(self, start_index: int, end_index: int) -> None:
            self.feeds = map(task.feed, range(0, task.count, 5)[start_index:end_index])

        def get_next(self) -> Feed | None:
            return next(self.feeds, None)

    options, operators = {"CalibStridedMinMax": 1 if task.dims else 10}, None
    if task.dims:
        operators = ["MatMul", "Gather"]
        options |= {"MatMulConstBOnly": True, "OpTypesToExcludeOutputQuantization": operators}
    with tempfile.TemporaryDirectory() as folder:
        onnx_ir.save(prepare(source, opset=13), prepared := Path(folder, "model.onnx"))
        quantization.quantize_static(
            prepared,
            path,
            Reader(),
            quant_format=quantization.QuantFormat.QDQ,
            op_types_to_quantize=operators,
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
            calibrate_method=quantization.CalibrationMethod[method],
            extra_options=options,
        )


def quantized(name: str, task: Task, arguments: argparse.Namespace) -> Path:
    if name == "fp32":
        return arguments.model
    path = arguments.work / f"{name}.onnx"
    if path.exists():
        return path
    started, (formats, _, method) = time.process_time(), name.partition("@")
    if formats == "onnxruntime":
        quantize_with_onnxruntime(arguments.model, task, method, path)
    else:
        precision, _, activations = formats.partition("+")
        result = rivloom.quantize(
            arguments.model,
            arguments.target,
            precision=precision,
            activations=activations or None,
            calibration=task.calibration(),
            calibration_method=method or None,
            dims=task.dims,
        )
        path.with_suffix(".json").write_text(json.dumps(result.report, indent=1))
        result.save(path)
    print(f"quantized {name} in {time.process_time() - started:.0f} s of CPU time", flush=True)
    return path


def evaluated(name: str, task: Task, arguments: argparse.Namespace) -> dict[str, np.ndarray]:
    """The `vectors`, and for a compiled program its `weight_bytes`."""
    model, path = (
        quantized(name, task, arguments),
        arguments.work / f"{name}.{arguments.runner}.npz",
    )
    is_current = path.exists() and path.stat().st_mtime >= model.stat().st_mtime
    saved = dict(np.load(path)) if is_current else {}
    vectors = list(saved.get("vectors", ()))
    if len(vectors) == len(task.evaluated):
        return saved
    if arguments.runner == "onnxruntime":
        session = open_session(model, quick=True, threads=1)
    else:
        program = rivloom.compile(model, arguments.target, dims=task.dims)
        saved["weight_bytes"] = program.report["weight_bytes"]
    for at in task.evaluated[len(vectors) :]:
        if arguments.runner == "onnxruntime":
            outputs = session.run(None, task.feed(at))
        else:
            outputs = list(program.run(task.feed(at), runner=arguments.runner).outputs.values())
        vectors.append(task.summarize(outputs[0]))
        if len(vectors) % SAVE_EVERY == 0 or at == task.evaluated[-1]:
            saved["vectors"] = np.array(vectors)
            np.savez(staged := path.with_suffix(".part.npz"), **saved)
            staged.replace(path)
    return saved


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("task", choices=["images", "sentences"])
    for name in ("model", "data", "work"):
        parser.add_argument(name, type=Path)
    parser.add_argument("names", nargs="*", default=[*PRESETS, *BASELINES])
    parser.add_argument("--target", default="spacemit-k1-ime")
    parser.add_argument("--runner", choices=["c", "sim", "onnxruntime"], default="c")
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    make = images if arguments.task == "images" else sentences
    task = make(model := onnx.load(arguments.model), arguments.data)
    # The float model's classes and the baselines' are those that onnxruntime gives.
    outside = argparse.Namespace(**vars(arguments) | {"runner": "onnxruntime"})
    floats = evaluated("fp32", task, outside)
    float_bytes = sum(each.nbytes for each in map(to_array, model.graph.initializer))
    for name in ("fp32", *arguments.names):
        is_outside = name == "fp32" or name.startswith("onnxruntime")
        result = evaluated(name, task, outside if is_outside else arguments)
        scores = task.score(result["vectors"], floats["vectors"])
        figures = [f"{label} {value:.2f}" for label, value in scores.items()]
        if size := int(result.get("weight_bytes", 0)):
            figures.append(f"compiled weights {size:,} B, {float_bytes / size:.2f}x smaller")
        elif (size := (arguments.work / f"{name}.onnx")).exists():
            figures.append(
                f"file {arguments.model.stat().st_size / size.stat().st_size:.2f}x smaller"
            )
        print(f"{name:24}", " | ".join(figures), flush=True)


if __name__ == "__main__":
    main()
