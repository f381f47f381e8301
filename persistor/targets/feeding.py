"""Feeds a golden's runs to a target: adapts the inputs, splits the batch and carries the state.

An adaptation may change a tensor's layout, shape or dtype, but it must never turn a wrong answer
into the right one. Each is recorded as a cause, so that the reports can list it.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from persistor.errors import InputError, ModelError, did_you_mean, listed
from persistor.inputs.fitting import fit
from persistor.results import Cause
from persistor.runtimes.interface import Port, Session
from persistor.targets import pairing
from persistor.targets.causes import AdaptationKind, TensorAdapted
from persistor.targets.outputs import TargetRun
from persistor.targets.pairing import ChannelMove, Pairing, ShapeFit, pair_by_name, pair_by_shape
from persistor.targets.plan import CHANNELS_FIRST, GoldenTensors, TargetError, TargetPlan
from persistor.tensors import STRING, Arrays, TensorSpec, dtype_name, shape_text

# It is normal for a few input values to lie outside the range that the converter saw.
_MOST_CLIPPED = 0.1
# One call on more input values than this may need gigabytes, so it is split into small batches.
_MOST_VALUES_AT_ONCE, _SMALL_BATCH = 2**21, 8


def pair_inputs(golden: GoldenTensors, session: Session, plan: TargetPlan) -> Pairing:
    """Pairs the golden's inputs with the target's. `undecided` is keyed by the target's names."""
    feedable = golden.feedable
    if session.inputs is None:
        return Pairing({name: Port(plan.target_name(name)) for name in feedable})

    def cost(port: Port, name: str) -> int | None:
        shape_fit = _input_fit(name, golden, port, plan)
        return pairing.pairing_cost(feedable[name].dtype, port, shape_fit)

    named, fed_by = pair_by_name(feedable, session.inputs, plan, "input"), dict[str, str]()
    for name, port in named.items():
        if (first := fed_by.setdefault(port.name, name)) != name:
            raise TargetError(
                f"the golden's tensors '{first}' and '{name}' would both feed '{port.name}', "
                "which takes only one. In the target's key `names`, give each tensor a different "
                "input of the target.",
                plan.target.place("names"),
            )
    state = [port for port, _ in _own_state(session, plan)]
    # The target's state is paired by shape only with state that the golden has as an input.
    ports = [p for p in session.inputs if not p.is_optional and (plan.state or p not in state)]
    named = pairing.without_misfits(named, ports, lambda name, port: cost(port, name), plan)
    unfed = [port for port in ports if port not in named.values()]
    forced, left = pair_by_shape(unfed, [n for n in golden.inputs if n not in named], cost)
    shaped = {name: port for port, name in forced.items()}
    undecided = {p.name: tuple(names) for p, names in left.items() if names or p not in state}
    return Pairing(named | shaped, shaped, undecided)


def check_all_fed(golden: GoldenTensors, inputs: Pairing, plan: TargetPlan) -> None:
    """Raises TargetError if the target lacks an input of the model for no known reason."""
    lost = [
        name
        for name, values in golden.inputs.items()
        if name not in inputs.pairs and name not in plan.state and name not in plan.without
        if values.ndim or values.dtype != np.bool_  # Converters freeze switches such as `training`.
    ]
    # A target that starts at an intermediate lacks the input that the intermediate was made from.
    if len(lost) > len(golden.intermediates):
        raise TargetError(
            f"the target does not take every input of the model. It has no input for "
            f"{listed(lost)}. Convert the model with all its inputs. If an input is left out on "
            "purpose, list that input under the target's key `without`.",
            plan.target.place(),
        )


def _input_fit(name: str, golden: GoldenTensors, port: Port, plan: TargetPlan) -> ShapeFit | None:
    values, layout = golden.feedable[name], plan.layout_of(name)
    if layout == CHANNELS_FIRST:
        moves = ChannelMove.FIRST.candidates(values, golden.has_images, name in plan.layouts)
    elif values.ndim < 3:
        moves = [ChannelMove.NONE]
    else:
        moves = [ChannelMove.NONE, ChannelMove.LAST if layout else pairing.other_layout(values)]
    return pairing.fit_input(values.shape, port.shape, moves)


