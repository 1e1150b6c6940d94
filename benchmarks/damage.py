"""Ways to damage a model file: blindly in its bytes, or in one field of its structure.

Most blind damage stops at the parser. A changed field leaves the file readable, and so reaches the
operators, the passes and the back end.
"""

import random
from collections import defaultdict

import flatbuffers
import numpy as np
import onnx
from ai_edge_litert import schema_py_generated as tflite_schema

EDGES = (0, 1, -1, 2, -2, 7, 255, 1000, 1 << 16, 1 << 20, (1 << 31) - 1, -(1 << 31), 1 << 40)
EDGES_64 = (*EDGES, (1 << 63) - 1, -(1 << 63))
SIZES = (0, 0, 1, 1000, 1 << 12, 1 << 16, 1 << 20, 1 << 26, (1 << 31) - 1)
FLOAT_EDGES = (0.0, -0.0, -1.0, 0.5, 1e-45, 1e-20, 1e6, 3e38, np.inf, -np.inf, np.nan)


def flip_bits(content: bytes, rng: random.Random) -> bytes:
    damaged = bytearray(content)
    for _ in range(rng.choice((1, 1, 2, 8))):
        damaged[rng.randrange(len(content))] ^= 1 << rng.randrange(8)
    return bytes(damaged)


def truncate(content: bytes, rng: random.Random) -> bytes:
    return content[: rng.randrange(len(content))]


def splice(content: bytes, rng: random.Random) -> bytes:
    """Copies a piece over, or in front of, another."""
    source, place, size = *rng.choices(range(len(content)), k=2), rng.choice((2, 4, 16, 64))
    return (
        content[:place] + content[source : source + size] + content[place + rng.choice((0, size)) :]
    )


