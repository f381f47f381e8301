"""Hashes the subgraph that computes a tensor, ignoring the names and the order of its nodes.

We walk back from the tensor and number the nodes as we meet them. The digest covers the hash of
each node (its op and attributes) and the numbers of its inputs. A hash of hashes would be simpler,
but it cannot handle loops, and it cannot tell one node used twice from two equal nodes.

Fixtures store these digests, so any change to the hashed bytes is a change of format.
"""

import functools
import hashlib
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from persistor.errors import ModelError, did_you_mean
from persistor.graphdef.graph import Graph, post_order
from persistor.graphdef.interface import PIPELINE_OPS, PLACEHOLDERS
from persistor.graphdef.nodes import declared_attributes, is_stateful
from persistor.graphdef.tensorflow import AttrValue, FunctionDef, NodeDef, TensorProto, tf
from persistor.tensors import plain_name, split_name

# These attributes hold names, or settings of the process that built the graph.
_IGNORED = frozenset(
    {"frame_name", "shared_name", "container", "debug_name", "tensor_array_name", "var_name"}
    | {"allowed_devices", "config", "config_proto", "executor_type", "metadata"}
)
_MAX_FUNCTION_DEPTH = 64
STAND_IN_VERSION = -256
"""The `version_number` of a TensorProto that holds a SHA-256 in place of its values."""
FunctionHash = Callable[[str], bytes]
"""Maps a function's name to the hash of its body. Any other name is returned as bytes."""


def hashed(*parts: bytes | memoryview) -> bytes:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(len(part).to_bytes(8, "big"))
        digest.update(part)
    return digest.digest()


def node_hash(node: NodeDef, function_hash: FunctionHash) -> bytes:
    """Hashes a node's op and attributes, except private attributes and those at their default."""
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
    """Returns the hash of a constant that has these values and the dtype `kind`."""
    return hashed(_header(kind, list(values.shape)), _without_final_repeats(values.ravel()))


def stand_in_hash(tensor: TensorProto) -> bytes:
    """Returns the hash that `tensor` stores in place of a large weight, or else empty bytes."""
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
    """Hashes the values of a constant, whichever way they are encoded.

    TensorFlow stores either raw bytes or a list whose last value repeats to fill the shape. We hash
    the shortest such list, so a huge constant of one value is never expanded in memory.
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
    except (TypeError, ValueError, KeyError):  # It is a handle, a variant, or damaged.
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
    return np.asarray(tf.make_ndarray(short))


def _without_final_repeats(values: np.ndarray) -> memoryview:
    items = values.view(f"V{values.itemsize}")  # Compare bits, so that -0.0 and 0.0 differ.
    if items.size > 1 and items[-1] == items[-2]:
        differs = (items != items[-1])[::-1]
        items = items[: items.size - int(differs.argmax()) + 1 if differs.any() else 1]
    return items.view(np.uint8).data


@dataclass(frozen=True)
class Fingerprint:
    """Identifies the computation that produces a tensor."""

    digest: str
    """The SHA-256, in hexadecimal, of the ops, attributes, weights and wiring before the tensor."""
    inputs: tuple[str, ...]
    """The sorted names of the inputs that the tensor depends on."""


class _Hashed(NamedTuple):
    """A node or an input of the graph, reduced to the facts that a fingerprint covers."""

    own_hash: bytes
    sources: Sequence[tuple[str, str]] = ()
    """The source of each data input, as a pair: the key of a `_Hashed`, and its output's name."""
    controls: Sequence[str] = ()
    is_input: bool = False
    closes_loop: bool = False


def fingerprint_tensors(
    graph: Graph, names: Sequence[str], fed: Collection[str] = ()
) -> dict[str, Fingerprint]:
    """Returns the fingerprint of each named tensor. Nodes before a `fed` tensor do not count."""
    nodes = graph.nodes
    stops = {plain_name(name) for name in fed}
    functions = _FunctionHashes(graph)

    def source(edge: str) -> tuple[str, str]:
        name, index = split_name(edge)
        if name not in nodes:
            raise ModelError(f"the graph has no node '{name}'.{did_you_mean(name, nodes)}")
        op = nodes[name].op
        if op in PIPELINE_OPS or (stops and op != "Placeholder" and plain_name(edge) in stops):
            return f"{name}:{index}", "0"  # This key is unique, as no node name has a colon.
        return name, str(index)

    def step(key: str) -> _Hashed:
        if key in nodes:
            return _node_step(nodes[key], source, functions)
        name, index = split_name(key)
        types = graph.output_types(nodes[name]) or []
        kind = types[index].name if index < len(types) else ""
        return _Hashed(hashed(b"fed", kind.encode()), is_input=True)

    walker = _Walker(step)
    return {name: walker.fingerprint(_Hashed(b"", [source(name)])) for name in names}


def _node_step(
    node: NodeDef, source: Callable[[str], tuple[str, str]], functions: "_FunctionHashes"
) -> _Hashed:
    edges = list(node.input)
    return _Hashed(
        node_hash(node, functions.of),
        [source(edge) for edge in edges if not edge.startswith("^")],
        list(dict.fromkeys(source(edge[1:])[0] for edge in edges if edge.startswith("^"))),
        is_input=node.op in PLACEHOLDERS,
        closes_loop=node.op.endswith("NextIteration"),
    )