@dataclass
class _TargetFeeds:
    """The inputs of one run, in the target's layouts and dtypes but in the golden's batch size."""

    arrays: dict[Port, np.ndarray] = field(default_factory=dict)
    fits: dict[Port, ShapeFit] = field(default_factory=dict)
    adaptations: list[Cause] = field(default_factory=list)
    warnings: list[Cause] = field(default_factory=list)

    def batching(self) -> tuple[int, int] | None:
        """Returns (samples, the target's fixed batch size), or None if one call takes them all."""
        sizes = {(len(v), size) for p, v in self.arrays.items() if (size := self.fits[p].batch)}
        if len(sizes) > 1:
            shapes = ", ".join(f"{p} for {shape_text(v.shape)}" for p, v in self.arrays.items())
            raise InputError(
                f"the target's inputs do not share one batch size: it takes {shapes}. "
                "Convert the model with the same batch size for every input."
            )
        return next(iter(sizes), None)

    def batches(self) -> Iterator[dict[str, np.ndarray]]:
        """Yields the feeds of each call. The last batch is padded with the last sample."""
        count, size = self.batching() or (0, 0)
        split = {
            port
            for port, values in self.arrays.items()
            if self.fits[port].batch
            or (size and (port.shape or (None,))[0] is None and values.shape[:1] == (count,))
        }
        parts = [(p.name, v, p in split, self.fits[p].reshaped) for p, v in self.arrays.items()]
        for start in range(0, count, size) if size else [0]:
            rows = np.minimum(np.arange(start, start + size), count - 1)
            batch = {}
            for name, values, is_split, shape in parts:
                part = values[rows] if is_split else values
                batch[name] = np.asarray(part if shape is None else part.reshape(shape), order="C")
            yield batch


def _adapt_inputs(golden: GoldenTensors, inputs: Pairing, plan: TargetPlan) -> _TargetFeeds:
    feeds, feedable = _TargetFeeds(), golden.feedable
    for name, port in inputs.pairs.items():
        if (values := feedable.get(name)) is None:
            continue  # A later run need not store its state.
        if (shape_fit := _input_fit(name, golden, port, plan)) is None:
            raise InputError(
                f"the target takes {port}, and the golden's '{name}' is {shape_text(values.shape)}."
                " Convert the model for that shape, or change the entry's inputs."
            )
        steps = [*inputs.steps(name, plan), *shape_fit.steps()]
        if name in golden.intermediates:
            steps.insert(0, AdaptationKind.FROM_INTERMEDIATE.of())
        values = _in_input_dtype(name, values, port, steps, feeds.warnings)
        feeds.arrays[port], feeds.fits[port] = shape_fit.move.apply(values), shape_fit
        if steps:
            feeds.adaptations.append(TensorAdapted(name, True, tuple(steps)))
    unfed = (name for name in golden.inputs if name not in inputs.pairs)
    feeds.adaptations += map(AdaptationKind.NOT_FED.of, unfed)
    if batching := feeds.batching():
        feeds.adaptations.append(AdaptationKind.BATCHES.of(batching[1]))
    return feeds


def _split_if_large(feeds: _TargetFeeds, count: int, session: Session) -> None:
    """Makes `feeds` run in small batches, if the target treats its `count` samples separately.

    The first axis may also be time. So two overlapping batches must agree where they overlap.
    """
    batched = {port: values for port, values in feeds.arrays.items() if values.ndim}
    is_free = all(port.shape and port.shape[0] is None for port in batched)
    is_large = sum(values.size for values in batched.values()) > _MOST_VALUES_AT_ONCE
    if not (is_free and is_large and count > 4 * _SMALL_BATCH):
        return

    def run_from(start: int) -> Arrays:
        session.reset()
        rows = {port: values[start:][:_SMALL_BATCH].copy() for port, values in batched.items()}
        return session.run({port.name: v for port, v in (feeds.arrays | rows).items()})

    half = _SMALL_BATCH // 2
    one, other = run_from(0), run_from(half)
    if all(
        values.shape[:1] == (_SMALL_BATCH,) and np.array_equal(values[half:], other[name][:half])
        for name, values in one.items()
    ):
        feeds.fits |= {port: replace(feeds.fits[port], batch=_SMALL_BATCH) for port in batched}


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


def _own_state(session: Session, plan: TargetPlan) -> list[tuple[Port, Port]]:
    """Returns (input, output) for each item under the target's key `state`."""

    def find(name: str, ports: Sequence[Port] | None, role: str, key: str) -> Port:
        if not ports:
            return Port(name)  # A function declares no ports.
        if port := pairing.port_finder(ports)(name):
            return port
        raise TargetError(
            f"`state` names '{name}', but the target has no such {role}."
            f"{did_you_mean(name, (port.name for port in ports))} "
            f"Use one of the target's {role}s: {listed(map(str, ports))}.",
            plan.target.place("state", key),
        )

    return [
        (find(fed, session.inputs, "input", fed), find(given, session.outputs, "output", fed))
        for fed, given in plan.target.state.items()
    ]


def _state_ports(inputs: Pairing, session: Session, plan: TargetPlan) -> dict[Port, Port]:
    """Maps each state input of the target to the output that feeds it in the next run."""
    state = dict(_own_state(session, plan))
    declared, named = session.outputs, {n: Port(plan.target_name(n)) for n in plan.state.values()}
    if named and declared:
        named = pair_by_name([*plan.tolerances, *named], declared, plan, "output")
    for fed, given in plan.state.items():
        if (port := inputs.pairs.get(fed)) is None or port in state:
            continue
        alike = [p for p in declared if p.shape == port.shape and p not in named.values()]
        if given not in named and len(alike) != 1:
            raise TargetError(
                f"persistor cannot tell which output feeds the target's input '{port.name}' in "
                f"the next run. Add `state: {{{port.name}: OUTPUT}}` to the target, with one of "
                f"these outputs: {listed(map(str, declared))}.",
                plan.target.place(),
            )
        state[port] = named.get(given) or alike[0]
    return state


