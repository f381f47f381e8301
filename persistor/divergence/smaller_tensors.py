"""Makes the inputs and constants of a failing example small, and their values easy to read.

A *setting* is a small integer tensor that an op reads as a shape, an axis or the like. A *size* is
one axis of any other input or constant, or one number in a setting. Sizes depend on each other: a
kernel must have the channels of its input. No op's rules are known here. Instead, related sizes
are changed together in several ways, until TensorFlow accepts the graph.
"""

import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from persistor.divergence.listing import input_labels
from persistor.divergence.shrinking import Shrinker, with_replaced
from persistor.divergence.trials import Example
from persistor.errors import PersistorError
from persistor.execution.subgraphs import source_for
from persistor.graphdef.editing import data_positions
from persistor.graphdef.nodes import attribute, constant_values, data_inputs, shape_of, shape_proto
from persistor.tensors import as_array, is_float

_AXES = {"axis", "axes", "dim", "dimension", "reduction_indices", "split_dim", "concat_dim"}
_INDICES = {"indices", "segment_ids", "targets", "labels", "box_ind"}
_WRITES = re.compile("Scatter|Sparse|Stitch")
_LONGEST_SETTING = 16
# A tensor of one value shows little, and converters treat it in special ways with their own bugs.
_FEW_ENOUGH_VALUES = 4
# Each check builds the graph in TensorFlow, which takes a few milliseconds.
_MOST_CHECKS_FOR_A_CHANGE, _MOST_CHECKS = 40, 1500


class _AxisSize(NamedTuple):
    tensor: str
    position: int
    """The axis of the tensor, or the position of the number in a setting."""
    value: int
    is_in_setting: bool


_Changes = Mapping[_AxisSize, int]


class _Operands:
    """The inputs and constants of an example. An input has one array for each run."""

    def __init__(self, example: Example) -> None:
        self._example, graph = example, example.graph
        self.arrays = {name: [run[name] for run in example.runs] for name in example.inputs}
        for node in graph:
            if node.op == "Const" and not node.input:
                self.arrays[node.name] = [as_array(constant_values(node), node.name)]
        self.labels = {name: set(input_labels(graph, name)) for name in self.arrays}
        data = {
            edge
            for node in example.ops
            for position, edge in enumerate(data_inputs(node))
            if position in data_positions(node, graph)
        }
        self.settings = {
            name
            for name, (values, *_) in self.arrays.items()
            if values.dtype.kind == "i" and values.size <= _LONGEST_SETTING
            if name not in data and not self.labels[name] & _INDICES
        }

    @functools.cached_property
    def sizes(self) -> list[_AxisSize]:
        """Every size above 1, the largest first."""
        found = set()
        for name, arrays in self.arrays.items():
            is_setting = name in self.settings
            for values in () if self.labels[name] & {*_AXES, "perm"} else arrays:
                numbers = values.ravel().tolist() if is_setting else values.shape
                found |= {_AxisSize(name, *pair, is_setting) for pair in enumerate(numbers)}
        return sorted((size for size in found if size.value > 1), key=lambda s: (-s.value, s))

    def too_large(self) -> list[_AxisSize]:
        def is_large(size: _AxisSize) -> bool:
            largest = max(values.size for values in self.arrays[size.tensor])
            return (size.value if size.is_in_setting else largest) > _FEW_ENOUGH_VALUES

        return list(filter(is_large, self.sizes))

    def edited(self, edit: Callable[[str, np.ndarray], np.ndarray]) -> Example:
        """Returns the example with `edit(name, values)` in place of each array."""
        example, nodes = self._example, []
        new = {name: [edit(name, v) for v in arrays] for name, arrays in self.arrays.items()}
        for name, (values, *_) in new.items():
            old = self.arrays[name][0]
            if name in example.inputs:
                nodes.append(node := source_for(name, values, is_fed=True))
                # A dimension stays unknown. Dimensions are matched from the last one.
                declared = shape_of(attribute(example.graph.nodes[name], "shape").shape)
                pairs = zip(reversed(declared or ()), reversed(values.shape), strict=False)
                shape = tuple(None if known is None else size for known, size in pairs)[::-1]
                node.attr["shape"].shape.CopyFrom(shape_proto(None if declared is None else shape))
            elif old.shape != values.shape or old.tobytes() != values.tobytes():
                nodes.append(source_for(name, values, is_fed=False))
        runs = [{name: new[name][n] for name in example.inputs} for n in range(len(example.runs))]
        return with_replaced(example, nodes).with_runs(runs)

    def resized(self, changes: _Changes, *, keeps_end: bool) -> Example:
        def resize(name: str, values: np.ndarray) -> np.ndarray:
            if name in self.settings:
                numbers = enumerate(values.ravel().tolist())
                changed = [changes.get(_AxisSize(name, *pair, True), pair[1]) for pair in numbers]
                return np.array(changed, values.dtype).reshape(values.shape)
            sizes = [changes.get(_AxisSize(name, *p, False), p[1]) for p in enumerate(values.shape)]
            kept = (slice(-size, None) if keeps_end else slice(size) for size in sizes)
            values = np.array(values[(*kept, ...)])
            # TensorFlow leaves open what happens if two indices write to one place.
            writes = any(_WRITES.search(op.op) for op in self._example.graph.consumers(name))
            if self.labels[name] & _INDICES and values.size and not writes:
                # An index probably points into the shortest axis that is long enough for it.
                fits = (s for s in changes if s.tensor != name and s.value > values.max())
                if axis := min(fits, key=lambda size: size.value, default=None):
                    values = np.asarray(np.fmod(values, max(changes[axis], 1)), values.dtype)
            return values

        return self.edited(resize)

    def without_axis(self, axis: int, rank: int) -> Example:
        """Removes an axis of size 1 from the tensors of this `rank`, and adjusts the settings."""

        def edit(name: str, values: np.ndarray) -> np.ndarray:
            if name not in self.settings:
                own = axis - rank + values.ndim
                return values.squeeze(own) if own >= 0 and values.shape[own] == 1 else values
            if self.labels[name] & {*_AXES, "perm"}:
                axes = values % rank
                axes = axes[axes != axis] if axes.size > 1 else axes  # No axes is a special case.
                return np.asarray(axes - (axes > axis), values.dtype)
            return np.delete(values, axis, 0) if values.shape[:1] == (rank,) else values

        return self.edited(edit)


