"""Seeded random ONNX graphs of a few nodes, with sizes chosen to be awkward."""

import random
from math import prod

import numpy as np

from support import onnx_models as om

SIZES = (1, 2, 3, 5, 7, 8, 9, 13, 16, 17, 31, 33, 40, 67)
MOST_ELEMENTS = 30_000


class RandomGraph:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.nodes, self.tensors, self.shapes = [], {}, {}

    def build(self):
        rank = self.random.choice((2, 3, 3, 4, 4, 4, 4, 5))
        x = self.input(self.shape(rank))
        steps = [getattr(self, name) for name in dir(self) if name.startswith("add_")]
        steps += [self.add_conv] * 4 + [self.add_binary] * 2
        for _ in range(self.random.randint(1, 6)):
            x = self.random.choice(steps)(x, self.shapes[x]) or x
        x = self.node("Identity", [x], self.shapes[x])
        computed = [name for name in self.shapes if name not in self.tensors]
        outputs = dict.fromkeys([x, *self.random.sample(computed, self.random.random() < 0.3)])
        return om.model(self.nodes, self.tensors, " ".join(outputs))

    def shape(self, rank):
        while True:
            shape = [self.random.choice(SIZES) for _ in range(rank)]
            shape[0] = self.random.choice((1, 1, 2, 3)) if rank > 2 else shape[0]
            if prod(shape) <= MOST_ELEMENTS // 4:
                return tuple(shape)

    def input(self, shape):
        name = self.tensor(tuple(shape))
        self.shapes[name] = tuple(shape)
        return name

    def tensor(self, content):
        name = f"t{len(self.tensors)}"
        self.tensors[name] = content
        return name

    def weights(self, *shape, fan_in=1):
        """Usually a constant, and now and then an input."""
        if self.random.random() < 0.2:
            return self.input(shape)
        return self.tensor(om.weights(*shape, seed=len(self.tensors)) / np.float32(fan_in**0.5))

    def integers(self, values):
        return self.tensor(np.array(values, np.int64))

    def node(self, op, inputs, shape, **attributes):
        if not 0 < prod(shape) <= MOST_ELEMENTS or min(shape, default=1) < 1:
            return None
        name = f"v{len(self.nodes)}"
        self.nodes.append(om.node(op, " ".join(inputs), name, **attributes))
        self.shapes[name] = tuple(shape)
        return name

    def windows(self, sizes, dilations=(1, 1, 1, 2)):
        """The attributes of a sliding window, and the sizes of its result."""
        pick = self.random.choice
        kernel = [min(pick((1, 1, 2, 3, 3, 3, 5)), size + 1) for size in sizes]
        strides, dilated = ([pick(among) for _ in sizes] for among in ((1, 1, 2, 3), dilations))
        pads = [pick((0, size // 2, size - 1)) for size in kernel * 2]
        spans = [(size - 1) * d + 1 for size, d in zip(kernel, dilated, strict=True)]
        result = [
            (size + pads[at] + pads[len(sizes) + at] - spans[at]) // strides[at] + 1
            for at, size in enumerate(sizes)
        ]
        return {
            "kernel_shape": kernel,
            "strides": strides,
            "pads": pads,
            "dilations": dilated,
        }, result

    def add_conv(self, x, shape):
        if len(shape) < 3:
            return None
        attributes, spatial = self.windows(shape[2:])
        divisors = [n for n in range(1, shape[1] + 1) if shape[1] % n == 0]
        groups = self.random.choice((1, 1, shape[1], self.random.choice(divisors)))
        filters = groups * self.random.choice(SIZES if groups == 1 else (1, 1, 2, 3))
        inner = (shape[1] // groups, *attributes["kernel_shape"])
        inputs = [x, self.weights(filters, *inner, fan_in=prod(inner)), self.weights(filters)]
        inputs = inputs[: self.random.randint(2, 3)]
        return self.node("Conv", inputs, (shape[0], filters, *spatial), group=groups, **attributes)

    def add_pool(self, x, shape):
        if len(shape) < 3:
            return None
        attributes, spatial = self.windows(shape[2:], dilations=(1,))
        del attributes["dilations"]
        op = self.random.choice(("MaxPool", "AveragePool"))
        return self.node(op, [x], (*shape[:2], *spatial), **attributes)

    def add_matmul(self, x, shape):
        if len(shape) < 2:
            return None
        columns = self.random.choice(SIZES)
        batch = self.random.choice(((), shape[:-2]))
        right = self.weights(*batch, shape[-1], columns, fan_in=shape[-1])
        return self.node("MatMul", [x, right], (*shape[:-1], columns))

    def add_activation(self, x, shape):
        ops = ("Relu", "Sigmoid", "Tanh", "Abs", "Neg", "LeakyRelu", "HardSwish", "Erf", "Elu")
        return self.node(self.random.choice(ops), [x], shape)

    def add_binary(self, x, shape):
        earlier = [name for name in self.shapes if self.shapes[name] == shape]
        broadcast = [self.random.choice((1, size)) for size in shape]
        other = self.random.choice(earlier) if self.random.random() < 0.5 else None
        inputs = [x, other or self.weights(*broadcast[self.random.randint(0, len(shape)) :])]
        self.random.shuffle(inputs)
        return self.node(self.random.choice(("Add", "Add", "Sub", "Mul", "Max")), inputs, shape)

    def add_reduce(self, x, shape):
        axes = self.random.sample(range(len(shape)), self.random.randint(1, min(len(shape), 2)))
        result = [1 if axis in axes else size for axis, size in enumerate(shape)]
        op = self.random.choice(("ReduceSum", "ReduceMean", "ReduceMax", "ReduceL2"))
        return self.node(op, [x, self.integers(axes)], result)

    def add_softmax(self, x, shape):
        return self.node("Softmax", [x], shape, axis=self.random.randrange(len(shape)))

    def add_transpose(self, x, shape):
        order = self.random.sample(range(len(shape)), len(shape))
        return self.node("Transpose", [x], [shape[axis] for axis in order], perm=order)

    def add_reshape(self, x, shape):
        left, result = prod(shape), []
        for _ in range(self.random.randint(1, 3)):
            result.append(self.random.choice([n for n in range(1, 70) if left % n == 0]))
            left //= result[-1]
        return self.node("Reshape", [x, self.integers([*result, left])], [*result, left])

    def add_slice(self, x, shape):
        axis, step = self.random.randrange(len(shape)), self.random.choice((1, 1, 2, -1))
        start, stop = self.random.randrange(shape[axis]), shape[axis] if step > 0 else -999
        result = np.empty(shape, bool)[(slice(None),) * axis + (slice(start, stop, step),)].shape
        return self.node(
            "Slice", [x, *(self.integers([n]) for n in (start, stop, axis, step))], result
        )

    def add_concat(self, x, shape):
        axis, size = self.random.randrange(len(shape)), self.random.choice(SIZES[:6])
        other = self.weights(*shape[:axis], size, *shape[axis + 1 :])
        result = (*shape[:axis], 2 * shape[axis] + size, *shape[axis + 1 :])
        return self.node("Concat", [x, other, x], result, axis=axis)

    def add_pad(self, x, shape):
        pads = [self.random.choice((0, 0, min(2, size - 1))) for size in shape * 2]
        result = [size + pads[at] + pads[len(shape) + at] for at, size in enumerate(shape)]
        mode = self.random.choice(("constant", "constant", "reflect", "edge"))
        return self.node("Pad", [x, self.integers(pads)], result, mode=mode)

    def add_gather(self, x, shape):
        axis = self.random.randrange(len(shape))
        indices = [self.random.randrange(-shape[axis], shape[axis]) for _ in range(3)]
        result = (*shape[:axis], 3, *shape[axis + 1 :])
        return self.node("Gather", [x, self.tensor(np.int32(indices))], result, axis=axis)