def _with_first_state(feeds: Arrays, state: Iterable[Port]) -> Arrays:
    """Adds zeros for each state input that `feeds` lacks. A function makes its own first state."""
    filled = dict(feeds)
    for port in (port for port in state if port.name not in feeds and port.dtype is not None):
        batch = next((len(values) for values in feeds.values() if values.ndim), 1)
        shape = [size or (1 if axis else batch) for axis, size in enumerate(port.shape or ())]
        zero = port.quantisation.zero_point if port.quantisation else 0
        filled[port.name] = np.full(shape, zero, port.dtype)
    return filled


def _next_state(values: np.ndarray, output: Port, port: Port, plan: TargetPlan) -> np.ndarray:
    """Converts the `values` of `output` for the state input `port`."""
    if pairing.fit_input(values.shape, port.shape, [ChannelMove.NONE]) != ShapeFit():
        raise TargetError(
            f"the target's output '{output.name}' is {shape_text(values.shape)}, so it cannot "
            f"feed the input {port}. Correct the target's key `state`.",
            plan.target.place("state", port.name),
        )
    if (steps := output.quantisation) and steps != port.quantisation:
        values = (values.astype(np.float32) - steps.zero_point) * np.float32(steps.scale)
    return _in_input_dtype(port.name, values, port, [], [])


def run_target(
    runs: Sequence[GoldenTensors], inputs: Pairing, session: Session, plan: TargetPlan
) -> Iterator[TargetRun]:
    """Runs the target on each of a golden's `runs`, in order.

    If the model has no state, the target is reset before each run, as it is before each case.
    """
    state = _state_ports(inputs, session, plan)
    declared = {port.name: port for port in session.outputs}
    carried = [AdaptationKind.STATE.of(port.name, output.name) for port, output in state.items()]
    own_state = {output.name for port, output in state.items() if port not in inputs.pairs.values()}
    for stream in [runs] if plan.has_state else [[run] for run in runs]:
        feeds = [_adapt_inputs(run, inputs, plan) for run in stream]
        if not plan.has_state:
            _split_if_large(feeds[0], stream[0].batch_size, session)
        if len({fed.batching() for fed in feeds}) > 1:
            raise InputError(
                "the runs have different batch sizes, so a target with a fixed batch size cannot "
                "carry their state. Give every run the same batch size."
            )
        # Each batch of samples goes through all the runs before the next batch starts.
        by_batch = zip(*(fed.batches() for fed in feeds), strict=True)
        by_run = zip(*(_play(calls, state, session, plan) for calls in by_batch), strict=True)
        for golden, fed, parts in zip(stream, feeds, by_run, strict=True):
            arrays = _joined(parts, *batching) if (batching := fed.batching()) else parts[0]
            ports = [
                replace(declared.get(name, Port(name)), dtype=values.dtype, shape=values.shape)
                for name, values in arrays.items()
            ]
            moves = (f.move for f in fed.fits.values() if f.move is not ChannelMove.NONE)
            yield TargetRun(
                golden,
                plan,
                arrays,
                ports,
                own_state,
                declared.keys() <= arrays.keys(),
                next(moves, ChannelMove.NONE),
                [*fed.adaptations, *carried],
                fed.warnings,
            )


def first_calls(
    golden: GoldenTensors, inputs: Pairing, session: Session, plan: TargetPlan
) -> list[Arrays]:
    """Returns the feeds of each call that `run_target` makes if `golden` is the first run."""
    state = _state_ports(inputs, session, plan)
    return [
        _with_first_state(call, state) for call in _adapt_inputs(golden, inputs, plan).batches()
    ]


def _play(
    calls: Sequence[Arrays], state: Mapping[Port, Port], session: Session, plan: TargetPlan
) -> list[Arrays]:
    """Resets the target, and returns its outputs for each of `calls`, with its state carried."""
    session.reset()
    outputs = [session.run(_with_first_state(calls[0], state))]
    for call in calls[1:]:
        feeds = dict(call)
        for port, output in state.items():
            feeds.pop(port.name, None)  # The golden's state would hide a fault in the target's.
            if (values := outputs[-1].get(output.name)) is not None:
                feeds[port.name] = _next_state(values, output, port, plan)
        outputs.append(session.run(feeds))
    return outputs


def _joined(batches: Sequence[Arrays], count: int, size: int) -> Arrays:
    """Joins the outputs of `batches` of `size` samples, and keeps the first `count` samples."""
    joined = {}
    for name in batches[0]:
        parts = [batch[name] for batch in batches if name in batch]
        if len(parts) < len(batches) or len({(part.shape, part.dtype) for part in parts}) > 1:
            raise ModelError(
                f"the shape or dtype of '{name}' differs between the samples, which the target "
                f"takes {size} at a time. In the manifest, make each sample a case of its own."
            )
        join = np.concatenate if parts[0].shape[:1] == (size,) else np.stack
        joined[name] = join(parts)[:count]
    return joined
