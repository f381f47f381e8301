"""Works out what a model is fed in each run, from the `inputs`, `runs` and `state` of an entry."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from persistor.errors import InputError, PersistorError, listed
from persistor.inputs.making import make_input, make_per_run
from persistor.manifest.spec import FixtureSpec, GeneratedGraph, Input, RandomInput
from persistor.models.protocol import Model, OptionalInput
from persistor.tensors import STRING, Arrays, TensorSpec, dtype_name, shape_text

_DEFAULT_RULE = RandomInput("ranges")


@dataclass(frozen=True)
class Feeds:
    """The inputs of every run. An input that is neither `per_run` nor `drawn` is repeated."""

    first: Arrays
    """Every input of the first run."""
    per_run: Mapping[str, Sequence[np.ndarray]] = field(default_factory=dict)
    drawn: Mapping[str, tuple[RandomInput, TensorSpec]] = field(default_factory=dict)
    state: Mapping[str, str] = field(default_factory=dict)
    """Maps an input to the output that replaces that input's value after each run."""
    runs: int | None = None
    """The number of runs, if the user's settings or data decide it."""
    seed: int = 0
    entry: str = ""
    place: Callable[[str], str] = lambda _: ""
    """Gives the manifest's `file:line` for a key such as `state`."""

    @property
    def ranged(self) -> list[TensorSpec]:
        """The inputs that are drawn from the default ranges."""
        return [spec for rule, spec in self.drawn.values() if rule.distribution == "ranges"]

    def of_run(self, run: int, rules: Mapping[str, RandomInput]) -> dict[str, np.ndarray]:
        """Returns the inputs of one run. `rules` replace the rules of some `drawn` inputs."""
        inputs = {**self.first, **{name: rows[run] for name, rows in self.per_run.items()}}
        for name, (rule, spec) in self.drawn.items():
            if run or name in rules:
                inputs[name] = make_input(rules.get(name, rule), spec, self.seed, self.entry, run)
        return inputs


def feeds_of(spec: FixtureSpec, model: Model, outputs: Sequence[str]) -> Feeds:
    if isinstance(spec.model, GeneratedGraph):
        first = spec.model.inputs()
        return feeds_from_arrays([first, *({**first, **run} for run in spec.model.later_inputs())])
    state = state_names(spec, model)
    rules: Mapping[str, Input] | None = spec.inputs
    if rules is None:
        rules = dict.fromkeys(default_inputs(model, outputs, state), _DEFAULT_RULE)
    first, per_run, drawn = {}, {}, {}
    for written, rule in rules.items():
        with errors_at(spec.place(written)):
            tensor = model.find_input(written)
            if (name := tensor.name) in first:
                raise InputError(f"`inputs` lists '{name}' again, as '{written}'. Remove one.")
            if isinstance(rule, RandomInput) or not rule.per_run:
                first[name] = make_input(rule, tensor, spec.seed, spec.name)
            else:
                per_run[name] = make_per_run(rule, tensor)
                first[name] = per_run[name][0]
                _check_per_run(name, per_run, state, spec.runs)
            if isinstance(rule, RandomInput) and name not in state:
                drawn[name] = rule, tensor
    runs = next(map(len, per_run.values()), spec.runs)
    feeds = Feeds(first, per_run, drawn, state, runs, spec.seed, spec.name, spec.key_place)
    return completed(feeds, model, outputs)


def feeds_from_arrays(runs: Sequence[Arrays], state: Collection[str] = ()) -> Feeds:
    """Returns the feeds for the inputs in `runs`. Only the first run may give `state` inputs."""
    first, names = runs[0], runs[0].keys() - state
    for number, inputs in enumerate(runs[1:], start=1):
        if inputs.keys() != names:
            raise InputError(
                f"run {number} has the inputs {listed(inputs)}, and it needs "
                f"{listed(sorted(names))}. Give the same inputs in every run, and a state input "
                "only in the first."
            )
    per_run = {name: [inputs[name] for inputs in runs] for name in names if len(runs) > 1}
    return Feeds(first, per_run, runs=len(runs))


def default_feeds(
    model: Model, outputs: Sequence[str], entry: str, state: Collection[str] = ()
) -> Feeds:
    """Returns the feeds that an entry named `entry` has if it has no key `inputs`."""
    tensors = list(map(model.find_input, default_inputs(model, outputs, state)))
    first = {tensor.name: make_input(_DEFAULT_RULE, tensor, 0, entry) for tensor in tensors}
    return Feeds(first, drawn={t.name: (_DEFAULT_RULE, t) for t in tensors}, entry=entry)


