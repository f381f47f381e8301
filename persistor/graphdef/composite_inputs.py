"""Finds the inputs that are the parts of a ragged or sparse tensor, and gives them valid values.

A graph takes such a tensor as several plain ones, so each part is known by the ops that take it,
or else by its name and shape.
"""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from persistor.graphdef.known_values import Values, taken_path
from persistor.graphdef.nodes import attribute, data_inputs, input_ports
from persistor.graphdef.tensorflow import GraphDef, NodeDef
from persistor.tensors import TensorSpec, split_name

PartValues = list[int] | list[list[int]]


class Part(Enum):
    """What an input of integers is to its ragged or sparse tensor."""

    ROW_SPLITS = auto()
    ROW_LENGTHS = auto()
    ROW_IDS = auto()
    INDICES = auto()
    DENSE_SHAPE = auto()


_BY_NAME = {
    Part.ROW_SPLITS: r"splits(_\d+)?$|/part_[1-9]$",
    Part.ROW_LENGTHS: r"row_?lengths(_\d+)?$",
    Part.ROW_IDS: r"row_?ids(_\d+)?$",
    Part.INDICES: r"/indices$",
    Part.DENSE_SHAPE: r"dense_shape$",
}
_PART_NAME = re.compile(
    r"[./_]?((flat_)?values|(row_)?(splits|lengths)|(value_)?row_?ids|indices|(dense_)?shape|part)"
    r"(_\d+)?$"
)
_COPIES = frozenset({"Identity", "Cast", "Switch", "Enter", "EnsureShape", "StopGradient"})
# Uneven, and never empty, since the mean of an empty row is NaN.
_ROW_LENGTHS = (3, 1, 2)


@dataclass(frozen=True)
class Composite:
    """The inputs that make up one ragged or sparse tensor."""

    parts: Sequence[tuple[TensorSpec, Part]]
    """The outermost partition of a ragged tensor comes first."""
    values: Mapping[str, int | None]
    """The inputs that have a row for each value, with their number of rows where it is fixed."""

    def sample(self, rows: int, size: int) -> tuple[dict[str, PartValues], int]:
        """Values for the parts, and how many values they call for. Open sides have `size`."""
        fixed = next(filter(None, self.values.values()), None)
        if indices := next((spec for spec, part in self.parts if part is Part.INDICES), None):
            return self._sparse(indices, rows, size, fixed)
        sample: dict[str, PartValues] = {}
        for spec, part in self.parts:
            length = spec.shape[0] if spec.shape else None
            if length and part is Part.ROW_IDS:
                fixed = length
            elif length:
                rows = length - 1 if part is Part.ROW_SPLITS else length
            lengths = _row_lengths(rows, fixed if spec is self.parts[-1][0] else None)
            sample[spec.name] = {
                Part.ROW_SPLITS: [0, *itertools.accumulate(lengths)],
                Part.ROW_IDS: np.repeat(np.arange(rows), lengths).tolist(),
            }.get(part, lengths)
            rows = sum(lengths)
        return sample, rows

    def _sparse(
        self, indices: TensorSpec, rows: int, size: int, fixed: int | None
    ) -> tuple[dict[str, PartValues], int]:
        shapes = [spec for spec, part in self.parts if part is Part.DENSE_SHAPE]
        count, rank = indices.shape or (None, None)
        rank = rank or next((spec.shape[0] for spec in shapes if spec.shape), None) or 2
        dense_shape = [rows, *[size] * (rank - 1)] if rank > 1 else [size]
        cells = math.prod(dense_shape)
        count = count or fixed or min(cells, 2 * rows + 1)
        # Evenly spread, in the row-major order that sparse ops demand.
        chosen = np.linspace(0, cells - 1, count).astype(np.int64)
        sample: dict[str, PartValues] = {
            indices.name: np.stack(np.unravel_index(chosen, dense_shape), 1).tolist()
        }
        return sample | {spec.name: dense_shape for spec in shapes}, count


def composites(
    graph: GraphDef, specs: Sequence[TensorSpec], outputs: Sequence[str], ids: Container[str]
) -> list[Composite]:
    """The ragged and sparse tensors among `specs`. `ids` are the inputs that index a table."""
    whole = [s for s in specs if s.dtype in (np.int32, np.int64) and len(s.shape or ()) <= 2]
    if not whole or len(specs) < 2:
        return []
    names = {spec.name for spec in specs}
    used = dict(_parts_by_use(taken_path(graph, dict.fromkeys(names), outputs)))
    groups = defaultdict(list)
    for spec in sorted(specs, key=lambda spec: spec.name):
        groups[_stem(spec.name, names)].append(spec)
    parts = {}
    for stem, group in groups.items():
        guessed = _parts_by_place(stem, group, ids)
        for spec in (spec for spec in group if spec in whole):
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
    # Parts whose names have nothing in common are taken for one tensor.
    found.append(_composite(loose, parts))
    return [composite for composite in found if composite.parts]


