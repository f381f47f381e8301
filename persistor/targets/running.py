"""Runs a target on one golden's inputs, and adapts the tensors that go in and come out.

An adaptation may change a tensor's layout, shape or dtype, but it must never turn a wrong answer
into the right one. Each is recorded as a cause, so that the reports can list it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from persistor.errors import InputError, ModelError
from persistor.fixtures.layout import Role
from persistor.fixtures.stored import open_stored
from persistor.inputs.fitting import fit
from persistor.results import Cause
from persistor.runtimes.interface import Port, Session, cast_if_safe
from persistor.targets import pairing
from persistor.targets.causes import AdaptationKind, TensorAdapted
from persistor.targets.pairing import ChannelMove, Pairing, ShapeFit, pair_by_name, pair_by_shape
from persistor.targets.plan import TargetError, TargetPlan
from persistor.tensors import STRING, Arrays, TensorSpec, dtype_name, is_float, shape_text

CHANNELS_FIRST, CHANNELS_LAST = "channels_first", "channels_last"

# It is normal for a few input values to lie outside the range that the converter saw.
_MOST_CLIPPED = 0.1
# Turning scores into a mask, or the reverse, costs more than any `pairing_cost`.
_MASK_COST = 4


@dataclass(frozen=True)
class GoldenTensors:
    """The tensors of one golden: those fed to a target, and those compared with its outputs."""

    inputs: Arrays
    intermediates: Arrays
    """Inner tensors that the target takes as inputs, because it lacks the model's first layers."""
    outputs: Arrays

    @property
    def feedable(self) -> Arrays:
        return {**self.inputs, **self.intermediates}

    @property
    def has_images(self) -> bool:
        return any(values.ndim > 3 for values in self.feedable.values())


def read_golden(folder: Path, plan: TargetPlan, session: Session) -> GoldenTensors:
    """Reads the tensors that the target needs from the golden in `folder`, without the graph."""
    find_input = pairing.port_finder(session.inputs or ())

    def is_fed(name: str) -> bool:
        if session.inputs is None:
            return name in plan.inputs
        return name not in plan.left_out and find_input(plan.target_name(name)) is not None

    inputs, intermediates, outputs = {}, {}, dict[str, np.ndarray]()
    with open_stored(folder) as stored:
        for tensor in (tensor for tensor in stored.tensors() if tensor.is_recorded):
            name = tensor.names[0]
            if tensor.role is Role.INPUT:
                inputs[name] = tensor.read()
            elif name in plan.tolerances:
                outputs[name] = outputs[name] if name in outputs else tensor.read()
            elif tensor.role is Role.INTERMEDIATE and is_fed(name):
                intermediates[name] = tensor.read()
    others = {name: values for name, values in intermediates.items() if name not in inputs}
    return GoldenTensors(inputs, others, outputs)


def pair_inputs(golden: GoldenTensors, session: Session, plan: TargetPlan) -> Pairing:
    """Pairs the golden's inputs with the target's. `undecided` is keyed by the target's names."""
    feedable = golden.feedable
    if session.inputs is None:
        return Pairing({name: Port(plan.target_name(name)) for name in feedable})
    named, fed_by = pair_by_name(feedable, session.inputs, plan, "input"), dict[str, str]()
    for name, port in named.items():
        if (first := fed_by.setdefault(port.name, name)) != name:
            raise TargetError(
                f"the golden's tensors '{first}' and '{name}' would both feed '{port.name}', "
                "which takes only one. In the target's key `names`, give each tensor a different "
                "input of the target.",
                plan.target.place("names"),
            )

    def cost(port: Port, name: str) -> int | None:
        return pairing.pairing_cost(
            feedable[name].dtype, port, _input_fit(name, golden, port, plan)
        )

    unfed = [port for port in session.inputs if port.name not in fed_by and not port.is_optional]
    forced, left = pair_by_shape(unfed, [n for n in golden.inputs if n not in named], cost)
    shaped = {name: port for port, name in forced.items()}
    return Pairing(named | shaped, shaped, {p.name: tuple(names) for p, names in left.items()})