def change_word(content: bytes, rng: random.Random) -> bytes:
    """In a flatbuffer, an aligned word is most often an offset or a length."""
    at = rng.randrange(len(content) // 4) * 4
    word = _other_integer(int.from_bytes(content[at : at + 4], "little"), rng) % (1 << 32)
    return content[:at] + word.to_bytes(4, "little") + content[at + 4 :]


def change_onnx_field(content: bytes, rng: random.Random) -> bytes:
    model = onnx.load_model_from_string(content)
    places = defaultdict(list)
    _find_onnx_fields(model, places)
    # Choosing the kind of field first gives rare ones their turn.
    kind = rng.choice([kind for kind in places for _ in range(_ONNX_WEIGHTS.get(kind[0], 1))])
    message, field = rng.choice(places[kind])
    value = getattr(message, field)
    if field == "raw_data":
        array = onnx.numpy_helper.to_array(message)
        message.raw_data = _other_array(array, rng).tobytes()
    elif isinstance(value, int | float | str | bytes):
        peers = [getattr(*place) for place in places[kind]]
        _set_within_range(lambda new: setattr(message, field, new), value, peers, rng)
    elif isinstance(value[0], int | float | str | bytes) and rng.random() < 0.8:
        at, peers = rng.randrange(len(value)), [x for p in places[kind] for x in getattr(*p)]
        _set_within_range(lambda new: value.__setitem__(at, new), value[at], peers, rng)
    else:
        _change_length(value, rng)
    return model.SerializeToString()


def change_onnx_size(content: bytes, rng: random.Random) -> bytes:
    """Changes one size in every input that has it, so that the shapes may still agree."""
    model = onnx.load_model_from_string(content)
    dims = [dim for info in model.graph.input for dim in info.type.tensor_type.shape.dim]
    old, new = rng.choice(dims).dim_value if dims else 0, rng.choice(SIZES)
    for dim in dims:
        dim.dim_value = new if dim.dim_value == old else dim.dim_value
    return model.SerializeToString()


def change_tflite_size(content: bytes, rng: random.Random) -> bytes:
    model = tflite_schema.ModelT.InitFromPackedBuf(content, 0)
    graph, new = model.subgraphs[0], rng.choice(SIZES)
    old = rng.choice([size for at in graph.inputs for size in graph.tensors[at].shape] or [0])
    for tensor in graph.tensors:
        if model.buffers[tensor.buffer].data is None and tensor.shape is not None:
            tensor.shape = [new if size == old else size for size in tensor.shape]
            tensor.shapeSignature = None
    return _packed(model)


def _packed(model) -> bytes:
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


_ONNX_WEIGHTS = {"dim_value": 5, "i": 4, "ints": 5, "int64_data": 5, "raw_data": 4, "input": 2}


def _find_onnx_fields(message, places) -> None:
    for field, value in message.ListFields():
        is_single_message = hasattr(value, "ListFields")
        if not is_single_message:
            places[field.name, field.type].append((message, field.name))
        if field.message_type:
            for inner in [value] if is_single_message else value:
                _find_onnx_fields(inner, places)


def _set_within_range(assign, value, peers, rng: random.Random) -> None:
    try:
        assign(_other_value(value, peers, rng))
    except ValueError:  # the field is too narrow for the number, or is an enumeration
        assign(rng.randrange(12))


def change_tflite_field(content: bytes, rng: random.Random) -> bytes:
    model = tflite_schema.ModelT.InitFromPackedBuf(content, 0)
    places = defaultdict(list)
    _find_tflite_fields(model, places)
    table, field = rng.choice(places[rng.choice(list(places))])
    value = getattr(table, field)
    if isinstance(value, list):
        _change_length(value, rng)
    elif isinstance(value, np.ndarray):
        is_words = field == "data" and value.size % 4 == 0
        changed = _other_array(value.view(np.int32) if is_words else value, rng)
        setattr(table, field, changed.view(value.dtype))
    else:
        setattr(table, field, _other_value(value, [getattr(*p) for p in places[field]], rng))
    try:
        return _packed(model)
    except TypeError:  # the field is too narrow for the number
        return change_tflite_field(content, rng)


def _find_tflite_fields(table, places) -> None:
    for field, value in vars(table).items():
        if hasattr(value, "Pack"):
            _find_tflite_fields(value, places)
        elif value is not None and (np.isscalar(value) or len(value)):
            places[field].append((table, field))
            for inner in value if isinstance(value, list) else ():
                _find_tflite_fields(inner, places)


def _other_value(value, peers, rng: random.Random):
    """A name mostly becomes another of its kind, which rewires the graph."""
    if isinstance(value, str | bytes):
        return rng.choice(peers) if rng.random() < 0.8 else value[:0]
    return rng.choice(FLOAT_EDGES) if isinstance(value, float) else _other_integer(value, rng)


def _other_integer(value: int, rng: random.Random) -> int:
    near = (value - 1, value + 1, value * 2, -value, rng.randrange(24))
    return rng.choice(rng.choice((near, EDGES_64)))


def _other_array(array: np.ndarray, rng: random.Random) -> np.ndarray:
    flat = array.flatten()
    if not flat.size or rng.random() < 0.15:
        return np.resize(flat, max(flat.size + rng.choice((-1, 1)), 0))
    at = rng.randrange(flat.size)
    if flat.dtype.kind in "iub":
        flat[at] = np.uint64(_other_integer(int(flat[at]), rng) % (1 << 64)).astype(flat.dtype)
    else:
        with np.errstate(all="ignore"):
            flat[at] = rng.choice(FLOAT_EDGES)
    return flat


def _change_length(items, rng: random.Random) -> None:
    at = rng.randrange(len(items))
    if rng.random() < 0.5:
        del items[at]
    else:
        items.append(items[at])


_BLIND = (flip_bits, flip_bits, truncate, splice)
DAMAGES = {
    ".onnx": (*_BLIND, *[change_onnx_size] * 2, *[change_onnx_field] * 7),
    ".tflite": (*_BLIND, *[change_word, change_tflite_size] * 2, *[change_tflite_field] * 6),
}
"""By the file's suffix. Each is listed in proportion to how often it is chosen."""
