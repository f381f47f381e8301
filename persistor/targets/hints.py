"""Finds faults in a target's interface, by trying other ways to feed the target and to read it.

Hints never change a result's status.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from persistor.errors import PersistorError, listed
from persistor.results import Cause
from persistor.runtimes.interface import Port, Session
from persistor.targets.causes import AmbiguousPairing, FaultKind, NoFittingOutput, SimilarOutput
from persistor.targets.faults import LEAST_SNR, explains, snr_of
from persistor.targets.feeding import pair_inputs, run_target
from persistor.targets.outputs import TargetRun
from persistor.targets.pairing import ChannelMove, Pairing, other_layout
from persistor.targets.plan import (
    CHANNELS_FIRST,
    CHANNELS_LAST,
    GoldenTensors,
    TargetError,
    TargetPlan,
)
from persistor.tensors import Arrays, is_float

_SNR_OF_A_MATCH = 60
_MOST_RUNS = 120
_MOST_AXES = 5
_IMAGENET_MEAN, _IMAGENET_STD = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
# The usual ways to preprocess a picture, narrowest first, as the values of black and of white.
_RANGES: dict[str, tuple[float | np.ndarray, float | np.ndarray]] = {
    "0..1": (0, 1),
    "-1..1": (-1, 1),
    "ImageNet's mean and std": (
        -_IMAGENET_MEAN / _IMAGENET_STD,
        (1 - _IMAGENET_MEAN) / _IMAGENET_STD,
    ),
    "0..255": (0, 255),
    "-128..127": (-128, 127),
}

_Change = Callable[[Arrays], Arrays]


def input_fault(
    cases: Sequence[Sequence[GoldenTensors]], session: Session, plan: TargetPlan
) -> Cause | None:
    """Returns how the inputs of `cases` must change for the target to give the golden outputs."""
    inputs = pair_inputs(cases[0][0], session, plan)

    def snr_with(change: _Change) -> float:
        pairs: dict[str, list[tuple[np.ndarray, np.ndarray]]] = {}
        with contextlib.suppress(PersistorError):  # The target may well reject a changed input.
            for runs in cases:
                fed = [replace(r, inputs=change(r.feedable), intermediates={}) for r in runs]
                for run in run_target(fed, inputs, session, plan):
                    for name, port in run.pair_outputs().pairs.items():
                        pair = run.golden.outputs[name], run.adapted(name, port)[0]
                        if pair[0].shape == pair[1].shape and plan.tolerance_for(name).reads_values:
                            pairs.setdefault(name, []).append(pair)
        return min(map(snr_of, pairs.values()), default=-math.inf)

    if (before := snr_with(lambda arrays: arrays)) > _SNR_OF_A_MATCH:
        return None
    first = {name: cases[0][0].feedable[name] for name in inputs.pairs if name not in plan.state}
    changes = itertools.islice(_input_changes(first), _MOST_RUNS)
    tried = [(snr_with(change), fault) for fault, change in changes]
    after, fault = max(tried, key=lambda item: item[0], default=(-math.inf, None))
    return fault if explains(before, after) else None


def _input_changes(inputs: Arrays) -> Iterator[tuple[Cause, _Change]]:
    """Yields each common mistake in an interface, with the change of inputs that undoes it."""

    def changing(name: str, *steps: Callable[[np.ndarray], np.ndarray]) -> _Change:
        def change(arrays: Arrays) -> Arrays:
            values = move.apply(arrays[name])
            for step in steps:
                values = step(values)
            return {**arrays, name: move.undo(values).astype(arrays[name].dtype)}

        is_first = inputs[name].ndim > 3 and other_layout(inputs[name]) is ChannelMove.LAST
        move = ChannelMove.LAST if is_first else ChannelMove.NONE
        return change

    def exchanging(one: str, other: str) -> _Change:
        return lambda arrays: {**arrays, one: arrays[other], other: arrays[one]}

    for (one, values), (other, others) in itertools.combinations(inputs.items(), 2):
        if (values.shape, values.dtype) == (others.shape, others.dtype):
            yield FaultKind.INPUTS_EXCHANGED.of(one, other), exchanging(one, other)
    for name, values in inputs.items():
        is_colour = values.ndim > 2 and 3 in (values.shape[1], values.shape[-1])
        if is_colour:
            yield FaultKind.RED_AND_BLUE.of(name), changing(name, _reverse_colours)
        for old, new, rescale in _other_ranges(values, is_colour):
            yield FaultKind.OTHER_RANGE.of(name, old, new), changing(name, rescale)
            if is_colour:
                both = changing(name, rescale, _reverse_colours)
                yield FaultKind.OTHER_RANGE_AND_COLOURS.of(name, old, new), both


def _reverse_colours(values: np.ndarray) -> np.ndarray:
    return values[..., ::-1]


def _other_ranges(
    values: np.ndarray, is_colour: bool
) -> Iterator[tuple[str, str, Callable[[np.ndarray], np.ndarray]]]:
    """Yields (the usual range that `values` are in, another range, the map from one to other)."""

    def rescaling(old: str, new: str) -> Callable[[np.ndarray], np.ndarray]:
        (low, high), (new_low, new_high) = _RANGES[old], _RANGES[new]
        return lambda values: (values - low) / (high - low) * (new_high - new_low) + new_low

    if not (is_float(values.dtype) and values.size):
        return
    has_colours_last = is_colour and values.shape[-1] == 3 != values.shape[1]
    ranges = {
        name: ends for name, ends in _RANGES.items() if has_colours_last or not np.ndim(ends[0])
    }
    for old, (low, high) in ranges.items():
        if np.min(low) - 0.01 <= values.min() and values.max() <= np.max(high) + 0.01:
            yield from ((old, new, rescaling(old, new)) for new in ranges if new != old)
            return


def hint_for_failure(name: str, paired: Port, run: TargetRun) -> SimilarOutput | None:
    return _similar_output(name, run, paired, _snr_to(name, paired, run))


def explain_unpaired_outputs(pairing: Pairing, run: TargetRun) -> Cause:
    for name in (name for name, fitting in pairing.undecided.items() if not fitting):
        golden = _as_text(name, run.golden.outputs[name])
        hint = _similar_output(name, run, None, -math.inf)
        return NoFittingOutput(golden, tuple(map(str, run.ports)), hint)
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
            "inputs, or change the entry's inputs. If the target's input is state, list that input "
            "under the target's key `state`."
        )
    tried: list[tuple[float, dict[str, str]]] = []
    for choice in itertools.islice(_choices(list(pairing.undecided.items())), _MOST_RUNS):
        inputs = Pairing({**pairing.pairs, **{name: ports[port] for name, port in choice.items()}})
        with contextlib.suppress(PersistorError):  # The target may well reject a wrong input.
            [run] = run_target([golden], inputs, session, plan)
            worst = min(
                max((_snr_to(name, port, run) for port in run.ports), default=-math.inf)
                for name in golden.outputs
            )
            tried.append((worst, choice | _nearest_names(run.pair_outputs(), run)))
    tried.sort(key=lambda item: -item[0])
    best, second = [*(snr for snr, _ in tried), -math.inf, -math.inf][:2]
    names = tried[0][1] if best >= LEAST_SNR and best > second else {}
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


def _snr_to(name: str, port: Port, run: TargetRun) -> float:
    return snr_of([(run.golden.outputs[name], run.adapted(name, port)[0])])


def _nearest_names(pairing: Pairing, run: TargetRun) -> dict[str, str]:
    """Suggests the closest target output for each unpaired golden output, or {} if any has none."""
    ranked = sorted(
        (-_snr_to(name, port, run), name, port.name)
        for name, fitting in pairing.undecided.items()
        for port in run.ports
        if port.name in fitting
    )
    names: dict[str, str] = {}
    for noise, name, port in ranked:
        if -noise >= LEAST_SNR and name not in names and port not in names.values():
            names[name] = port
    return {n: names[n] for n in pairing.undecided} if len(names) == len(pairing.undecided) else {}


def _similar_output(
    name: str, run: TargetRun, paired: Port | None, before: float
) -> SimilarOutput | None:
    """Finds the target output, perhaps transposed, that is far nearer to the golden `name`."""
    expected = run.golden.outputs[name]
    found = [
        (snr_of([(expected, values.transpose(axes))]), axes == tuple(sorted(axes)), port.name, axes)
        for port in run.ports
        for values in [run.adapted(name, port)[0]]
        for axes in _axis_orders(values.shape, expected.shape)
        if port != paired or axes != tuple(sorted(axes))
    ]
    if not found or not explains(before, max(found)[0]) or np.all(expected == expected.flat[:1]):
        return None
    snr, is_in_order, port_name, axes = max(found)
    keys: dict[str, object] = {}
    if paired is not None and port_name != paired.name:
        keys["names"] = {name: port_name}
    if not is_in_order and (layout := _layout_for(axes)):
        # If all sides are equal the shape cannot show the move, so `layout` must name the tensor.
        keys["layout"] = {name: layout} if len(set(expected.shape[1:])) == 1 else layout
    return SimilarOutput(port_name, snr > _SNR_OF_A_MATCH, None if is_in_order else axes, keys)


def _axis_orders(given: tuple[int, ...], wanted: tuple[int, ...]) -> list[tuple[int, ...]]:
    """Returns every permutation of axes that turns the shape `given` into `wanted`."""
    axes = range(len(given))
    orders = itertools.permutations(axes) if len(given) <= _MOST_AXES else [tuple(axes)]
    return [order for order in orders if tuple(given[axis] for axis in order) == wanted]


def _layout_for(axes: tuple[int, ...]) -> str | None:
    rank = len(axes)
    layouts = {(0, rank - 1, *range(1, rank - 1)): CHANNELS_LAST}
    return (layouts | {(0, *range(2, rank), 1): CHANNELS_FIRST}).get(axes) if rank > 2 else None