def _input_fit(name: str, golden: GoldenTensors, port: Port, plan: TargetPlan) -> ShapeFit | None:
    values, layout = golden.feedable[name], plan.layout_of(name)
    if layout == CHANNELS_FIRST:
        moves = ChannelMove.FIRST.candidates(values, golden.has_images, name in plan.layouts)
    elif values.ndim < 3:
        moves = [ChannelMove.NONE]
    else:
        moves = [ChannelMove.NONE, ChannelMove.LAST] if layout else list(ChannelMove)
    return pairing.fit_input(values.shape, port.shape, moves)


def run_target(
    golden: GoldenTensors, inputs: Pairing, session: Session, plan: TargetPlan
) -> "TargetRun":
    feeds, fits = {}, {}
    adaptations: list[Cause] = []
    warnings: list[Cause] = []
    for name, port in inputs.pairs.items():
        values = golden.feedable[name]
        if (shape_fit := _input_fit(name, golden, port, plan)) is None:
            raise InputError(
                f"the target takes {port}, and the golden's '{name}' is {shape_text(values.shape)}."
                " Convert the model for that shape, or change the entry's inputs."
            )
        steps = [*inputs.steps(name, plan), *shape_fit.steps()]
        if name in golden.intermediates:
            steps.insert(0, AdaptationKind.FROM_INTERMEDIATE.of())
        values = _in_input_dtype(name, values, port, steps, warnings)
        feeds[port], fits[port] = shape_fit.move.apply(values), shape_fit
        if steps:
            adaptations.append(TensorAdapted(name, True, tuple(steps)))
    for name in (name for name in golden.inputs if name not in inputs.pairs):
        # Converters freeze scalar switches, and drop the inputs before the layer they start at.
        is_usual = golden.inputs[name].ndim == 0 or bool(golden.intermediates)
        (adaptations if is_usual else warnings).append(AdaptationKind.NOT_FED.of(name))
    if batch := next(filter(None, (shape_fit.batch for shape_fit in fits.values())), None):
        adaptations.append(AdaptationKind.BATCHES.of(batch))
        arrays = _run_in_batches(feeds, fits, batch, session)
    else:
        arrays = _run_once(feeds, fits, session)
    declared = {port.name: port for port in session.outputs}
    ports = [
        replace(declared.get(name, Port(name)), dtype=values.dtype, shape=values.shape)
        for name, values in arrays.items()
    ]
    moves = (f.move for f in fits.values() if f.move is not ChannelMove.NONE)
    move, is_complete = next(moves, ChannelMove.NONE), declared.keys() <= arrays.keys()
    return TargetRun(golden, plan, arrays, ports, is_complete, move, adaptations, warnings)


def _in_input_dtype(
    name: str, values: np.ndarray, port: Port, steps: list[Cause], warnings: list[Cause]
) -> np.ndarray:
    """Casts or quantises `values` for `port`, and notes that in `steps` and `warnings`.

    Raises InputError if a cast would change a value.
    """
    dtype, quantisation = port.dtype, port.quantisation
    if dtype is None or values.dtype == dtype:
        if quantisation:
            steps.append(AdaptationKind.ALREADY_QUANTISED.of(quantisation))
        return values
    if not quantisation or values.dtype == STRING:
        steps.append(AdaptationKind.CAST.of(dtype_name(values.dtype), dtype_name(dtype)))
        return fit(values, TensorSpec(port.name, dtype, None))
    steps.append(AdaptationKind.QUANTISED.of(dtype_name(dtype), quantisation))
    levels, limits = quantisation.levels(values), np.iinfo(dtype)
    # The end of a range, such as 1.0 for -1..1, often lies one level outside.
    if clipped := np.count_nonzero((levels < limits.min - 1) | (levels > limits.max + 1)):
        ends = [
            (end - quantisation.zero_point) * quantisation.scale for end in (limits.min, limits.max)
        ]
        steps.append(AdaptationKind.CLIPPED.of(*ends))
        if clipped > _MOST_CLIPPED * values.size:
            warnings.append(AdaptationKind.MUCH_CLIPPED.of(*ends, name, _MOST_CLIPPED))
    return np.asarray(np.clip(levels, limits.min, limits.max), dtype)


