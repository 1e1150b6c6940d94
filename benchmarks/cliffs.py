"""Looks for shapes that fall far below their roofline.

    python benchmarks/cliffs.py [--count N] [--seed N] [--target NAME]

Half of the shapes are matrix products and half convolutions, with constant weights. Sizes are drawn
evenly on a logarithmic scale from 24 up, and every third is moved to the next prime. Cycles are
simulated, for the whole program from cold caches, so a convolution pays for its NCHW input and
output. The status is 1 if a result is wrong or a shape is below 40% of its roofline.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator
from itertools import count
from math import exp, log, prod

import numpy as np
import onnx

import rivloom
from rivloom.targets import load_target

LEAST_SHARE = 0.4
SMALLEST = 24


def size(random: np.random.Generator, largest: int) -> int:
    drawn = round(exp(random.uniform(log(SMALLEST), log(largest))))
    if random.integers(3):
        return drawn
    return next(n for n in count(drawn) if all(n % factor for factor in range(2, n)))


def model_of(call: str, x: tuple[int, ...], w: tuple[int, ...]) -> onnx.ModelProto:
    text = f"g (float{list(x)} x) => (float[{','.join('?' * len(x))}] y) {{ y = {call}(x, w) }}"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 18]> {text}')
    weights = np.random.default_rng(0).standard_normal(w, np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    return model


def shapes(seed: int) -> Iterator[tuple[str, onnx.ModelProto]]:
    random = np.random.default_rng(seed)
    while True:
        rows, depth, columns = (size(random, 1024) for _ in range(3))
        yield (
            f"MatMul {rows}x{depth}x{columns}",
            model_of("MatMul", (rows, depth), (depth, columns)),
        )
        channels, filters, height, width = (size(random, most) for most in (256, 256, 64, 64))
        taps, stride = int(random.choice([1, 3, 3, 5])), int(random.choice([1, 1, 2]))
        call = f"Conv <pads = {[taps // 2] * 4}, strides = {[stride] * 2}> "
        name = f"Conv {taps}x{taps}/{stride} {channels}>{filters} on {height}x{width}"
        yield name, model_of(call, (1, channels, height, width), (filters, channels, taps, taps))


def share_of_roofline(model: onnx.ModelProto, target: str) -> tuple[int, float, bool]:
    """The roofline is the longer of the arithmetic at its peak, and of moving each tensor once."""
    program, machine = rivloom.compile(model, target), load_target(target)
    report, result = program.report, program.run()
    assert result.cycles
    assert result.share_of_peak
    tensors = [port["shape"] for port in report["inputs"] + report["outputs"]]
    moved = 4 * sum(map(prod, [*tensors, model.graph.initializer[0].dims]))
    transfer = moved / machine.memory_of("data").bandwidth
    return result.cycles, max(result.share_of_peak, transfer / result.cycles), program.verify().ok


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--count", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--target", default="spacemit-k1")
    options = parser.parse_args()
    shares, all_right = [], True
    for _, (name, model) in zip(range(options.count), shapes(options.seed), strict=False):
        cycles, share, is_right = share_of_roofline(model, options.target)
        print(
            f"{name:34}{cycles:13,} cycles {share:6.1%}{'' if is_right else '  WRONG'}", flush=True
        )
        shares.append(share)
        all_right &= is_right
    print(f"least {min(shares):.1%}, median {np.median(shares):.1%} of the roofline (simulated)")
    return int(not all_right or min(shares) < LEAST_SHARE)


if __name__ == "__main__":
    sys.exit(main())