def shrink_tensors(shrinker: Shrinker) -> None:
    sizes = _SizeSearch(shrinker)
    sizes.shrink(keeps_end=False)
    if not _simplify_values(shrinker):
        # The bug needs certain values. After the first search, those are at the end of each axis.
        sizes.shrink(keeps_end=True)
        _simplify_values(shrinker)
    sizes.drop_axes()


class _SizeSearch:
    def __init__(self, shrinker: Shrinker) -> None:
        self._shrinker, self._checks_left, self._keeps_end = shrinker, _MOST_CHECKS, False
        self._sources = _Operands(shrinker.best)

    def shrink(self, *, keeps_end: bool) -> None:
        """Shrinks all sizes at once, then the sizes that are equal, and then each by itself."""
        self._sources, self._keeps_end = _Operands(self._shrinker.best), keeps_end
        axes = [size for size in self._sources.too_large() if not size.is_in_setting]
        any(self._attempt({s: most for s in axes if s.value > most}) for most in (2, 3, 4))
        for value in dict.fromkeys(size.value for size in axes):
            equal = [s for s in self._sources.too_large() if s.value == value]
            if len(equal := [size for size in equal if not size.is_in_setting]) > 1:
                self._minimise(equal, 2)
        for place in dict.fromkeys(size[:2] for size in self._sources.sizes):
            # Runs may differ in this size. If one must be larger, the smaller must shrink first.
            for size in sorted(size for size in self._sources.too_large() if size[:2] == place):
                self._minimise([size], 1)

    def drop_axes(self) -> None:
        best = self._shrinker.best
        if any(key.endswith("_mask") and op.attr[key].i for op in best.ops for key in op.attr):
            return  # The bits of a StridedSlice's masks would point at the wrong axes.
        self._sources = _Operands(best)
        while True:
            sources = self._sources
            data = [a[0] for name, a in sources.arrays.items() if name not in sources.settings]
            shape = max((values.shape for values in data), key=len, default=())
            axes = (axis for axis, size in enumerate(shape) if size == 1 and len(shape) > 2)
            candidates = (sources.without_axis(axis, len(shape)) for axis in axes)
            if not any(map(self._accept, filter(self._is_valid, candidates))):
                return

    def _minimise(self, sizes: Sequence[_AxisSize], least: int) -> None:
        """Doubles the equal `sizes` from `least` until the bug shows, and then bisects."""
        too_small, value, new = least - 1, sizes[0].value, least
        while too_small < new < value:
            if self._attempt({size._replace(value=value): new for size in sizes}):
                value = new
            else:
                too_small = new
            new = min(2 * too_small, (too_small + value + 1) // 2)

    def _attempt(self, changes: _Changes) -> bool:
        if not changes or self._shrinker.is_exhausted:
            return False
        ways = itertools.islice(
            _ways_to_fit(changes, self._sources.sizes), _MOST_CHECKS_FOR_A_CHANGE
        )
        resize = functools.partial(self._sources.resized, keeps_end=self._keeps_end)
        candidates = (resize(way) for way in ways if self._checks_left > 0)
        candidate = next(filter(self._is_valid, candidates), None)
        return candidate is not None and self._accept(candidate)

    def _accept(self, candidate: Example) -> bool:
        if is_accepted := self._shrinker.attempt(candidate, keeps_error=True):
            self._sources = _Operands(candidate)
        return is_accepted

    def _is_valid(self, candidate: Example) -> bool:
        self._checks_left -= 1
        try:
            return any(values.size for run in candidate.on_tensorflow() for values in run.values())
        except PersistorError:
            return False


def _ways_to_fit(changes: _Changes, sizes: Sequence[_AxisSize]) -> Iterator[_Changes]:
    """Yields `changes`, alone and then with more and more changes to the other `sizes`."""
    steps = {size.value: new for size, new in changes.items()}
    others = [size for size in sizes if size not in changes]
    equal = {size: steps[size.value] for size in others if size.value in steps}
    # A product of sizes shrinks by the same factor, and a sum by the same amount.
    related = [
        (size, value)
        for size in others
        for old, new in steps.items()
        for value in (size.value * new / old, size.value * (new / old) ** 2, size.value - old + new)
        if value >= 0 and value == round(value) and value != equal.get(size)
    ]
    scaled = [{size: round(value)} for size, value in dict.fromkeys(related)]
    singles = [{size: new} for size, new in equal.items()]
    extras: Iterable[_Changes] = itertools.chain(
        [{}, *singles],
        [equal] if len(equal) > 1 else [],
        (one | other for one, other in itertools.combinations(singles, 2) if len(singles) > 2),
        scaled,
        (equal | one for one in scaled if equal),
    )
    return ({**changes, **extra} for extra in extras)


def _simplify_values(shrinker: Shrinker) -> bool:
    """Replaces values by short numbers. Returns False if the bug needs some of its own values."""
    sources = _Operands(shrinker.best)
    names = [
        name
        for name, (values, *_) in sources.arrays.items()
        if name not in sources.settings and not sources.labels[name] & _INDICES
        if is_float(values.dtype) or values.dtype.kind in "iu"
    ]
    countings = [functools.partial(_counting, step=1, has_signs=signs) for signs in (False, True)]
    countings.append(functools.partial(_counting, step=0.125, has_signs=True))
    roundings = [functools.partial(_rounded, decimals=decimals) for decimals in (1, 3)]

    def attempt(chosen: Sequence[str], simplify: Callable[[np.ndarray, int], np.ndarray]) -> bool:
        starts = itertools.count()  # Two tensors with equal values would hide swapped operands.

        def edit(name: str, values: np.ndarray) -> np.ndarray:
            if name not in chosen:
                return values
            with np.errstate(all="ignore"):
                return np.asarray(simplify(values, next(starts))).astype(values.dtype)

        return shrinker.attempt(_Operands(shrinker.best).edited(edit), keeps_error=True)

    if not names or any(attempt(names, counting) for counting in countings):
        return True
    for name in names:
        any(attempt([name], way) for way in (*(countings if names[1:] else ()), *roundings))
    return False


def _counting(values: np.ndarray, start: int, *, step: float, has_signs: bool) -> np.ndarray:
    numbers = np.arange(start + 1, start + 1 + values.size).reshape(values.shape)
    signs = np.where(values < 0, -1, 1) if has_signs else 1
    return np.asarray(numbers * signs * (step if is_float(values.dtype) else 1))


def _rounded(values: np.ndarray, _: int, *, decimals: int) -> np.ndarray:
    return np.round(values.astype(np.float64), decimals) if is_float(values.dtype) else values