def _run_once(
    feeds: Mapping[Port, np.ndarray], fits: Mapping[Port, ShapeFit], session: Session
) -> Arrays:
    shaped = {}
    for port, values in feeds.items():
        shape = values.shape if (reshaped := fits[port].reshaped) is None else reshaped
        shaped[port.name] = np.require(values.reshape(shape), requirements="C")
    session.reset()  # The golden was made without any state from other samples or cases.
    return session.run(shaped)


def _run_in_batches(
    feeds: Mapping[Port, np.ndarray], fits: Mapping[Port, ShapeFit], batch: int, session: Session
) -> Arrays:
    """Runs `batch` samples at a time and joins the outputs. Pads with the last sample."""
    sizes = {(len(values), fits[port].batch) for port, values in feeds.items() if fits[port].batch}
    if len(sizes) > 1:
        shapes = ", ".join(f"{port} for {shape_text(v.shape)}" for port, v in feeds.items())
        raise InputError(
            f"the target's inputs do not share one batch size: it takes {shapes}. "
            "Convert the model with the same batch size for every input."
        )
    [(count, _)] = sizes

    def is_split(port: Port) -> bool:
        has_free_batch = not port.shape or port.shape[0] is None
        return bool(fits[port].batch) or (has_free_batch and feeds[port].shape[:1] == (count,))

    runs = []
    for start in range(0, count, batch):
        rows = np.minimum(np.arange(start, start + batch), count - 1)
        part = {port: v[rows] if is_split(port) else v for port, v in feeds.items()}
        runs.append(_run_once(part, fits, session))
    joined = {}
    for name in runs[0]:
        parts = [run[name] for run in runs if name in run]
        if len(parts) < len(runs) or len({(part.shape, part.dtype) for part in parts}) > 1:
            raise ModelError(
                f"the shape or dtype of '{name}' differs between the samples, which the target "
                f"takes {batch} at a time. In the manifest, make each sample a case of its own."
            )
        join = np.concatenate if parts[0].shape[:1] == (batch,) else np.stack
        joined[name] = join(parts)[:count]
    return joined