def completed(feeds: Feeds, model: Model, outputs: Sequence[str]) -> Feeds:
    """Adds zeros for each state input that has no first value. Raises if an input is missing."""
    batch = next((len(values) for values in feeds.first.values() if values.ndim > 1), 1)
    with errors_at(feeds.place("state")):
        unset = (name for name in feeds.state if name not in feeds.first)
        first = {name: _zeros(model.find_input(name), batch) for name in unset} | dict(feeds.first)
    check_all_fed(model, outputs, first)
    return replace(feeds, first=dict(sorted(first.items())))


def state_names(spec: FixtureSpec, model: Model) -> dict[str, str]:
    with errors_at(spec.key_place("state")):
        return find_state(model, spec.state)


def find_state(model: Model, written: Mapping[str, str]) -> dict[str, str]:
    """Returns the user's mapping from inputs to outputs, with the names that the model uses."""
    state: dict[str, str] = {}
    for given, output in written.items():
        if (name := model.find_input(given).name) in state:
            raise InputError(f"`state` lists '{name}' again, as '{given}'. Remove one.")
        state[name] = model.find_output(output)
        if state[name] == name:
            raise InputError(
                f"`state` feeds '{name}' from itself, so the state would never change. Name the "
                "output that holds the next state."
            )
        if any(tensor.name == state[name] for tensor in model.open_inputs([name])):
            raise InputError(
                f"`state` has this pair in the wrong order, since '{given}' is computed from the "
                f"input '{output}'. Write `{output}: {given}`."
            )
    return state


def default_inputs(model: Model, outputs: Sequence[str], state: Collection[str]) -> list[str]:
    """Returns the inputs that get random values if the user gives no inputs."""
    tensors = [
        tensor
        for tensor in model.open_inputs(outputs, state)
        if not tensor.has_default or (isinstance(tensor, OptionalInput) and tensor.shape != ())
    ]
    for tensor in tensors:
        if tensor.shape == ():
            example = "false" if tensor.dtype == np.bool_ else "1"
            raise InputError(
                f"input '{tensor.name}' is a scalar, which may be a switch, so it gets no random "
                f"value. List every input in `inputs`, with `{tensor.name}: {{value: {example}}}`."
            )
    return sorted(tensor.name for tensor in tensors)


def check_all_fed(model: Model, outputs: Sequence[str], fed: Collection[str]) -> None:
    """Raises an InputError if the outputs need an input that is not fed and has no default."""
    if missing := [t for t in model.open_inputs(outputs, fed) if not t.has_default]:
        names = (f"'{t.name}' ({dtype_name(t.dtype)} {shape_text(t.shape)})" for t in missing)
        raise InputError(
            f"missing feed: the outputs of {model.label} need {', '.join(names)}. "
            "Add a value for each of these tensors to `inputs`."
        )


def _check_per_run(
    name: str, per_run: Mapping[str, Sequence[np.ndarray]], state: Collection[str], runs: int | None
) -> None:
    count = len(per_run[name])
    if name in state:
        raise InputError(
            f"input '{name}' is listed under `state`, so the model itself gives its later values. "
            "Remove the option `per_run`, and give only the first value."
        )
    if runs not in (None, count):
        raise InputError(
            f"input '{name}' has values for {count:,} runs, and the entry says `runs: {runs}`. "
            "Remove the key `runs`, or cut the data to that length."
        )
    if len({len(rows) for rows in per_run.values()}) > 1:
        counts = (f"'{other}' has {len(rows):,}" for other, rows in per_run.items())
        raise InputError(
            f"the inputs with the option `per_run` have different numbers of runs: "
            f"{listed(counts)}. Give each of them one value for each run."
        )


def _zeros(spec: TensorSpec, batch: int) -> np.ndarray:
    """Returns the first value of a state input. One unknown dimension is taken for the batch."""
    if spec.shape is None or spec.shape.count(None) > 1:
        raise InputError(
            f"the state input '{spec.name}' has shape {shape_text(spec.shape)}, so the size of its "
            "first value is unknown. Give that value under `inputs`."
        )
    shape = [batch if size is None else size for size in spec.shape]
    return np.full(shape, b"" if spec.dtype == STRING else 0, spec.dtype)


@contextlib.contextmanager
def errors_at(place: str) -> Iterator[None]:
    """Adds a line of the manifest to any PersistorError that is raised in the block."""
    try:
        yield
    except PersistorError as error:
        error.place = place
        raise
