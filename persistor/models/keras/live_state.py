"""Manages the variables that calls of a Keras model change, such as the state of its LSTMs."""

import contextlib
from collections.abc import Collection, Iterable, Iterator, Sequence

import numpy as np

from persistor.graphdef.tensorflow import tf
from persistor.models import keras_internals
from persistor.models.function import ConcreteFunction
from persistor.models.keras_internals import LiveModel, Weight
from persistor.tensors import as_array


def recurrent_states(model: LiveModel) -> list[Weight]:
    """Returns the variables that stateful recurrent layers keep from one call to the next."""
    layers = (one for one in keras_internals.all_layers(model) if getattr(one, "stateful", False))
    states = tf.nest.flatten([list(getattr(layer, "states", None) or ()) for layer in layers])
    return [state for state in states if hasattr(state, "assign")]


class LiveVariables:
    """Borrows a model's changing variables from its owner, who gets their values back on `release`.

    The `recurrent` states start from zeros, as after Keras's `reset_state`. Any other variable
    starts from the value that it had. A variable's name is that of its node in a traced function.
    """

    def __init__(self, recurrent: Sequence[Weight]) -> None:
        self._recurrent = recurrent
        self._named: dict[str, Weight] = {}
        self._starts: dict[int, tuple[Weight, np.ndarray]] = {}
        self._give_back = contextlib.ExitStack()

    def borrow(self, function: ConcreteFunction, names: Collection[str]) -> None:
        """Takes over the recurrent states, and the captures of `function` in `names`."""
        by_handle = {id(variable.handle): variable for variable in function.graph.variables}
        for state in self._recurrent:
            self._start(state, is_zeroed=True)
        for handle, placeholder in function.graph.captures:
            if placeholder.op.name in names and id(handle) in by_handle:
                self._named[placeholder.op.name] = by_handle[id(handle)]
                self._start(by_handle[id(handle)], is_zeroed=False)

    def _start(self, variable: Weight, *, is_zeroed: bool) -> None:
        if id(variable.handle) not in self._starts:
            values = variable.numpy()
            self._give_back.callback(variable.assign, values)
            start = np.zeros_like(values) if is_zeroed else values
            self._starts[id(variable.handle)] = variable, start
            variable.assign(start)

    def values(self, names: Iterable[str]) -> dict[str, np.ndarray]:
        return {name: as_array(self._named[name].numpy(), name) for name in names}

    def reset(self, names: Iterable[str] | None = None) -> None:
        """Sets the named variables, or else all of them, to the values that they start from."""
        named = (id(self._named[name].handle) for name in names or () if name in self._named)
        for key in self._starts if names is None else named:
            variable, start = self._starts[key]
            variable.assign(start)

    @contextlib.contextmanager
    def as_opened(self) -> Iterator[None]:
        """Resets the variables inside the `with` block only."""
        with contextlib.ExitStack() as undo:
            for variable, _ in self._starts.values():
                undo.callback(variable.assign, variable.numpy())
            self.reset()
            yield

    def release(self) -> None:
        self._give_back.close()
        self._named, self._starts = {}, {}
