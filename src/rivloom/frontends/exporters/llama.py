"""Decoders of the Llama architecture, stated in ONNX from their checkpoints. It takes no PyTorch.

The graph reads `seq` tokens after the `past` ones whose keys and values its cache holds, and gives
the logits of the next token.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from math import pi
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (it teaches NumPy the bfloat16 of most checkpoints)
import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from pydantic import BaseModel, PositiveFloat, PositiveInt, ValidationError

from rivloom.errors import Error
from rivloom.expr import Array
from rivloom.frontends.exporters.export import Export, foreign_code, require_size
from rivloom.frontends.extras import require_extra
from rivloom.options import Bindings, Range

CONFIG = "config.json"
ARCHITECTURES = ("llama", "mistral", "qwen2")
TOKENS, LOGITS, SEQ, PAST = "tokens", "logits", "seq", "past"
_CONTEXT, CHUNK = 512, 128
"""By default: the tokens that the cache holds, and the most that one call reads."""

_OPSET, _IR_VERSION = 21, 10


class _Rotation(BaseModel):
    rope_type: str | None = None
    type: str | None = None
    rope_theta: PositiveFloat | None = None
    factor: PositiveFloat = 1
    low_freq_factor: PositiveFloat = 1
    high_freq_factor: PositiveFloat = 4
    original_max_position_embeddings: PositiveInt = 8192


class _Config(BaseModel):
    hidden_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    hidden_act: str = "silu"
    rms_norm_eps: float = 1e-6
    max_position_embeddings: PositiveInt = 2048
    model_type: str
    sliding_window: PositiveInt | None = None
    use_sliding_window: bool = False
    tie_word_embeddings: bool = False
    rope_theta: PositiveFloat = 10_000
    rope_scaling: _Rotation | None = None
    rope_parameters: _Rotation | None = None
    quantization_config: Any = None

    @property
    def key_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads


def is_llama(config: object) -> bool:
    return isinstance(config, dict) and config.get("model_type") in ARCHITECTURES


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise Error(f"{path} is not JSON: {error}") from None


def export_decoder(folder: Path, origin: str, bindings: Bindings) -> Export:
    """The folder has `config.json` and the weights as safetensors."""
    config = _config(folder, origin)
    context = min(_CONTEXT, config.max_position_embeddings)
    dims = {SEQ: Range(1, min(CHUNK, context)), PAST: Range(0, max(context - 1, 1))}
    given = {**dims, **(bindings.offered or bindings).dims, **bindings.dims}
    past, seq = (_most(given[name], name) for name in (PAST, SEQ))
    if past >= config.max_position_embeddings:
        raise Error(
            f"{origin} reads at most {config.max_position_embeddings:,} tokens, not {past + 1:,}"
        )
    require_extra("generate", f"{origin}, a language model,", "safetensors")
    from safetensors import safe_open

    if not (files := sorted(folder.glob("model*.safetensors"))):
        raise Error(f"{origin} has no weights in model*.safetensors")
    with ExitStack() as stack, foreign_code(f"{origin}: cannot read its weights"):
        opened = [stack.enter_context(safe_open(file, "numpy")) for file in files]
        owners = {name: file for file in opened for name in file.keys()}  # noqa: SIM118
        count = sum(np.prod(file.get_slice(name).get_shape()) for name, file in owners.items())
        require_size(origin, 4 * int(count))

        def tensor(name: str) -> Array | None:
            return owners[name].get_tensor(name).astype(np.float32) if name in owners else None

        model = _Decoder(config, tensor, origin).model(positions=past + seq)
    return Export(model, origin, state={"present.*": "past.*"}, dims=dims)


def _most(size: int | Range | str, name: str) -> int:
    if isinstance(size, str):
        raise Error(f"--dim {name} takes a size or a range here, not {size!r}")
    return size.high if isinstance(size, Range) else size


def _config(folder: Path, origin: str) -> _Config:
    if not is_llama(content := read_json(folder / CONFIG)):
        kind = content.get("model_type") if isinstance(content, dict) else None
        raise Error(f"{origin} is of the type {kind!r}, and not {' or '.join(ARCHITECTURES)}")
    try:
        config = _Config.model_validate(content)
    except ValidationError as error:
        problem = error.errors()[0]
        raise Error(f"{origin}: {CONFIG}'s {problem['loc'][0]}: {problem['msg']}") from None
    if config.quantization_config:
        raise Error(f"{origin} is quantized already. Start from its float checkpoint.")
    if config.use_sliding_window:
        raise Error(f"{origin} has a sliding window in only some layers, which is not known")
    if config.hidden_act != "silu":
        raise Error(f"{origin} has the activation {config.hidden_act!r}, and only silu is known")
    if config.num_attention_heads % config.key_heads or config.head_size % 2:
        raise Error(f"{origin}: the heads in {CONFIG} do not fit one another")
    return config


def _frequencies(config: _Config, origin: str) -> Array:
    """Radians for each position, of each pair of a head's elements."""
    rotation = config.rope_parameters or config.rope_scaling or _Rotation()
    base, size = rotation.rope_theta or config.rope_theta, config.head_size
    plain = base ** (-np.arange(0, size, 2) / size)
    match rotation.rope_type or rotation.type or "default":
        case "default":
            return plain
        case "linear":
            return plain / rotation.factor
        case "llama3":  # slow pairs are slowed further, fast ones stay, and the rest blend
            turns = rotation.original_max_position_embeddings * plain / (2 * pi)
            low, high = rotation.low_freq_factor, rotation.high_freq_factor
            kept = ((turns - low) / (high - low)).clip(0, 1)
            return np.asarray(plain * (kept + (1 - kept) / rotation.factor))
        case kind:
            raise Error(f"{origin} scales its rotary embedding by {kind!r}, which is not known")


