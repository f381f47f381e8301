"""What the values suggest where a pairing is open or has failed. This is only ever said."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from persistor.compare.differences import widen
from persistor.errors import PersistorError, listed
from persistor.manifest.editing import flow
from persistor.targets.engines.protocol import Engine
from persistor.targets.feeding import run_target
from persistor.targets.fetching import Outputs, outputs_of
from persistor.targets.golden import Golden
from persistor.targets.pairing import Pairing
from persistor.targets.plan import Plan
from persistor.targets.ports import MisfitError, Port, port_of, ports_text
from persistor.targets.shapes import CHANNELS_FIRST, CHANNELS_LAST
from persistor.tensors import STRING

# Distances, as shares of the golden's length: of a float conversion, and of a quantised one.
_MATCH, _NEAR = 1e-3, 0.25
_TIMES_NEARER = 4
_MOST_RUNS = 120
_MOST_AXES = 5


def distance(golden: np.ndarray, actual: np.ndarray) -> float:
    if golden.shape != actual.shape:
        return math.inf
    if STRING in (golden.dtype, actual.dtype):
        return float(np.mean(golden != actual)) if golden.size else 0.0
    with np.errstate(all="ignore"):
        expected, got = (np.nan_to_num(widen(v), posinf=0, neginf=0) for v in (golden, actual))
        error = float(np.linalg.norm(np.ravel(got - expected)))
        return error and error / (float(np.linalg.norm(np.ravel(expected))) or math.ulp(0))


def failure_hint(name: str, paired: Port, outputs: Outputs) -> str:
    """For a failed output whose values the target has after all. Led by a space, or empty."""
    own = distance(outputs.golden.outputs[name], outputs.adapted(name, paired).values)
    return _hint(name, outputs, paired, min(own / _TIMES_NEARER, _NEAR))


def undecided_outputs(pairing: Pairing, outputs: Outputs) -> MisfitError:
    golden, place = outputs.golden.outputs, outputs.plan.target.place()
    for name in (name for name, fitting in pairing.undecided.items() if not fitting):
        remedy = _hint(name, outputs, None, _NEAR) or (
            " Pair it under `names`, or list under the target's `outputs` those that it gives."
        )
        return MisfitError(
            f"no output of the target is named or shaped like {port_of(name, golden[name])}. "
            f"Its outputs: {ports_text(outputs.ports)}.{remedy}",
            place,
        )
    return MisfitError(
        f"{_ambiguity('output', pairing)} "
        + _suggestion(
            _nearest_names(pairing, outputs), outputs.plan, next(iter(pairing.undecided))
        ),
        place,
    )


def undecided_inputs(pairing: Pairing, golden: Golden, engine: Engine, plan: Plan) -> MisfitError:
    ports = {port.name: port for port in engine.inputs or ()}
    for name in (name for name, fitting in pairing.undecided.items() if not fitting):
        offered = ports_text(port_of(*pair) for pair in golden.inputs.items())
        return MisfitError(
            f"the target takes {ports[name]}, and the golden has no other input of that name or "
            f"shape. Its inputs: {offered}. Convert the model for those, or change the entry's.",
            plan.target.place(),
        )
    trials: list[tuple[float, dict[str, str]]] = []
    for choice in itertools.islice(_choices(list(pairing.undecided.items())), _MOST_RUNS):
        tried = Pairing({**pairing.pairs, **{name: ports[port] for name, port in choice.items()}})
        with contextlib.suppress(PersistorError):  # A wrong input may well be refused.
            outputs = outputs_of(golden, run_target(golden, tried, engine, plan), engine, plan)
            found = outputs.pairing()
            trials.append((_total_distance(outputs), choice | _nearest_names(found, outputs)))
    trials.sort(key=lambda trial: trial[0])
    best, second = [*(total for total, _ in trials), math.inf, math.inf][:2]
    names = trials[0][1] if best <= _NEAR and best < second else {}
    example = next(iter(pairing.undecided.values()))[0]
    return MisfitError(
        f"{_ambiguity('input', pairing)} {_suggestion(names, plan, example)}", plan.target.place()
    )


def _ambiguity(role: str, pairing: Pairing) -> str:
    fits = (
        f"'{name}' could be {' or '.join(others)}" for name, others in pairing.undecided.items()
    )
    return f"it is ambiguous which {role} is which: {listed(fits, 4)}."


def _suggestion(names: Mapping[str, str], plan: Plan, example: str) -> str:
    if not names:
        return (
            f"The values suggest nothing. Give the target `names: {{{flow(example)}: ITS_NAME}}`."
        )
    where = "to the target" if plan.target.place() else "to a target in the manifest"
    everything = flow({**plan.target.names, **names})
    return f"The values suggest this; if it is right, add it {where}:\nnames: {everything}"


def _choices(open_ports: Sequence[tuple[str, Sequence[str]]]) -> Iterator[dict[str, str]]:
    """Each way to give every port an input of its own, as `names` would say it."""
    if not open_ports:
        yield {}
        return
    (port, names), *rest = open_ports
    for name in names:
        for choice in _choices([(p, [n for n in others if n != name]) for p, others in rest]):
            yield {name: port, **choice}


def _distance_to(name: str, port: Port, outputs: Outputs) -> float:
    return distance(outputs.golden.outputs[name], outputs.adapted(name, port).values)


def _total_distance(outputs: Outputs) -> float:
    """Of the output that is furthest from anything that the target gave."""
    return max(
        min((_distance_to(name, port, outputs) for port in outputs.ports), default=math.inf)
        for name in outputs.golden.outputs
    )


def _nearest_names(pairing: Pairing, outputs: Outputs) -> dict[str, str]:
    """For the open outputs, the nearest pairs first. Empty unless each finds a near one."""
    ranked = sorted(
        (_distance_to(name, port, outputs), name, port.name)
        for name, fitting in pairing.undecided.items()
        for port in outputs.ports
        if port.name in fitting
    )
    names: dict[str, str] = {}
    for apart, name, port in ranked:
        if apart <= _NEAR and name not in names and port not in names.values():
            names[name] = port
    return {n: names[n] for n in pairing.undecided} if len(names) == len(pairing.undecided) else {}


def _hint(name: str, outputs: Outputs, paired: Port | None, most: float) -> str:
    expected = outputs.golden.outputs[name]
    found = [
        (distance(expected, values.transpose(axes)), axes != tuple(sorted(axes)), port.name, axes)
        for port in outputs.ports
        for values in [outputs.adapted(name, port).values]
        for axes in _orders(values.shape, expected.shape)
        if port != paired or axes != tuple(sorted(axes))
    ]
    if not found or not min(found)[0] < most or np.all(expected == expected.flat[:1]):
        return ""
    apart, is_transposed, port_name, axes = min(found)
    verb = "match" if apart <= _MATCH else "nearly match"
    is_renamed = paired is not None and port_name != paired.name
    keys = [f"names: {flow({name: port_name})}"] if is_renamed else []
    how = f", transposed by {list(axes)}" if is_transposed else ""
    if is_transposed and (layout := _layout_for(axes)):
        keys.append(f"layout: {flow({name: layout}) if _is_cube(expected) else layout}")
    remedy = f" If that is meant, give the target `{'` and `'.join(keys)}`." if keys else ""
    return f" Its values {verb} the target's '{port_name}'{how}.{remedy}"


def _orders(given: tuple[int, ...], wanted: tuple[int, ...]) -> list[tuple[int, ...]]:
    """Each order of the axes that gives the wanted shape."""
    axes = range(len(given))
    orders = itertools.permutations(axes) if len(given) <= _MOST_AXES else [tuple(axes)]
    return [order for order in orders if tuple(given[axis] for axis in order) == wanted]


def _layout_for(axes: tuple[int, ...]) -> str | None:
    rank = len(axes)
    layouts = {(0, rank - 1, *range(1, rank - 1)): CHANNELS_LAST}
    return (layouts | {(0, *range(2, rank), 1): CHANNELS_FIRST}).get(axes) if rank > 2 else None


def _is_cube(values: np.ndarray) -> bool:
    """Its shape cannot tell whether it was moved, so the layout has to name it."""
    return len(set(values.shape[1:])) == 1
