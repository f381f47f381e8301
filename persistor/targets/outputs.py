"""Pairs what a target returned with a golden's outputs, and adapts its shapes and dtypes."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from persistor.results import Cause
from persistor.runtimes.interface import Port, cast_if_safe
from persistor.targets import pairing
from persistor.targets.causes import AdaptationKind
from persistor.targets.pairing import ChannelMove, Pairing, ShapeFit, pair_by_name, pair_by_shape
from persistor.targets.plan import CHANNELS_FIRST, GoldenTensors, TargetPlan
from persistor.tensors import Arrays, dtype_name, is_float

# Turning scores into a mask, or the reverse, costs more than any `pairing_cost`.
_MASK_COST = 4


@dataclass(frozen=True)
class TargetRun:
    """What a target returned for one run of a golden."""

    golden: GoldenTensors
    plan: TargetPlan
    arrays: Arrays
    """The outputs, unchanged and under the target's own names."""
    ports: Sequence[Port]
    """A description of each of `arrays`, with the shape and dtype that it had in this run."""
    own_state: Collection[str]
    """The outputs that are state which the golden does not have as an output."""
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
        # If an output is absent, the one that fits by shape may only be standing in for it.
        ports = [p for p in self.ports if p.name not in self.own_state] if self.is_complete else []
        own = {name: port for name, port in named.items() if name in compared}
        ports = [port for port in ports if port in own.values() or port not in named.values()]
        own = pairing.without_misfits(own, ports, self._cost, plan)
        free = [port for port in ports if port not in own.values()]
        forced, left = pair_by_shape([n for n in compared if n not in own], free, self._cost)
        undecided = {
            name: tuple(port.name for port in fitting)
            for name, fitting in left.items()
            # A target may keep its state inside, but some output must be compared.
            if fitting or name not in plan.state.values() or not (own or forced)
        }
        return Pairing(own | forced, forced, undecided)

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