class _Graph:
    def __init__(self) -> None:
        opsets = [helper.make_opsetid("", _OPSET)]
        self.model = onnx.ModelProto(ir_version=_IR_VERSION, opset_import=opsets)
        self.model.graph.name, self.scope = "decoder", ""

    def constant(self, array: Array, name: str = "") -> str:
        name = name or f"constant.{len(self.model.graph.initializer)}"
        self.model.graph.initializer.append(numpy_helper.from_array(array, name))
        return name

    def __call__(
        self, op: str, *inputs: str | float | list[int], name: str = "", **more: Any
    ) -> str:
        """A node whose one output has its name. Numbers become constants."""
        name = name or f"{self.scope}{op.lower()}.{len(self.model.graph.node)}"
        given = [x if isinstance(x, str) else self.constant(_numbers(x)) for x in inputs]
        self.model.graph.node.append(helper.make_node(op, given, [name], name, **more))
        return name

    def port(
        self, ports: Any, name: str, shape: list[int | str], type: int = TensorProto.FLOAT
    ) -> str:
        ports.append(helper.make_tensor_value_info(name, type, shape))
        return name


def _numbers(value: float | list[int]) -> Array:
    return np.array(value, np.float32 if isinstance(value, float) else np.int64)


@dataclass(frozen=True)
class _Positions:
    """What every layer needs to know of where the tokens are."""

    cosines: str
    sines: str
    mask: str


