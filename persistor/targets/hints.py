"""Looks at the values to suggest `names` or `layout`, when pairing is ambiguous or an output fails.

Hints never change a result's status.
"""

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from persistor.compare.differences import widen
from persistor.errors import PersistorError, listed
from persistor.results import Cause
from persistor.runtimes.interface import Port, Session
from persistor.targets.causes import AmbiguousPairing, NoFittingOutput, SimilarOutput
from persistor.targets.pairing import Pairing
from persistor.targets.plan import TargetError, TargetPlan
from persistor.targets.running import (
    CHANNELS_FIRST,
    CHANNELS_LAST,
    GoldenTensors,
    TargetRun,
    run_target,
)
from persistor.tensors import STRING

# The largest relative distances that a float conversion and a quantised one are expected to have.
_MATCH, _NEAR = 1e-3, 0.25
# Another output is suggested only if it is this many times nearer than the paired one.
_TIMES_NEARER = 4
_MOST_RUNS = 120
_MOST_AXES = 5


def hint_for_failure(name: str, paired: Port, run: TargetRun) -> SimilarOutput | None:
    return _similar_output(
        name, run, paired, min(_distance_to(name, paired, run) / _TIMES_NEARER, _NEAR)
    )


def explain_unpaired_outputs(pairing: Pairing, run: TargetRun) -> Cause:
    for name in (name for name, fitting in pairing.undecided.items() if not fitting):
        golden = _as_text(name, run.golden.outputs[name])
        return NoFittingOutput(
            golden, tuple(map(str, run.ports)), _similar_output(name, run, None, _NEAR)
        )
    return _ambiguity(pairing, _nearest_names(pairing, run), run.plan, are_inputs=False)


def explain_unpaired_inputs(
    pairing: Pairing, golden: GoldenTensors, session: Session, plan: TargetPlan
) -> Cause:
    """Tries each pairing of inputs to suggest `names`. Raises TargetError if none is possible."""
    ports = {port.name: port for port in session.inputs or ()}
    for name in (name for name, fitting in pairing.undecided.items() if not fitting):
        raise TargetError(
            f"the target takes the input {ports[name]}, but the golden has no other input of that "
            "name or shape. The golden's inputs: "
            f"{listed(_as_text(*i) for i in golden.inputs.items())}. Convert the model for those "
            "inputs, or change the entry's inputs."
        )
    tried: list[tuple[float, dict[str, str]]] = []
    for choice in itertools.islice(_choices(list(pairing.undecided.items())), _MOST_RUNS):
        inputs = Pairing({**pairing.pairs, **{name: ports[port] for name, port in choice.items()}})
        with contextlib.suppress(PersistorError):  # The target may well reject a wrong input.
            run = run_target(golden, inputs, session, plan)
            furthest = max(
                min((_distance_to(name, port, run) for port in run.ports), default=math.inf)
                for name in golden.outputs
            )
            tried.append((furthest, choice | _nearest_names(run.pair_outputs(), run)))
    tried.sort(key=lambda item: item[0])
    best, second = [*(distance for distance, _ in tried), math.inf, math.inf][:2]
    names = tried[0][1] if best <= _NEAR and best < second else {}
    return _ambiguity(pairing, names, plan, are_inputs=True)


def _as_text(name: str, values: np.ndarray) -> str:
    return str(Port(name, values.dtype, values.shape))


def _ambiguity(
    pairing: Pairing, names: Mapping[str, str], plan: TargetPlan, *, are_inputs: bool
) -> Cause:
    suggested = {**plan.target.names, **names} if names else {}
    return AmbiguousPairing(are_inputs, pairing.undecided, suggested, bool(plan.target.place()))


def _choices(ports: Sequence[tuple[str, Sequence[str]]]) -> Iterator[dict[str, str]]:
    """Yields each way to give every port a different golden input, as {input: port}."""
    if not ports:
        yield {}
        return
    (port, names), *rest = ports
    for name in names:
        for choice in _choices([(p, [n for n in others if n != name]) for p, others in rest]):
            yield {name: port, **choice}


def _distance(golden: np.ndarray, actual: np.ndarray) -> float:
    """Returns the norm of the error, divided by the norm of the golden."""
    if golden.shape != actual.shape:
        return math.inf
    if STRING in (golden.dtype, actual.dtype):
        return float(np.mean(golden != actual)) if golden.size else 0.0
    with np.errstate(all="ignore"):
        expected, got = (np.nan_to_num(widen(v), posinf=0, neginf=0) for v in (golden, actual))
        error = float(np.linalg.norm(np.ravel(got - expected)))
        return error and error / (float(np.linalg.norm(np.ravel(expected))) or math.ulp(0))


def _distance_to(name: str, port: Port, run: TargetRun) -> float:
    return _distance(run.golden.outputs[name], run.adapted(name, port)[0])


def _nearest_names(pairing: Pairing, run: TargetRun) -> dict[str, str]:
    """Suggests the closest target output for each unpaired golden output, or {} if any has none."""
    ranked = sorted(
        (_distance_to(name, port, run), name, port.name)
        for name, fitting in pairing.undecided.items()
        for port in run.ports
        if port.name in fitting
    )
    names: dict[str, str] = {}
    for distance, name, port in ranked:
        if distance <= _NEAR and name not in names and port not in names.values():
            names[name] = port
    return {n: names[n] for n in pairing.undecided} if len(names) == len(pairing.undecided) else {}


def _similar_output(
    name: str, run: TargetRun, paired: Port | None, most: float
) -> SimilarOutput | None:
    """Finds the target output, perhaps transposed, closest to the golden `name` within `most`."""
    expected = run.golden.outputs[name]
    found = [
        (_distance(expected, values.transpose(axes)), axes != tuple(sorted(axes)), port.name, axes)
        for port in run.ports
        for values in [run.adapted(name, port)[0]]
        for axes in _axis_orders(values.shape, expected.shape)
        if port != paired or axes != tuple(sorted(axes))
    ]
    if not found or not min(found)[0] < most or np.all(expected == expected.flat[:1]):
        return None
    distance, is_transposed, port_name, axes = min(found)
    keys: dict[str, object] = {}
    if paired is not None and port_name != paired.name:
        keys["names"] = {name: port_name}
    if is_transposed and (layout := _layout_for(axes)):
        # If all sides are equal the shape cannot show the move, so `layout` must name the tensor.
        keys["layout"] = {name: layout} if len(set(expected.shape[1:])) == 1 else layout
    return SimilarOutput(port_name, distance <= _MATCH, axes if is_transposed else None, keys)


def _axis_orders(given: tuple[int, ...], wanted: tuple[int, ...]) -> list[tuple[int, ...]]:
    """Returns every permutation of axes that turns the shape `given` into `wanted`."""
    axes = range(len(given))
    orders = itertools.permutations(axes) if len(given) <= _MOST_AXES else [tuple(axes)]
    return [order for order in orders if tuple(given[axis] for axis in order) == wanted]


def _layout_for(axes: tuple[int, ...]) -> str | None:
    rank = len(axes)
    layouts = {(0, rank - 1, *range(1, rank - 1)): CHANNELS_LAST}
    return (layouts | {(0, *range(2, rank), 1): CHANNELS_FIRST}).get(axes) if rank > 2 else None
