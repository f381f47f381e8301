"""Makes valid sample values for inputs that random numbers cannot fill.

A *composite* is a ragged or sparse tensor. A graph takes it as several plain inputs: its values,
and integer *parts* that say where the values go. We recognise each part by the ops that consume it,
or else by its name and shape.

An *encoded* input is a string that the graph decodes: an image, a sound, a record or a number.
"""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from persistor.graphdef.graph import Graph
from persistor.graphdef.known_values import KnownValues, taken_path
from persistor.graphdef.nodes import (
    attribute,
    constant_values,
    data_inputs,
    input_ports,
    source_node,
)
from persistor.graphdef.tensorflow import NodeDef, tf
from persistor.tensors import TensorSpec, split_name

PartValues = list[int] | list[list[int]]


class CompositePart(Enum):
    ROW_SPLITS = auto()
    ROW_LENGTHS = auto()
    ROW_IDS = auto()
    INDICES = auto()
    DENSE_SHAPE = auto()


_BY_NAME = {
    CompositePart.ROW_SPLITS: r"splits(_\d+)?$|/part_[1-9]$",
    CompositePart.ROW_LENGTHS: r"row_?lengths(_\d+)?$",
    CompositePart.ROW_IDS: r"row_?ids(_\d+)?$",
    CompositePart.INDICES: r"/indices$",
    CompositePart.DENSE_SHAPE: r"dense_shape$",
}
_PART_NAME = re.compile(
    r"[./_]?((flat_)?values|(row_)?(splits|lengths)|(value_)?row_?ids|indices|(dense_)?shape|part)"
    r"(_\d+)?$"
)
_COPIES = frozenset({"Identity", "Cast", "Switch", "Enter", "EnsureShape", "StopGradient"})
# The rows differ in length, and none is empty, because the mean of an empty row is NaN.
_ROW_LENGTHS = (3, 1, 2)

IMAGE, AUDIO, EXAMPLE, TEXT = "image", "audio", "example", "text"

_IMAGE_OPS = frozenset({"DecodeImage", "DecodeJpeg", "DecodePng", "DecodeAndCropJpeg"})
_PARSERS = frozenset({"ParseExample", "ParseExampleV2", "ParseSingleExample"})
_SAMPLE_RATE = 16_000


@dataclass(frozen=True)
class Composite:
    """The inputs that together form one ragged or sparse tensor."""

    parts: Sequence[tuple[TensorSpec, CompositePart]]
    """The integer inputs and their roles. A ragged tensor's outermost partition comes first."""
    values: Mapping[str, int | None]
    """The inputs that hold the values, each with its number of rows if the graph fixes it."""

    def sample(self, rows: int, size: int) -> tuple[dict[str, PartValues], int]:
        """Returns sample data for each integer input, and how many values the tensor then needs.

        The ragged or sparse tensor has `rows` rows. Other dimensions of unknown size get `size`.
        """
        fixed = next(filter(None, self.values.values()), None)
        if indices := next(
            (spec for spec, part in self.parts if part is CompositePart.INDICES), None
        ):
            return self._sparse(indices, rows, size, fixed)
        sample: dict[str, PartValues] = {}
        for spec, part in self.parts:
            length = spec.shape[0] if spec.shape else None
            if length and part is CompositePart.ROW_IDS:
                fixed = length
            elif length:
                rows = length - 1 if part is CompositePart.ROW_SPLITS else length
            lengths = _row_lengths(rows, fixed if spec is self.parts[-1][0] else None)
            sample[spec.name] = {
                CompositePart.ROW_SPLITS: [0, *itertools.accumulate(lengths)],
                CompositePart.ROW_IDS: np.repeat(np.arange(rows), lengths).tolist(),
            }.get(part, lengths)
            rows = sum(lengths)
        return sample, rows

    def _sparse(
        self, indices: TensorSpec, rows: int, size: int, fixed: int | None
    ) -> tuple[dict[str, PartValues], int]:
        shapes = [spec for spec, part in self.parts if part is CompositePart.DENSE_SHAPE]
        count, rank = indices.shape or (None, None)
        rank = rank or next((spec.shape[0] for spec in shapes if spec.shape), None) or 2
        dense_shape = [rows, *[size] * (rank - 1)] if rank > 1 else [size]
        cells = math.prod(dense_shape)
        count = count or fixed or min(cells, 2 * rows + 1)
        # The cells are spread evenly, in the row-major order that sparse ops require.
        chosen = np.linspace(0, cells - 1, count).astype(np.int64)
        sample: dict[str, PartValues] = {
            indices.name: np.stack(np.unravel_index(chosen, dense_shape), 1).tolist()
        }
        return sample | {spec.name: dense_shape for spec in shapes}, count


