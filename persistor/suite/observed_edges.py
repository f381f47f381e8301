"""The edge kinds that can be seen in any graph's node, from its attributes and its operands."""

import re
from collections.abc import Iterator

import numpy as np

from persistor.compare.differences import widen
from persistor.suite.edges import Edge
from persistor.suite.uses import Operand, Use
from persistor.tensors import is_float

_LONG, _HIGH_RANK = 1000, 5
# The exponential of the first overflows a float32, and 1 plus the square of the second is 1.
_LARGE, _TINY = 88.0, 1e-4
_MOST_VALUES_READ = 100_000
_INDEX = re.compile(
    r"axis|axes|dims?$|begin|end$|^strides$|shift|indices|perm|size|shape|^k$|_ids$"
)
_WINDOW_FILTERS = ("filter", "filter_sizes")


def observed_edges(use: Use) -> frozenset[Edge]:
    found = {*_of_attributes(use), *_of_graph(use)}
    for position, operand in enumerate(use.operands):
        if operand.values is None:
            continue
        if operand.values.dtype.kind == "i" and _INDEX.search(operand.port):
            found.update(_of_indices(operand, operand.values))
        elif position == 0 or not operand.is_constant or is_float(operand.values.dtype):
            found.update(_of_shape(operand, operand.values), _of_data(operand.values))
    return frozenset(found)


def _of_attributes(use: Use) -> Iterator[Edge]:
    for key, text in use.attributes.items():
        numbers = [int(number) for number in re.findall(r"-?\d+", text)]
        found = {
            Edge.ATTRIBUTE: use.defaults.get(key, text) != text,
            Edge.NEGATIVE_INDEX: bool(_INDEX.search(key)) and min(numbers, default=0) < 0,
            Edge.MASKS: key.endswith("_mask") and any(numbers),
            Edge.PADDING: key == "padding" and text != "VALID",
            Edge.STRIDE: key == "strides" and max(numbers, default=1) > 1,
            Edge.DILATION: key in ("dilations", "rates") and max(numbers, default=1) > 1,
            Edge.KERNEL_SHAPE: key in ("ksize", "ksizes") and _is_even_or_flat(numbers[1:-1]),
        }
        yield from (edge for edge, holds in found.items() if holds)


def _of_graph(use: Use) -> Iterator[Edge]:
    shapes = {operand.values.shape for operand in use.operands if operand.values is not None}
    found = {
        Edge.DEFAULTS_LEFT_OUT: use.leaves_out_defaults,
        Edge.CHAIN: use.is_chained,
        Edge.UNUSED_OUTPUT: use.has_unused_output,
        Edge.UNKNOWN_SIZE: any(operand.has_unknown_size for operand in use.operands),
        Edge.FED_OPERAND: bool(use.operands) and not any(o.is_constant for o in use.operands),
        Edge.BROADCAST: len(shapes) > 1,
    }
    yield from (edge for edge, holds in found.items() if holds)


def _of_indices(operand: Operand, values: np.ndarray) -> Iterator[Edge]:
    if (values < 0).any():
        yield Edge.NEGATIVE_INDEX
    if operand.port.endswith(("indices", "_ids")) and np.unique(values).size < values.size:
        yield Edge.DUPLICATES
    yield from _of_shape(operand, values) if not operand.is_constant else ()


def _of_shape(operand: Operand, values: np.ndarray) -> Iterator[Edge]:
    found = {
        Edge.EMPTY: values.size == 0,
        Edge.SCALAR: values.ndim == 0,
        Edge.LONG: max(values.shape, default=0) >= _LONG,
        Edge.HIGH_RANK: values.ndim >= _HIGH_RANK,
        Edge.KERNEL_SHAPE: operand.port in _WINDOW_FILTERS and _is_even_or_flat(values.shape[:2]),
    }
    yield from (edge for edge, holds in found.items() if holds)


def _of_data(values: np.ndarray) -> Iterator[Edge]:
    if not is_float(values.dtype) and values.dtype.kind not in "iu":
        return
    numbers = widen(values.reshape(-1)[:_MOST_VALUES_READ])
    finite = numbers[np.isfinite(numbers)]
    sizes = np.abs(finite)
    large = _LARGE if is_float(values.dtype) else np.iinfo(values.dtype).max / 32
    found = {
        Edge.NAN: np.isnan(numbers).any(),
        Edge.INFINITY: np.isinf(numbers).any(),
        Edge.MIXED_SIGNS: (numbers < 0).any() and (numbers > 0).any(),
        Edge.ZERO: (finite == 0).any(),
        Edge.LARGE: (sizes >= large).any(),
        Edge.TINY: ((sizes > 0) & (sizes <= _TINY)).any(),
        Edge.TIES: np.unique(finite).size < finite.size,
        Edge.THRESHOLD: (sizes % 1 == 0.5).any(),
    }
    yield from (edge for edge, holds in found.items() if holds)


def _is_even_or_flat(sides: list[int] | tuple[int, ...]) -> bool:
    return len(set(sides)) > 1 or any(side % 2 == 0 for side in sides)
