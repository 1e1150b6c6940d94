"""Train the Fashion-MNIST classifier that `rivloom demo` compiles, and pick its sample images.

    python examples/train_demo.py [FOLDER]

Needs torch, onnx and onnxruntime. It takes a few minutes on one CPU core.
"""

import argparse
import gzip
import io
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from torch import nn
from torch.nn import functional

DEMO_FOLDER = Path(__file__).resolve().parents[1] / "src" / "rivloom" / "demo"
DEBIAN_DATASET = Path("/usr/share/datasets/fashion-mnist")
CLASSES = (
    "T-shirt/top",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Ankle boot",
)
LAYER_NAMES = {
    "Conv": "conv",
    "Relu": "relu",
    "MaxPool": "pool",
    "Add": "add",
    "GlobalAveragePool": "average",
    "Flatten": "flatten",
    "Gemm": "linear",
    "Softmax": "softmax",
}

SEED = 0
EPOCHS = 4
BATCH_SIZE = 64
PEAK_LEARNING_RATE = 0.01


def convolution(inputs: int, outputs: int, size: int, groups: int = 1) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, padding=size // 2, groups=groups, bias=False),
        nn.BatchNorm2d(outputs),
    )


def separable_convolution(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        convolution(inputs, inputs, 3, groups=inputs),
        nn.ReLU(),
        convolution(inputs, outputs, 1),
    )


class Residual(nn.Module):
    def __init__(self, branch: nn.Module) -> None:
        super().__init__()
        self.branch = branch

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return features + self.branch(features)


def build_network() -> nn.Sequential:
    """Images to logits, with one of each kind of layer that larger CNNs are made of."""
    return nn.Sequential(
        convolution(1, 32, 3),
        nn.ReLU(),
        nn.MaxPool2d(2),
        convolution(32, 32, 3),
        nn.ReLU(),
        nn.MaxPool2d(2),
        separable_convolution(32, 64),
        nn.ReLU(),
        Residual(separable_convolution(64, 64)),
        nn.ReLU(),
        Residual(separable_convolution(64, 64)),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(64, len(CLASSES)),
    )


def read_idx(path: Path) -> np.ndarray:
    """An idx file of bytes: three bytes of magic, the rank, big-endian sizes, then the data."""
    content = gzip.decompress(path.read_bytes())
    rank = content[3]
    shape = np.frombuffer(content, ">u4", count=rank, offset=4)
    return np.frombuffer(content, np.uint8, offset=4 + 4 * rank).reshape(shape)


def read_split(folder: Path, split: str) -> tuple[np.ndarray, np.ndarray]:
    images = read_idx(folder / f"{split}-images-idx3-ubyte.gz")
    labels = read_idx(folder / f"{split}-labels-idx1-ubyte.gz")
    return images, labels.astype(np.int64)


def to_input(images: np.ndarray) -> np.ndarray:
    return images[:, np.newaxis].astype(np.float32) / 255


def train(network: nn.Module, images: np.ndarray, labels: np.ndarray) -> None:
    inputs, targets = torch.from_numpy(to_input(images)), torch.from_numpy(labels)
    steps_per_epoch = -(-len(inputs) // BATCH_SIZE)
    # Pooling and depthwise convolution train much faster on a CPU with channels last.
    network.to(memory_format=torch.channels_last).train()
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, PEAK_LEARNING_RATE, epochs=EPOCHS, steps_per_epoch=steps_per_epoch
    )
    for epoch in range(1, EPOCHS + 1):
        total_loss = 0.0
        for batch in torch.randperm(len(inputs)).split(BATCH_SIZE):
            loss = functional.cross_entropy(network(inputs[batch]), targets[batch])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            total_loss += loss.item()
        print(f"epoch {epoch}: mean loss {total_loss / steps_per_epoch:.3f}", flush=True)


def export(network: nn.Module) -> onnx.ModelProto:
    # The TorchScript exporter folds batch norms, and records no stack traces or file paths.
    file = io.BytesIO()
    torch.onnx.export(
        nn.Sequential(network, nn.Softmax(dim=1)).eval(),
        (torch.zeros(1, 1, 28, 28),),
        file,
        input_names=["image"],
        output_names=["probabilities"],
        opset_version=17,
        dynamo=False,
    )
    model = onnx.load_from_string(file.getvalue())
    name_layers(model.graph)
    onnx.checker.check_model(model, full_check=True)
    return model


def name_layers(graph: onnx.GraphProto) -> None:
    """Replace the exporter's module paths by names that read well in a report: conv1, pool2."""
    tensor_names = {value.name: value.name for value in (*graph.input, *graph.output)}
    for operator, stem in LAYER_NAMES.items():
        nodes = [node for node in graph.node if node.op_type == operator]
        for number, node in enumerate(nodes, start=1):
            node.name = f"{stem}{number}" if len(nodes) > 1 else stem
            tensor_names.setdefault(node.output[0], node.name)
            if operator in ("Conv", "Gemm"):
                tensor_names[node.input[1]] = f"{node.name}.weight"
                tensor_names[node.input[2]] = f"{node.name}.bias"
    for node in graph.node:
        node.input[:] = [tensor_names[name] for name in node.input]
        node.output[:] = [tensor_names[name] for name in node.output]
    for initializer in graph.initializer:
        initializer.name = tensor_names[initializer.name]
    graph.name = "fashion"


def count_correct(model: Path, images: np.ndarray, labels: np.ndarray) -> int:
    """Score the exported file rather than the network, so that the figure is for what ships."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options)
    predictions = [
        session.run(None, {"image": image[np.newaxis]})[0].argmax() for image in to_input(images)
    ]
    return int(np.sum(predictions == labels))


def save_samples(path: Path, images: np.ndarray, labels: np.ndarray) -> None:
    _, first_of_each_class = np.unique(labels, return_index=True)
    np.savez_compressed(
        path,
        images=images[first_of_each_class],
        labels=labels[first_of_each_class],
        classes=np.array(CLASSES),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description="Train the model of `rivloom demo`.")
    parser.add_argument(
        "folder",
        type=Path,
        nargs="?",
        default=DEBIAN_DATASET,
        help="Fashion-MNIST's four gzipped idx files (default: %(default)s)",
    )
    folder = parser.parse_args().folder
    try:
        training_set, test_set = read_split(folder, "train"), read_split(folder, "t10k")
    except FileNotFoundError as error:
        parser.error(f"{error.filename} is missing; give the folder of Fashion-MNIST's idx files")

    torch.set_num_threads(1)
    torch.manual_seed(SEED)
    network = build_network()
    train(network, *training_set)

    model = DEMO_FOLDER / "fashion.onnx"
    onnx.save(export(network), model)
    save_samples(DEMO_FOLDER / "samples.npz", *test_set)
    print(f"{model.name}: {model.stat().st_size:,} bytes")
    print(f"{count_correct(model, *test_set):,} of {len(test_set[1]):,} test images are right")


if __name__ == "__main__":
    main()