def composites(
    graph: Graph, specs: Sequence[TensorSpec], outputs: Sequence[str], ids: Container[str]
) -> list[Composite]:
    """Groups `specs` into ragged and sparse tensors. `ids` names inputs that hold embedding ids."""
    integers = [s for s in specs if s.dtype in (np.int32, np.int64) and len(s.shape or ()) <= 2]
    if not integers or len(specs) < 2:
        return []
    names = {spec.name for spec in specs}
    used = dict(_parts_by_use(taken_path(graph, dict.fromkeys(names), outputs)))
    groups = defaultdict(list)
    for spec in sorted(specs, key=lambda spec: spec.name):
        groups[_stem(spec.name, names)].append(spec)
    parts = {}
    for stem, group in groups.items():
        guessed = _parts_by_position(stem, group, ids)
        for spec in (spec for spec in group if spec in integers):
            named = (part for part, word in _BY_NAME.items() if re.search(word, spec.name, re.I))
            candidates = (used.get(spec.name), next(named, None), guessed.get(spec.name))
            if part := next((part for part in candidates if part and _fits(spec, part)), None):
                parts[spec.name] = part
    found = []
    loose: list[TensorSpec] = []
    for group in groups.values():
        if len(group) > 1 and any(spec.name in parts for spec in group):
            found.append(_composite(group, parts))
        else:
            loose += group
    # We assume that all remaining parts, whose names have nothing in common, form one tensor.
    found.append(_composite(loose, parts))
    return [composite for composite in found if composite.parts]


def _composite(group: Sequence[TensorSpec], parts: Mapping[str, CompositePart]) -> Composite:
    own = [(spec, parts[spec.name]) for spec in group if spec.name in parts]
    others = [spec for spec in group if spec.name not in parts and spec.shape != ()]
    if any(part is CompositePart.INDICES for _, part in own):
        others = [spec for spec in others if len(spec.shape or ()) <= 1]
    else:
        own = [(spec, part) for spec, part in own if part is not CompositePart.DENSE_SHAPE]
    others = [spec for spec in others if re.search("values", spec.name, re.I)] or others
    others = [spec for spec in others if not spec.shape or spec.shape[0] is None] or others
    return Composite(own, {spec.name: spec.shape[0] if spec.shape else None for spec in others})


def _row_lengths(rows: int, total: int | None) -> list[int]:
    if total is None or not rows:
        return list(itertools.islice(itertools.cycle(_ROW_LENGTHS), rows))
    return [len(row) for row in np.array_split(np.arange(total), rows)]


def _fits(spec: TensorSpec, part: CompositePart) -> bool:
    return spec.shape is None or len(spec.shape) == (2 if part is CompositePart.INDICES else 1)


def _stem(name: str, names: Container[str]) -> str:
    """Returns the base name of a sparse or ragged input: `x` for `x_1` or for `x/values`."""
    first = re.sub(r"_\d$", "", name)
    return first if first != name and first in names else _PART_NAME.sub("", name)


def _parts_by_position(
    stem: str, group: Sequence[TensorSpec], ids: Container[str]
) -> dict[str, CompositePart]:
    """Guesses which inputs (`x`, `x_1`, ...) are sparse indices, a dense shape or row splits."""
    first, *rest = group
    if first.name != stem or stem.endswith("Placeholder") or not rest or not first.shape:
        return {}
    if first.dtype == np.int64 and len(rest) == 2 and rest[1].shape == first.shape[1:]:
        return {first.name: CompositePart.INDICES, rest[1].name: CompositePart.DENSE_SHAPE}
    is_ragged = first.shape[0] is None and all(
        spec.dtype == np.int64 and len(spec.shape or ()) == 1 and spec.name not in ids
        for spec in rest
    )
    return (
        dict.fromkeys((spec.name for spec in rest), CompositePart.ROW_SPLITS) if is_ragged else {}
    )


def _parts_by_use(path: KnownValues) -> Iterator[tuple[str, CompositePart]]:
    """Yields each tensor that an op uses as row splits, sparse indices and so on, with its role."""
    for node in path.nodes.values():
        edges = data_inputs(node)
        if node.op == "Sub":
            ends = [path.source(edge) for edge in edges]
            if all(end.op == "StridedSlice" for end in ends):
                later, earlier = (_before_copies(path, end.input[0]) for end in ends)
                if later == earlier and path.number(ends[0].input[1]) == 1:
                    yield later, CompositePart.ROW_SPLITS
        elif node.op == "ConcatV2" and path.number(edges[0]) == 0:
            if (sums := path.source(edges[1])).op == "Cumsum":
                yield _before_copies(path, sums.input[0]), CompositePart.ROW_LENGTHS
        elif re.search("Ragged|Sparse|^Segment", node.op):
            for edge, port in zip(edges, input_ports(node), strict=False):
                if part := _part_at(node, port.label):
                    yield _before_copies(path, edge), part