class _Decoder:
    def __init__(self, config: _Config, tensor: Callable[[str], Array | None], origin: str) -> None:
        self._config, self._tensor, self._origin = config, tensor, origin
        self._add, self._sizes = _Graph(), dict[str, int]()

    def model(self, positions: int) -> onnx.ModelProto:
        add, config, graph = self._add, self._config, self._add.model.graph
        add.port(graph.input, TOKENS, [SEQ], TensorProto.INT32)
        table = self._weight("model.embed_tokens.weight")
        add.port(graph.output, LOGITS, [1, self._sizes[table]])
        for layer in range(config.num_hidden_layers):
            for kind in ("key", "value"):
                heads, size = config.key_heads, config.head_size
                add.port(graph.input, f"past.{layer}.{kind}", [1, heads, PAST, size])
                add.port(graph.output, f"present.{layer}.{kind}", [1, heads, "past + seq", size])
        where, x = self._positions(positions), add("Gather", table, TOKENS, name="embedding")
        for layer in range(config.num_hidden_layers):
            add.scope = f"model.layers.{layer}."
            x = add("Add", x, self._attention(self._norm(x, "input_layernorm"), layer, where))
            x = add("Add", x, self._feed_forward(self._norm(x, "post_attention_layernorm")))
        add.scope = "model."
        last = self._norm(add("Slice", x, [-1], [1 << 62], [0]), "norm")
        head = table if config.tie_word_embeddings else self._weight("lm_head.weight")
        add("Gemm", last, head, name=LOGITS, transB=1)
        return add.model

    def _weight(self, name: str) -> str:
        if (array := self._tensor(name)) is None:
            raise Error(f"{self._origin} lacks the tensor {name}")
        self._sizes[name] = len(array)
        return self._add.constant(array, name)

    def _linear(self, x: str, name: str) -> str:
        add, name = self._add, self._add.scope + name
        operands = [x, self._weight(f"{name}.weight")]
        if (bias := self._tensor(f"{name}.bias")) is not None:
            operands.append(add.constant(bias, f"{name}.bias"))
        return add("Gemm", *operands, name=name, transB=1)

    def _norm(self, x: str, name: str) -> str:
        add, name = self._add, self._add.scope + name
        power = add(
            "Add", add("ReduceMean", add("Mul", x, x), [-1]), float(self._config.rms_norm_eps)
        )
        unit = add("Div", x, add("Sqrt", power))
        return add("Mul", unit, self._weight(f"{name}.weight"), name=name)

    def _positions(self, count: int) -> _Positions:
        add = self._add
        start = add("Shape", "past.0.key", start=2, end=3)
        stop = add("Add", start, add("Shape", TOKENS))
        angles = np.arange(count)[:, None, None] * _frequencies(self._config, self._origin)
        tables = (np.tile(wave(angles), 2).astype(np.float32) for wave in (np.cos, np.sin))
        cosines, sines = (add("Slice", add.constant(each), start, stop, [0]) for each in tables)
        first, last = (add("Squeeze", each) for each in (start, stop))
        one, zero = (add.constant(np.array(n, np.int64)) for n in (1, 0))
        queries = add("Unsqueeze", add("Range", first, last, one), [1])
        keys = add("Range", zero, last, one)
        is_hidden = add("Greater", keys, queries)
        if self._config.model_type == "mistral" and (window := self._config.sliding_window):
            is_old = add("LessOrEqual", add("Add", keys, [window]), queries)
            is_hidden = add("Or", is_hidden, is_old)
        return _Positions(cosines, sines, add("Where", is_hidden, -np.inf, 0.0, name="mask"))

    def _turned(self, x: str, heads: int, where: _Positions) -> str:
        """Each element of a head's first half is paired with one of the second."""
        add, size = self._add, self._config.head_size
        x = add("Reshape", x, [-1, heads, size])
        low, high = (add("Slice", x, [n], [n + size // 2], [2]) for n in (0, size // 2))
        quarter = add("Concat", add("Neg", high), low, axis=2)
        return add("Add", add("Mul", x, where.cosines), add("Mul", quarter, where.sines))

    def _attention(self, x: str, layer: int, where: _Positions) -> str:
        """Queries that share their keys lie along an axis over which those are broadcast."""
        add, config = self._add, self._config
        heads, shared, size = config.num_attention_heads, config.key_heads, config.head_size

        def cached(new: str, kind: str) -> str:
            by_head = add(
                "Transpose", add("Reshape", new, [1, -1, shared, size]), perm=[0, 2, 1, 3]
            )
            name = f"{layer}.{kind}"
            return add("Concat", f"past.{name}", by_head, axis=2, name=f"present.{name}")

        keys = cached(self._turned(self._linear(x, "self_attn.k_proj"), shared, where), "key")
        values = cached(self._linear(x, "self_attn.v_proj"), "value")
        queries = self._turned(self._linear(x, "self_attn.q_proj"), heads, where)
        queries = add("Reshape", queries, [-1, shared, heads // shared, size])
        queries = add("Transpose", queries, perm=[1, 2, 0, 3])
        scores = add("MatMul", queries, add("Transpose", keys, perm=[1, 0, 3, 2]))
        shares = add("Softmax", add("Add", add("Mul", scores, size**-0.5), where.mask), axis=-1)
        values = add("Transpose", values, perm=[1, 0, 2, 3])
        mixed = add("MatMul", shares, values, name=f"{add.scope}self_attn")
        joined = add("Reshape", add("Transpose", mixed, perm=[2, 0, 1, 3]), [-1, heads * size])
        return self._linear(joined, "self_attn.o_proj")

    def _feed_forward(self, x: str) -> str:
        add, gate = self._add, self._linear(x, "mlp.gate_proj")
        gate = add("Mul", gate, add("Sigmoid", gate))
        return self._linear(add("Mul", gate, self._linear(x, "mlp.up_proj")), "mlp.down_proj")
