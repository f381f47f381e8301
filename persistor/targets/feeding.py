"""Feeds a golden's inputs to a target, in the shapes and dtypes that the target takes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from persistor.errors import InputError, ModelError
from persistor.targets import dtypes
from persistor.targets.engines.protocol import Engine
from persistor.targets.golden import Golden
from persistor.targets.pairing import Pairing, pair_by_name, pair_by_shape, pairing_phrases
from persistor.targets.plan import Plan
from persistor.targets.ports import MisfitError, Port
from persistor.targets.shapes import CHANNELS_FIRST, Form, Move, input_form, moves_for
from persistor.tensors import Arrays, shape_text


@dataclass(frozen=True)
class Run:
    """What a target gave, by its own names and as it gave it."""

    arrays: Arrays
    move: Move
    """The one that its inputs needed."""
    adaptations: Sequence[str]
    warnings: Sequence[str]


def pair_inputs(golden: Golden, engine: Engine, plan: Plan) -> Pairing:
    """Leaves open, under the names of the target's inputs, those that nothing decides."""
    offered = {**golden.inputs, **golden.intermediates}
    if engine.inputs is None:
        return Pairing({name: Port(plan.naming.own_name(name)) for name in offered})
    named = pair_by_name(offered, engine.inputs, plan.naming, "input")
    _refuse_two_for_one(named, plan)

    def cost(port: Port, name: str) -> int | None:
        form, unlike = _form(name, golden, port, plan), dtypes.unlikeness(offered[name].dtype, port)
        return None if form is None or unlike is None else 2 * unlike + (form != Form())

    unfed = [p for p in engine.inputs if p not in named.values() and not p.is_optional]
    spare = [name for name in golden.inputs if name not in named]
    forced, left = pair_by_shape(unfed, spare, cost)
    shaped = {name: port for port, name in forced.items()}
    return Pairing(named | shaped, shaped, {port.name: names for port, names in left.items()})


def run_target(golden: Golden, pairing: Pairing, engine: Engine, plan: Plan) -> Run:
    offered = {**golden.inputs, **golden.intermediates}
    feeds, forms, adaptations = {}, {}, []
    warnings: list[str] = []
    for name, port in pairing.pairs.items():
        if (form := _form(name, golden, port, plan)) is None:
            raise InputError(
                f"the target takes {port}, and the golden's '{name}' is "
                f"{shape_text(offered[name].shape)}. Convert it for that shape, or change the "
                "entry's inputs."
            )
        adapted = dtypes.as_input(name, offered[name], port)
        feeds[port], forms[port] = form.move.apply(adapted.values), form
        phrases = [*pairing_phrases(name, pairing, plan.naming), *form.phrases(), *adapted.phrases]
        if name in golden.intermediates:
            phrases.insert(0, "taken from the golden's intermediates")
        if phrases:
            adaptations.append(f"input '{name}': {'; '.join(phrases)}")
        warnings += adapted.warnings
    for name in (name for name in golden.inputs if name not in pairing.pairs):
        # A converter freezes a switch, and drops all that leads to the place where it starts.
        is_usual = offered[name].ndim == 0 or bool(golden.intermediates)
        unfed = f"input '{name}' is not fed: the target takes none like it"
        (adaptations if is_usual else warnings).append(unfed if is_usual else f"{unfed}.")
    if batch := next(filter(None, (form.batch for form in forms.values())), None):
        adaptations.append(f"the samples are run {batch} at a time, the target's fixed batch")
        arrays = _run_in_batches(feeds, forms, batch, engine)
    else:
        arrays = engine.run(_shaped(feeds, forms))
    moves = (form.move for form in forms.values() if form.move is not Move.NONE)
    return Run(arrays, next(moves, Move.NONE), adaptations, warnings)


def has_images(golden: Golden) -> bool:
    return any(v.ndim > 3 for v in (*golden.inputs.values(), *golden.intermediates.values()))


def _form(name: str, golden: Golden, port: Port, plan: Plan) -> Form | None:
    values, layout = {**golden.inputs, **golden.intermediates}[name], plan.layout_of(name)
    if layout == CHANNELS_FIRST:
        moves = moves_for(values, Move.FIRST, has_images(golden), name in plan.layouts)
    elif values.ndim < 3:
        moves = [Move.NONE]
    else:
        moves = [Move.NONE, Move.LAST] if layout else list(Move)
    return input_form(values.shape, port.shape, moves)


def _refuse_two_for_one(pairs: Mapping[str, Port], plan: Plan) -> None:
    fed: dict[str, str] = {}
    for name, port in pairs.items():
        if (first := fed.setdefault(port.name, name)) != name:
            raise MisfitError(
                f"'{first}' and '{name}' would both feed '{port.name}'. Name it once.",
                plan.target.place("names"),
            )


def _shaped(feeds: Mapping[Port, np.ndarray], forms: Mapping[Port, Form]) -> Arrays:
    shapes = {
        p: v.shape if forms[p].reshaped is None else forms[p].reshaped for p, v in feeds.items()
    }
    return {p.name: np.require(v.reshape(shapes[p]), requirements="C") for p, v in feeds.items()}


def _run_in_batches(
    feeds: Mapping[Port, np.ndarray], forms: Mapping[Port, Form], batch: int, engine: Engine
) -> Arrays:
    """The last batch is filled up with copies of the last sample, whose results are dropped."""
    counts = {len(values) for port, values in feeds.items() if forms[port].batch}
    if len(counts) > 1 or len({form.batch for form in forms.values() if form.batch}) > 1:
        shapes = ", ".join(f"{port} for {shape_text(v.shape)}" for port, v in feeds.items())
        raise InputError(f"the target's inputs do not share one batch: it takes {shapes}.")
    [count] = counts

    def is_split(port: Port) -> bool:
        is_free = not port.shape or port.shape[0] is None
        return bool(forms[port].batch) or (is_free and feeds[port].shape[:1] == (count,))

    runs = []
    for start in range(0, count, batch):
        rows = np.minimum(np.arange(start, start + batch), count - 1)
        part = {port: v[rows] if is_split(port) else v for port, v in feeds.items()}
        runs.append(engine.run(_shaped(part, forms)))
    return {name: _joined(name, [run[name] for run in runs], batch)[:count] for name in runs[0]}


def _joined(name: str, parts: Sequence[np.ndarray], batch: int) -> np.ndarray:
    if len({part.shape for part in parts}) > 1:
        raise ModelError(
            f"the shape of '{name}' differs between the samples, which the target takes "
            f"{batch} at a time. Make each sample a case of its own."
        )
    return np.concatenate(parts) if parts[0].shape[:1] == (batch,) else np.stack(parts)
