"""Tries the candidates for each derived case on TensorFlow, and writes suite/refused.json.

    python -m scripts.snapshot_cases [-v] [OP or GLOB...]

It refuses a candidate that TensorFlow rejects, that could not fail, that repeats another case, or
that a correct importer might fail. With -v it prints the reason for each.
"""

import argparse
import fnmatch
import json
from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction

import numpy as np

from persistor.errors import PersistorError
from persistor.suite.cases import OpCase
from persistor.suite.catalogue import family_of, op_names, written_cases
from persistor.suite.derived import REFUSED, candidates
from persistor.suite.labels import Edge
from persistor.suite.wiring import Node, WiredNode
from persistor.tensors import Arrays, is_inexact
from scripts.check_suite import faults, rounding_faults, run_all

# This limit on the outputs keeps the suite small on disk.
_MOST_VALUES = 20_000
# On a longer axis, float32 cannot hold a coordinate as precisely as the tolerance needs.
_LONGEST_INEXACT_AXIS = 40


def _are_equal(one: list[np.ndarray], other: list[np.ndarray]) -> bool:
    return len(one) == len(other) and all(map(np.array_equal, one, other))


def _flaws(case: OpCase, runs: list[Arrays]) -> Iterator[str]:
    first, *later = (list(outputs.values()) for outputs in runs)
    arrays = [array for outputs in runs for array in outputs.values()]
    if not all(np.isfinite(array).all() for array in arrays if is_inexact(array.dtype)):
        yield "an output is not finite"
    if not all(0 < array.size <= _MOST_VALUES for array in arrays):
        yield "an output is empty or too large"
    half = len(first) // 2
    if Edge.LIKE_OPS in case.edges and _are_equal(first[:half], first[half:]):
        yield "the two ops give the same result"
    if later and all(_are_equal(first, outputs) for outputs in later):
        yield "every run gives the same result"
    if later and not case.is_weak_on_purpose:
        for values in zip(first, *later, strict=True):
            if all(array.size == 1 and array == values[0] for array in values):
                yield "an output is the same single value in every run"
    yield from faults(case, runs[0])
    yield from rounding_faults(case, runs)
    if any(map(_has_unsafe_coordinates, _resized_axes(case))):
        yield "a source coordinate depends on how the scale is rounded"


def _resized_axes(case: OpCase) -> Iterator[tuple[WiredNode, int, int]]:
    """Yields the node, the old size and the new size for each axis that a run of `case` resizes."""
    for node, wired in case.wiring.wired.items():
        if node.op.startswith("Resize"):
            shapes = (Node("Shape", node.operands[0]), Node("Shape", node))
            for outputs in run_all(replace(case, results=shapes)):
                old, new = (shape[1:3].tolist() for shape in outputs.values())
                yield from ((wired, *sizes) for sizes in zip(old, new, strict=True))


def _has_unsafe_coordinates(axis: tuple[WiredNode, int, int]) -> bool:
    """Whether rounding could pick another pixel. TensorFlow's own resizing never uses float64."""
    node, old, new = axis
    is_aligned = node.attributes["align_corners"] and new > 1
    scale = Fraction(old - 1, new - 1) if is_aligned else Fraction(old, new)
    is_exact = scale.denominator.bit_count() == 1
    if node.op != "ResizeNearestNeighbor":
        return not is_exact and old > _LONGEST_INEXACT_AXIS
    half = Fraction(1, 2)
    if is_aligned:  # The documentation does not say which way a half rounds.
        return any((place * scale + half).denominator == 1 for place in range(new))
    offset = half if node.attributes["half_pixel_centers"] else 0
    places = ((place + offset) * scale for place in range(new))
    return not is_exact and any(place and place.denominator == 1 for place in places)


def _form(case: OpCase) -> str:
    """Returns a text that is equal for two cases that differ only in their random values."""
    nodes = [
        (n.op, n.attributes, n.inputs, n.values and (n.values.shape, n.values.literal))
        for n in case.wiring.nodes
    ]
    return repr((nodes, case.outputs, len(case.later_runs)))


def _refusal(case: OpCase, known: set[str]) -> str | None:
    if _form(case) in known:
        return "it repeats another case"
    try:
        return next(_flaws(case, run_all(case)), None)
    except PersistorError as error:
        return f"TensorFlow rejects it: {error}"


def refusals(op: str, verbose: bool = False) -> dict[str, int | None]:
    """Returns the entry of refused.json for `op`."""
    written = written_cases(op)
    known = set(map(_form, written))
    refused: dict[str, int | None] = {}
    for name, found in candidates(family_of(op), written).items():
        for count, candidate in enumerate(found):
            case = replace(candidate, name=name)
            if not (reason := _refusal(case, known)):
                known.add(_form(case))
                refused |= {name: count} if count else {}
                break
            refused[name] = None
            if verbose:
                print(f"{case.path} #{count}: {reason}", flush=True)
    return refused


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", default=["*"], help="op names or globs")
    parser.add_argument("-v", "--verbose", action="store_true", help="give each reason")
    options = parser.parse_args()
    by_op = json.loads(REFUSED.read_bytes())
    for op in op_names():
        if any(fnmatch.fnmatchcase(op, glob) for glob in options.ops):
            by_op[op] = refusals(op, options.verbose)
            lines = [
                f'"{name}":{json.dumps(by_op[name], separators=(",", ":"))}'
                for name in sorted(by_op)
                if by_op[name]
            ]
            REFUSED.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


if __name__ == "__main__":
    main()
