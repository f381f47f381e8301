"""Hashes what a node does: its op and attributes, in one spelling."""

import functools
import hashlib
import math
from collections.abc import Callable, Iterator

import numpy as np

from persistor.graphdef.nodes import declared_attributes
from persistor.graphdef.tensorflow import AttrValue, NodeDef, TensorProto, tf

# These hold names, or settings of the process that built the graph.
_IGNORED = frozenset(
    {"frame_name", "shared_name", "container", "debug_name", "tensor_array_name", "var_name"}
    | {"allowed_devices", "config", "config_proto", "executor_type", "metadata"}
)
STAND_IN_VERSION = -256
"""Marks a tensor whose content is a SHA-256. TensorFlow's own are all of version 0."""
FunctionHash = Callable[[str], bytes]
"""The hash of a function's body by its name; the name itself for one that is not in the library."""


def hashed(*parts: bytes | memoryview) -> bytes:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(len(part).to_bytes(8, "big"))
        digest.update(part)
    return digest.digest()


def node_hash(node: NodeDef, function_hash: FunctionHash) -> bytes:
    defaults = _defaults(node.op)
    parts = [function_hash(node.op)]
    for name in sorted(node.attr):
        value = node.attr[name]
        if (
            name.startswith("_")
            or name in _IGNORED
            or (name in defaults and value == defaults[name])
        ):
            continue
        parts += [name.encode(), *_attribute_parts(value, function_hash)]
    return hashed(*parts)


def values_hash(kind: int, values: np.ndarray) -> bytes:
    """The hash that a constant of these numbers has."""
    return hashed(_header(kind, list(values.shape)), _without_final_repeats(values.ravel()))


def stand_in_hash(tensor: TensorProto) -> bytes:
    """The hash that an outline holds in place of a weight's values; empty for a real constant."""
    return tensor.tensor_content if tensor.version_number == STAND_IN_VERSION else b""


def _header(kind: int, shape: list[int]) -> bytes:
    return f"{kind}{shape}".encode()


@functools.cache
def _defaults(op: str) -> dict[str, AttrValue]:
    attrs = declared_attributes(op)
    return {attr.name: attr.default_value for attr in attrs if attr.HasField("default_value")}


def _attribute_parts(value: AttrValue, function_hash: FunctionHash) -> Iterator[bytes]:
    kind = value.WhichOneof("value")
    if kind == "tensor":
        yield _tensor_hash(value.tensor)
    elif kind == "func" or (kind == "list" and value.list.func):
        for call in value.list.func or [value.func]:
            yield node_hash(NodeDef(op=call.name, attr=call.attr), function_hash)
    elif kind == "list" and value.list.tensor:
        yield from map(_tensor_hash, value.list.tensor)
    else:
        yield value.SerializeToString(deterministic=True)


def _tensor_hash(tensor: TensorProto) -> bytes:
    """A constant's hash, whether it is stored as raw bytes or as a list whose last value repeats.

    It is hashed as the shortest such list, so a huge constant of one value is never spelt out.
    """
    shape = [dim.size for dim in tensor.tensor_shape.dim]
    header = _header(tensor.dtype, shape)
    if known := stand_in_hash(tensor):
        return known
    if math.prod(shape) == 0:
        return hashed(header)
    if tensor.dtype == tf.string.as_datatype_enum and not tensor.tensor_content:
        texts = list(tensor.string_val) or [b""]
        while len(texts) > 1 and texts[-1] == texts[-2]:
            texts.pop()
        return hashed(header, *texts)
    try:
        return hashed(header, _without_final_repeats(_stored_values(tensor)))
    except (TypeError, ValueError, KeyError):  # A handle, a variant, or a damaged constant.
        return hashed(header, tensor.SerializeToString(deterministic=True))


def _stored_values(tensor: TensorProto) -> np.ndarray:
    kind = tf.as_dtype(tensor.dtype)
    if tensor.tensor_content:
        return np.frombuffer(tensor.tensor_content, kind.as_numpy_dtype)
    listed = sum(len(items) for field, items in tensor.ListFields() if field.name.endswith("_val"))
    short = TensorProto()
    short.CopyFrom(tensor)
    del short.tensor_shape.dim[:]
    short.tensor_shape.dim.add(size=max(listed // 2 if kind.is_complex else listed, 1))
    return tf.make_ndarray(short)


def _without_final_repeats(values: np.ndarray) -> memoryview:
    items = values.view(f"V{values.itemsize}")  # Bit for bit: -0.0 is not 0.0, and NaN is NaN.
    if items.size > 1 and items[-1] == items[-2]:
        differs = (items != items[-1])[::-1]
        items = items[: items.size - int(differs.argmax()) + 1 if differs.any() else 1]
    return items.view(np.uint8).data
