"""Brings what a target gave into the names, shapes and dtypes of the golden's outputs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from persistor.targets import dtypes
from persistor.targets.dtypes import Adapted
from persistor.targets.engines.protocol import Engine
from persistor.targets.feeding import Run, has_images
from persistor.targets.golden import Golden
from persistor.targets.pairing import Pairing, pair_by_name, pair_by_shape
from persistor.targets.plan import Plan
from persistor.targets.ports import Port
from persistor.targets.shapes import CHANNELS_FIRST, Form, Move, moves_for, output_form
from persistor.tensors import is_float


@dataclass(frozen=True)
class Outputs:
    """One run's outputs, beside the golden that they are for."""

    golden: Golden
    run: Run
    ports: Sequence[Port]
    plan: Plan

    def pairing(self) -> Pairing:
        plan, compared = self.plan, self.golden.outputs
        others = [name for name in plan.left_out if name not in plan.naming.given]
        # An output that is left out still keeps its namesake from the others.
        named = pair_by_name([*compared, *others], self.ports, plan.naming, "output")
        taken = set(named.values())
        free = [port for port in self.ports if port not in taken]
        forced, left = pair_by_shape([n for n in compared if n not in named], free, self._cost)
        pairs = {name: port for name, port in (named | forced).items() if name in compared}
        return Pairing(pairs, forced, {n: [p.name for p in ports] for n, ports in left.items()})

    def adapted(self, name: str, port: Port) -> Adapted:
        """The port's values, as like the golden's `name` as the rules make them."""
        expected, values, phrases = self.golden.outputs[name], self.run.arrays[port.name], []
        if (axis := self._class_axis(name, port)) is not None:
            values, port = values.argmax(axis).astype(expected.dtype), Port(port.name)
            phrases = [f"its scores become a mask, by the best class along axis {axis}"]
        elif self._gives_labels(name, port):
            labels = values.reshape(*expected.shape[:-1], 1)
            values = (labels == np.arange(expected.shape[-1])).astype(expected.dtype)
            values[~values.any(axis=-1)] = np.nan  # A class that the golden lacks must not pass.
            phrases = ["its labels are held against the golden's best classes"]
        if form := self._form(name, values.shape):
            values = form.move.undo(values).reshape(expected.shape)
            phrases += form.phrases()
        typed = dtypes.as_output(values, port, expected.dtype)
        return Adapted(typed.values, (*phrases, *typed.phrases))

    def _cost(self, name: str, port: Port) -> int | None:
        if self._class_axis(name, port) is not None or self._gives_labels(name, port):
            return 4
        form = self._form(name, self.run.arrays[port.name].shape)
        unlike = dtypes.unlikeness(self.golden.outputs[name].dtype, port)
        return None if form is None or unlike is None else 2 * unlike + (form != Form())

    def _move(self, name: str) -> Move:
        layout = self.plan.layout_of(name)
        if layout == CHANNELS_FIRST:
            return Move.FIRST
        return Move.NONE if layout and self.run.move is Move.FIRST else self.run.move

    def _form(self, name: str, given: tuple[int, ...]) -> Form | None:
        expected, move = self.golden.outputs[name], self._move(name)
        moves = moves_for(expected, move, has_images(self.golden), name in self.plan.layouts)
        if self.plan.layout_of(name) and move is Move.NONE and expected.ndim > 2:
            moves.append(Move.LAST)
        return output_form(expected.shape, given, moves)

    def _gives_labels(self, name: str, port: Port) -> bool:
        """Whether `iou` is to judge the golden's class scores, and the target goes on to a mask."""
        expected, values = self.golden.outputs[name], self.run.arrays[port.name]
        tolerance = self.plan.tolerance_for(name)
        return (
            tolerance.compare == "iou"
            and tolerance.option("axis") in (None, -1, expected.ndim - 1)
            and is_float(expected.dtype)
            and expected.ndim > 3
            and expected.shape[-1] > 1
            and values.dtype.kind in "iu"
            and output_form(expected.shape[:-1], values.shape, [Move.NONE]) is not None
        )

    def _class_axis(self, name: str, port: Port) -> int | None:
        """Where the golden holds a mask of labels, and the target stops before the ArgMax."""
        expected, values = self.golden.outputs[name], self.run.arrays[port.name]
        is_mask = expected.ndim > 1 and expected.dtype.kind in "iu"
        if not is_mask or values.ndim < 3 or not (is_float(values.dtype) or port.quantisation):
            return None
        if self._form(name, values.shape):
            return None
        for axis in (1, -1) if self._move(name) is Move.FIRST else (-1, 1):
            rest = tuple(np.delete(values.shape, axis).tolist())
            if values.shape[axis] > 1 and output_form(expected.shape, rest, [Move.NONE]):
                return axis
        return None


def outputs_of(golden: Golden, run: Run, engine: Engine, plan: Plan) -> Outputs:
    """Each port has the shape and dtype that this run gave it."""
    declared = {port.name: port for port in engine.outputs}
    ports = [
        replace(declared.get(name, Port(name)), dtype=values.dtype, shape=values.shape)
        for name, values in run.arrays.items()
    ]
    return Outputs(golden, run, ports, plan)