def _part_at(node: NodeDef, port: str) -> CompositePart | None:
    label, _, position = port.partition(":")
    if label == "row_partition_tensors":
        kind = attribute(node, "row_partition_types").list.s[int(position)]
        return {
            b"ROW_SPLITS": CompositePart.ROW_SPLITS,
            b"VALUE_ROWIDS": CompositePart.ROW_IDS,
        }.get(kind)
    if "Segment" in node.op:
        return CompositePart.ROW_IDS if label == "segment_ids" else None
    if label.endswith("splits"):
        return CompositePart.ROW_SPLITS
    if "Sparse" in node.op and label.endswith("indices"):
        return CompositePart.INDICES
    return CompositePart.DENSE_SHAPE if "Sparse" in node.op and label.endswith("shape") else None


def _before_copies(path: KnownValues, edge: str) -> str:
    for _ in path.nodes:
        name, index = split_name(edge)
        node = path.nodes.get(name)
        if node is None or edge in path.known or node.op not in {*_COPIES, "IdentityN"}:
            break
        edge = data_inputs(node)[index if node.op == "IdentityN" else 0]
    return edge


def encoded_sample(graph: Graph, name: str, size: int) -> tuple[str, bytes]:
    """Returns the format that the string input `name` is decoded from, and a sample in that format.

    The format is IMAGE, AUDIO, EXAMPLE or TEXT. A sample image has `size` pixels on each side.
    """
    nodes = list(graph.downstream([source_node(name)], _takes_data).values())
    ops = {node.op for node in graph.with_function_bodies(nodes)}
    kind, text = TEXT, b"1" if "StringToNumber" in ops else b"text"
    if ops & _IMAGE_OPS:
        ramp = tf.reshape(tf.linspace(0.0, 255.0, size * size * 3), [size, size, 3])
        kind, text = IMAGE, tf.io.encode_jpeg(tf.cast(ramp, tf.uint8)).numpy()
    elif "DecodeWav" in ops:
        kind, text = AUDIO, _rising_tone()
    if reader := next((node for node in nodes if node.op == "DecodeCSV"), None):
        columns = attribute(reader, "select_cols").list.i or range(len(data_inputs(reader)) - 1)
        return TEXT, attribute(reader, "field_delim").s.join([b"1"] * (max(columns) + 1))
    example = tf.train.Example()
    parsers = [node for node in nodes if node.op in _PARSERS]
    for key, dtype, count in (found for node in parsers for found in _features(graph, node)):
        feature = example.features.feature[key]
        # None of these ends in a zero byte, which a .npy file would drop.
        if dtype == tf.string:
            feature.bytes_list.value[:] = [text] * count
        elif dtype == tf.int64:
            feature.int64_list.value[:] = [1] * count
        else:
            feature.float_list.value[:] = [(n % 8 + 1) / 8 for n in range(count)]
    return (EXAMPLE, example.SerializeToString(deterministic=True)) if parsers else (kind, text)


def _rising_tone() -> bytes:
    """Returns a WAV file of a one-second tone that rises through every band of a spectrogram."""
    seconds = np.arange(_SAMPLE_RATE, dtype=np.float64) / _SAMPLE_RATE
    tone = 0.5 * np.sin(np.pi * _SAMPLE_RATE / 2 * seconds**2)
    return bytes(tf.audio.encode_wav(tone.astype(np.float32)[:, np.newaxis], _SAMPLE_RATE).numpy())


def _takes_data(source: str, node: NodeDef) -> bool:
    return source in map(source_node, data_inputs(node))


def _features(graph: Graph, parser: NodeDef) -> Iterator[tuple[str, tf.DType, int]]:
    """Yields each feature that a ParseExample op reads: its key, dtype and number of values."""
    sparse, dense, ragged = (
        attribute(parser, name).list.type
        for name in ("sparse_types", "Tdense", "ragged_value_types")
    )
    shapes = attribute(parser, "dense_shapes").list.shape
    sizes = [max(1, math.prod(abs(dim.size) for dim in shape.dim)) for shape in shapes]
    keys = [*attribute(parser, "sparse_keys").list.s, *attribute(parser, "dense_keys").list.s]
    values = KnownValues(graph, {}, use_defaults=False)
    for edge in () if keys else data_inputs(parser)[2 : -len(dense) or None]:
        if (source := values.source(edge)).op == "Const":
            keys += constant_values(source).ravel().tolist()
    counts = [*[1] * len(sparse), *sizes, *[1] * len(ragged)]
    for key, kind, count in zip(keys, [*sparse, *dense, *ragged], counts, strict=False):
        yield key.decode(errors="replace"), tf.as_dtype(kind), count