class _Walker:
    """Computes fingerprints of tensors in one graph or function, and caches each node's hash."""

    def __init__(self, make_step: Callable[[str], _Hashed]) -> None:
        self._make_step = make_step
        self._steps: dict[str, _Hashed] = {}
        self._ancestries: dict[str, bytes] = {}

    def fingerprint(self, root: _Hashed) -> Fingerprint:
        digest = hashlib.sha256()
        numbers: dict[str, int] = {}
        steps = [root]

        def number(key: str) -> int:
            if key not in numbers:
                numbers[key] = len(steps)
                steps.append(self._step(key))
            return numbers[key]

        # Data inputs have a fixed order and control inputs do not. So we number every node that
        # data inputs lead to before we follow the next control input.
        data_done = controls_done = 0
        while controls_done < len(steps):
            if data_done < len(steps):
                step = steps[data_done]
                edges = ",".join([f"{number(key)}:{output}" for key, output in step.sources])
                digest.update(step.own_hash + f"({edges})".encode())
                data_done += 1
                continue
            if controls := steps[controls_done].controls:
                unseen = [key for key in controls if key not in numbers]
                for key in sorted(unseen, key=self._ancestry) if len(unseen) > 1 else unseen:
                    number(key)
                digest.update(f"{controls_done}^{sorted(map(number, controls))}".encode())
            controls_done += 1
        inputs = sorted((plain_name(key), n) for key, n in numbers.items() if steps[n].is_input)
        digest.update(_order_of_similar_inputs((steps[n].own_hash, n) for _, n in inputs))
        return Fingerprint(digest.hexdigest(), tuple(name for name, _ in inputs))

    def _step(self, key: str) -> _Hashed:
        if key not in self._steps:
            self._steps[key] = self._make_step(key)
        return self._steps[key]

    def _ancestry(self, start: str) -> bytes:
        """Returns a hash of `start` and all nodes before it, ignoring names and back edges."""
        known = self._ancestries

        def unhashed_before(key: str) -> list[str]:
            step = self._step(key)
            before = [*(source for source, _ in step.sources), *step.controls]
            return [] if step.closes_loop else [k for k in reversed(before) if k not in known]

        def hash_of(key: str) -> bytes:
            return known.get(key) or self._step(key).own_hash

        for key in post_order([] if start in known else [start], unhashed_before):
            step = self._step(key)
            if step.closes_loop:
                known[key] = step.own_hash
            else:
                data = [hash_of(source) + output.encode() for source, output in step.sources]
                known[key] = hashed(step.own_hash, *data, *sorted(map(hash_of, step.controls)))
        return known[start]


def _order_of_similar_inputs(inputs_by_name: Iterable[tuple[bytes, int]]) -> bytes:
    """Returns bytes that record the name order of inputs that have the same dtype and shape.

    Without these bytes in the digest, `x - y` and `y - x` would have the same fingerprint.
    """
    alike = defaultdict(list)
    for own_hash, number in inputs_by_name:
        alike[own_hash].append(number)
    return str(sorted(alike.values())).encode()


class _FunctionHashes:
    def __init__(self, graph: Graph) -> None:
        self._library = graph.functions
        self._hashes: dict[str, bytes] = {}
        self._calling: list[str] = []

    def of(self, name: str) -> bytes:
        if name not in self._library:
            return name.encode()
        if name in self._calling:
            return f"recursion {self._calling[::-1].index(name)}".encode()
        if name not in self._hashes:
            if len(self._calling) >= _MAX_FUNCTION_DEPTH:
                raise ModelError(
                    f"function '{name}' is called more than {_MAX_FUNCTION_DEPTH} functions deep, "
                    "which is the limit for a fingerprint. Inline some of the calls."
                )
            self._calling.append(name)
            self._hashes[name] = self._body_hash(self._library[name])
            self._calling.pop()
        return self._hashes[name]

    def _body_hash(self, function: FunctionDef) -> bytes:
        signature = function.signature
        nodes = {node.name: node for node in function.node_def}
        arguments = {arg.name: f"{n}:{arg.type}" for n, arg in enumerate(signature.input_arg)}

        def source(edge: str) -> tuple[str, str]:
            name, _, output = edge.partition(":")
            if name in nodes and nodes[name].op in self._library:
                callee = self._library[nodes[name].op].signature
                label, _, index = output.partition(":")
                positions = [n for n, arg in enumerate(callee.output_arg) if arg.name == label]
                return name, f"{positions}:{index}"
            return name, output

        def step(key: str) -> _Hashed:
            if key in nodes:
                return _node_step(nodes[key], source, self)
            return _Hashed(hashed(b"argument", arguments.get(key, "missing").encode()))

        results = [source(function.ret.get(arg.name, "")) for arg in signature.output_arg]
        effects = [n for n in nodes if is_stateful(nodes[n].op)]
        controls = list(dict.fromkeys([*effects, *sorted(function.control_ret.values())]))
        return _Walker(step).fingerprint(_Hashed(b"", results, controls)).digest.encode()