def _composite(group: Sequence[TensorSpec], parts: Mapping[str, Part]) -> Composite:
    own = [(spec, parts[spec.name]) for spec in group if spec.name in parts]
    others = [spec for spec in group if spec.name not in parts and spec.shape != ()]
    if any(part is Part.INDICES for _, part in own):
        others = [spec for spec in others if len(spec.shape or ()) <= 1]
    else:
        own = [(spec, part) for spec, part in own if part is not Part.DENSE_SHAPE]
    others = [spec for spec in others if re.search("values", spec.name, re.I)] or others
    others = [spec for spec in others if not spec.shape or spec.shape[0] is None] or others
    return Composite(own, {spec.name: spec.shape[0] if spec.shape else None for spec in others})


def _row_lengths(rows: int, total: int | None) -> list[int]:
    if total is None or not rows:
        return list(itertools.islice(itertools.cycle(_ROW_LENGTHS), rows))
    return [len(row) for row in np.array_split(np.arange(total), rows)]


def _fits(spec: TensorSpec, part: Part) -> bool:
    return spec.shape is None or len(spec.shape) == (2 if part is Part.INDICES else 1)


def _stem(name: str, names: Container[str]) -> str:
    """What the parts' names share. A signature calls them `x`, `x_1` and `x_2`."""
    first = re.sub(r"_\d$", "", name)
    return first if first != name and first in names else _PART_NAME.sub("", name)


def _parts_by_place(stem: str, group: Sequence[TensorSpec], ids: Container[str]) -> dict[str, Part]:
    """The parts of `x`, `x_1`, ..., in the order in which TensorFlow flattens them."""
    first, *rest = group
    if first.name != stem or stem.endswith("Placeholder") or not rest or not first.shape:
        return {}
    if first.dtype == np.int64 and len(rest) == 2 and rest[1].shape == first.shape[1:]:
        return {first.name: Part.INDICES, rest[1].name: Part.DENSE_SHAPE}
    is_ragged = first.shape[0] is None and all(
        spec.dtype == np.int64 and len(spec.shape or ()) == 1 and spec.name not in ids
        for spec in rest
    )
    return dict.fromkeys((spec.name for spec in rest), Part.ROW_SPLITS) if is_ragged else {}


def _parts_by_use(path: Values) -> Iterator[tuple[str, Part]]:
    """Tensors, behind any copies of them, with the part that some op takes them for."""
    for node in path.nodes.values():
        edges = data_inputs(node)
        if node.op == "Sub":
            ends = [path.source(edge) for edge in edges]
            if all(end.op == "StridedSlice" for end in ends):
                later, earlier = (_behind_copies(path, end.input[0]) for end in ends)
                if later == earlier and path.number(ends[0].input[1]) == 1:
                    yield later, Part.ROW_SPLITS
        elif node.op == "ConcatV2" and path.number(edges[0]) == 0:
            if (sums := path.source(edges[1])).op == "Cumsum":
                yield _behind_copies(path, sums.input[0]), Part.ROW_LENGTHS
        elif re.search("Ragged|Sparse|^Segment", node.op):
            for edge, port in zip(edges, input_ports(node), strict=False):
                if part := _part_at(node, port.label):
                    yield _behind_copies(path, edge), part


def _part_at(node: NodeDef, port: str) -> Part | None:
    label, _, position = port.partition(":")
    if label == "row_partition_tensors":
        kind = attribute(node, "row_partition_types").list.s[int(position)]
        return {b"ROW_SPLITS": Part.ROW_SPLITS, b"VALUE_ROWIDS": Part.ROW_IDS}.get(kind)
    if "Segment" in node.op:
        return Part.ROW_IDS if label == "segment_ids" else None
    if label.endswith("splits"):
        return Part.ROW_SPLITS
    if "Sparse" in node.op and label.endswith("indices"):
        return Part.INDICES
    return Part.DENSE_SHAPE if "Sparse" in node.op and label.endswith("shape") else None


def _behind_copies(path: Values, edge: str) -> str:
    for _ in path.nodes:
        name, index = split_name(edge)
        node = path.nodes.get(name)
        if node is None or edge in path.known or node.op not in {*_COPIES, "IdentityN"}:
            break
        edge = data_inputs(node)[index if node.op == "IdentityN" else 0]
    return edge
