"""Runs an open model several times in order, with its state carried. This runs in a worker."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from persistor.errors import InputError, ModelError
from persistor.execution.session import GraphRunner
from persistor.fixtures.fixture import Run
from persistor.fixtures.record import Behind
from persistor.goldens.behind import is_large, sampled
from persistor.goldens.feeds import Feeds, errors_at
from persistor.graphdef.functions import inline_calls
from persistor.graphdef.saturation import End, find_ends
from persistor.inputs.fitting import fits
from persistor.models.protocol import Computed, Model
from persistor.tensors import Arrays, dtype_name, shape_text


class Player:
    """Computes the runs of a golden: the outputs, intermediates, and tensors behind the ends.

    `saturating` lists the outputs to look behind. See `graphdef.saturation` for the term *end*.
    """

    def __init__(
        self,
        model: Model,
        feeds: Feeds,
        outputs: Sequence[str],
        intermediates: Sequence[str],
        saturating: Sequence[str],
    ) -> None:
        self.model, self.feeds, self.outputs = model, feeds, outputs
        self._globs = intermediates
        self._inlined: GraphRunner | None = None
        ends = model.ends(feeds.first, saturating) if saturating else []
        self.fetched = list(dict.fromkeys([*outputs, *(end.tensor for end in ends or ())]))
        """The tensors that the model itself is asked for."""
        self._ends = self._ends_inside_functions(saturating) if ends is None else ends
        self.first = Computed({})
        """All that the model reported for run 0 of the last `play`."""
        self.behind: dict[str, Behind] = {}
        """The intermediates of the last `play` that feed an end."""
        self.sources: dict[str, End] = {}
        """The end that each tensor in `behind` was taken from."""
        self._sampled: set[str] = set()

    def play(self, inputs: Iterable[Arrays]) -> Iterator[Run]:
        """Resets the model, and yields a run for each item of `inputs`."""
        self.model.reset()
        if self._inlined:
            self._inlined.reset()
        state: Arrays = {}
        for number, given in enumerate(inputs):
            fed = {**given, **state}
            computed, hidden = self._compute(fed, number)
            if number == 0:
                self._note_first(computed, hidden)
            kept = {
                n: v for n, v in computed.intermediates.items() if n in self.first.intermediates
            }
            for name, end in self.sources.items():
                values = hidden[end.tensor]
                kept[name] = sampled(values, end.axis) if name in self._sampled else values
            state = self._next_state(computed.predictions)
            yield Run(fed, computed.predictions, kept)

    def _ends_inside_functions(self, outputs: Sequence[str]) -> list[End]:
        """Finds ends that the model cannot fetch, and prepares a copy of the graph that can."""
        fed = self.feeds.first
        graph = inline_calls(self.model.freeze(fed, self.outputs).graph)
        ends = find_ends(graph, {name: name for name in outputs}, fed) or []
        if ends:
            self._inlined = GraphRunner(graph, [*fed, *self.outputs, *(e.tensor for e in ends)])
        return ends

    def _compute(self, fed: Arrays, number: int) -> tuple[Computed, Arrays]:
        """Returns the result of one run, and the values of the tensors that feed the ends."""
        try:
            computed = self.model.run(fed, self.fetched, self._globs)
        except ModelError as error:
            if number:
                raise ModelError(f"run {number}: {error}") from error
            raise
        hidden = computed.predictions
        if self._inlined:
            hidden = self._inlined.run(fed, [end.tensor for end in self._ends])
        predictions = {name: computed.predictions[name] for name in self.outputs}
        return replace(computed, predictions=predictions), hidden

    def _note_first(self, computed: Computed, hidden: Arrays) -> None:
        self.first, self.behind, self.sources, self._sampled = computed, {}, {}, set()
        for number, end in enumerate(self._ends):
            if end.tensor in computed.intermediates:
                continue
            # Each output gets a copy of its own, because each has its own tolerance.
            name, axis, stem = end.tensor, end.axis, end.tensor.replace(":", "_")
            if is_large(hidden[name]):
                name, axis = f"{stem}/sample_{number}", None if axis is None else -1
                self._sampled.add(name)
            elif name in self.behind or name in self.outputs:
                name = f"{stem}/copy_{number}"
            self.behind[name], self.sources[name] = Behind(end.output, end.op, axis), end

    def _next_state(self, predictions: Arrays) -> Arrays:
        state = {name: predictions[output] for name, output in self.feeds.state.items()}
        for name, values in state.items():
            spec = self.model.find_input(name)
            if values.dtype != spec.dtype or not fits(values.shape, spec):
                with errors_at(self.feeds.place("state")):
                    raise InputError(
                        f"the output '{self.feeds.state[name]}' is {dtype_name(values.dtype)} "
                        f"{shape_text(values.shape)}, so it cannot feed the input '{name}', which "
                        f"is {dtype_name(spec.dtype)} {shape_text(spec.shape)}. Correct the pair "
                        "under `state`."
                    )
        return state