@dataclass(frozen=True)
class TargetRun:
    """What a target returned for one golden."""

    golden: GoldenTensors
    plan: TargetPlan
    arrays: Arrays
    """The outputs, unchanged and under the target's own names."""
    ports: Sequence[Port]
    """A description of each of `arrays`, with the shape and dtype that it had in this run."""
    is_complete: bool
    """Whether the target returned every output that it declares."""
    input_move: ChannelMove
    adaptations: Sequence[Cause]
    warnings: Sequence[Cause]

    def pair_outputs(self) -> Pairing:
        plan, compared = self.plan, self.golden.outputs
        # An output that is not compared still keeps the port of its name from the others.
        others = [name for name in plan.left_out if name not in plan.names]
        named = pair_by_name([*compared, *others], self.ports, plan, "output")
        taken = set(named.values())
        # If an output is absent, the one that fits by shape may only be standing in for it.
        free = [port for port in self.ports if port not in taken] if self.is_complete else []
        forced, left = pair_by_shape([n for n in compared if n not in named], free, self._cost)
        pairs = {name: port for name, port in (named | forced).items() if name in compared}
        return Pairing(pairs, forced, {n: tuple(p.name for p in fit) for n, fit in left.items()})

    def adapted(self, name: str, port: Port) -> tuple[np.ndarray, list[Cause]]:
        """Returns (the output `port` adapted to the golden output `name`, the steps taken)."""
        expected, values = self.golden.outputs[name], self.arrays[port.name]
        steps: list[Cause] = []
        if (axis := self._class_axis(name, port)) is not None:
            # The argmax of NaN would be a class that could pass, so those pixels stay NaN.
            labels, has_nan = values.argmax(axis), (values != values).any(axis)
            values = np.where(has_nan, np.nan, labels) if has_nan.any() else labels
            cast = cast_if_safe(values, expected.dtype)
            values, port = values if cast is None else cast, Port(port.name)
            steps.append(AdaptationKind.SCORES_TO_MASK.of(axis))
        elif self._gives_labels(name, port):
            labels = values.reshape(*expected.shape[:-1], 1)
            values = (labels == np.arange(expected.shape[-1])).astype(expected.dtype)
            values[~values.any(axis=-1)] = np.nan  # A class that the golden lacks must not pass.
            steps.append(AdaptationKind.MASK_TO_SCORES.of())
        if shape_fit := self._fit(name, values.shape):
            values = shape_fit.move.undo(values).reshape(expected.shape)
            steps += shape_fit.steps()
        return _in_golden_dtype(values, port, expected.dtype, steps), steps

    def _cost(self, name: str, port: Port) -> int | None:
        if self._class_axis(name, port) is not None or self._gives_labels(name, port):
            return _MASK_COST
        shape_fit = self._fit(name, self.arrays[port.name].shape)
        return pairing.pairing_cost(self.golden.outputs[name].dtype, port, shape_fit)

    def _move(self, name: str) -> ChannelMove:
        """Returns the channel move for an output: that of the inputs, unless `layout` is set."""
        layout = self.plan.layout_of(name)
        if layout == CHANNELS_FIRST:
            return ChannelMove.FIRST
        is_overruled = layout and self.input_move is ChannelMove.FIRST
        return ChannelMove.NONE if is_overruled else self.input_move

    def _fit(self, name: str, given: tuple[int, ...]) -> ShapeFit | None:
        expected, move = self.golden.outputs[name], self._move(name)
        moves = move.candidates(expected, self.golden.has_images, name in self.plan.layouts)
        if self.plan.layout_of(name) and move is ChannelMove.NONE and expected.ndim > 2:
            moves.append(ChannelMove.LAST)
        return pairing.fit_output(expected.shape, given, moves)

    def _gives_labels(self, name: str, port: Port) -> bool:
        """Returns whether the golden has class scores under `iou`, but `port` has labels."""
        expected, values = self.golden.outputs[name], self.arrays[port.name]
        tolerance = self.plan.tolerance_for(name)
        return (
            tolerance.compare == "iou"
            and tolerance.option("axis") in (None, -1, expected.ndim - 1)
            and is_float(expected.dtype)
            and expected.ndim > 3
            and expected.shape[-1] > 1
            and values.dtype.kind in "iu"
            and pairing.fit_output(expected.shape[:-1], values.shape) is not None
        )

    def _class_axis(self, name: str, port: Port) -> int | None:
        """Returns the class axis if `port` has scores and the golden has labels, or else None."""
        expected, values = self.golden.outputs[name], self.arrays[port.name]
        is_mask = expected.ndim > 1 and expected.dtype.kind in "iu"
        may_be_scores = values.ndim > 2 and (is_float(values.dtype) or port.quantisation)
        if not (is_mask and may_be_scores) or self._fit(name, values.shape):
            return None
        for axis in (1, -1) if self._move(name) is ChannelMove.FIRST else (-1, 1):
            rest = tuple(np.delete(values.shape, axis).tolist())
            if values.shape[axis] > 1 and pairing.fit_output(expected.shape, rest):
                return axis
        return None


def _in_golden_dtype(
    values: np.ndarray, port: Port, golden: np.dtype, steps: list[Cause]
) -> np.ndarray:
    """Converts `values` to the dtype `golden` if that is safe, and notes that in `steps`."""
    if values.dtype == golden:
        return values
    if (quantisation := port.quantisation) and is_float(golden):
        steps.append(AdaptationKind.DEQUANTISED.of(dtype_name(values.dtype), quantisation))
        real = (values.astype(np.float64) - quantisation.zero_point) * quantisation.scale
        return real if (cast := cast_if_safe(real, golden)) is None else cast
    is_same_family = pairing.dtype_family(values.dtype) == pairing.dtype_family(golden)
    if not is_same_family or (cast := cast_if_safe(values, golden)) is None:
        return values
    steps.append(AdaptationKind.CAST.of(dtype_name(values.dtype), dtype_name(golden)))
    return cast
