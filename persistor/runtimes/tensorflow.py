"""Uses TensorFlow as a runtime, for a fixture's stored graph or for a target's model file."""

import contextlib
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TypeVar

from persistor.errors import ModelError
from persistor.execution.intermediates import fetch_live
from persistor.execution.session import GraphRunner
from persistor.execution.subgraphs import Subgraph
from persistor.models.protocol import Model, open_options
from persistor.runtimes.causes import InnerTensorMatched
from persistor.runtimes.interface import Backend, ModelFile, Port, Session
from persistor.tensors import Arrays, TensorSpec

_Found = TypeVar("_Found")

# In a graph without these ops, every tensor has a value, and fetching it changes no result.
_NEED_SEPARATE_RUN = ("Switch", "Enter", "TemporaryVariable")


class _TensorFlow(Backend):
    is_reference = True

    def open(self, file: ModelFile) -> Session:
        return _GraphSession(file.source) if file.source else _ModelSession(file)


class _GraphSession(Session):
    """Runs a graph. Returns its outputs, and those intermediates that TensorFlow can fetch."""

    def __init__(self, subgraph: Subgraph) -> None:
        self._graph = subgraph.graph
        is_separate = any(word in node.op for node in self._graph for word in _NEED_SEPARATE_RUN)
        self._separate = list(subgraph.intermediates) if is_separate else []
        self._together = [*subgraph.outputs, *(() if is_separate else subgraph.intermediates)]
        self._runner = GraphRunner(self._graph, [*subgraph.inputs, *self._together])

    def run(self, feeds: Arrays) -> Arrays:
        values = self._runner.run(feeds, self._together)
        self.repairs = tuple(self._runner.repairs)
        if self._separate:
            values |= fetch_live(self._graph, feeds, self._separate)[0]
        return values

    def reset(self) -> None:
        self._runner.close()  # Its next run opens a new TensorFlow session.

    def close(self) -> None:
        self._runner.close()


class _ModelSession(Session):
    """Runs a SavedModel, a Keras file, a checkpoint or a frozen graph.

    Every tensor of a graph has a name, so a wanted name can match an inner tensor by accident.
    The fields of `ModelFile` say which names may match an inner tensor. Such a match may warn.
    """

    def __init__(self, file: ModelFile) -> None:
        self._file = file
        with contextlib.ExitStack() as opened:
            self._model = opened.enter_context(self._load())
            self._find_outputs()
            self._find_inputs()
            self._opened = opened.pop_all()

    def run(self, feeds: Arrays) -> Arrays:
        computed = self._model.run(feeds, [port.name for port in self.outputs])
        self.warnings = tuple(dict.fromkeys([*self.warnings, *computed.warnings]))
        self.repairs = computed.repairs
        return computed.predictions

    def reset(self) -> None:
        if self._model.has_changed_state:
            self._opened.close()
            self._model = self._opened.enter_context(self._load())

    def close(self) -> None:
        self._opened.close()

    def _load(self) -> contextlib.AbstractContextManager[Model]:
        from persistor.models.opening import open_model  # `replay` does not need the loaders.

        if self._file.loader:
            return self._file.loader()
        options = open_options(signature=self._file.signature)
        return contextlib.closing(open_model(self._file.path, options))

    def _find_outputs(self) -> None:
        file, own = self._file, self._model.own_outputs()
        found = _find_each(self._model.find_output, file.outputs)
        inner = [n for n in found if found[n] not in own and n not in file.explicit_names]
        if not file.inner_outputs:
            found, inner = {name: found[name] for name in found if name not in inner}, []
        tensors = [*found.values(), *(own if len(found) < len(file.outputs) else ())]
        self.outputs = [
            Port(tensor, aliases=tuple(name for name in found if found[name] == tensor))
            for tensor in dict.fromkeys(tensors)
        ]
        self._warn(inner, [tensor for tensor in own if tensor not in tensors], are_inputs=False)

    def _find_inputs(self) -> None:
        file, outputs = self._file, [port.name for port in self.outputs]
        own = [spec.name for spec in self._model.open_inputs(outputs) if not spec.has_default]
        found = _find_each(self._model.find_input, file.inputs)
        inner = [n for n in found if found[n].name not in own and n not in file.explicit_names]
        if not file.inner_inputs:
            found = {n: spec for n, spec in found.items() if n not in inner or spec.has_default}
            inner = [name for name in inner if name in found]
        unnamed = self._model.open_inputs(outputs, [spec.name for spec in found.values()])
        self.inputs = [
            *(replace(_port(spec), aliases=(name,)) for name, spec in found.items()),
            *map(_port, unnamed),
        ]
        fed = {port.name for port in self.inputs}
        self._warn(inner, [tensor for tensor in own if tensor not in fed], are_inputs=True)

    def _warn(self, inner: list[str], unused: list[str], *, are_inputs: bool) -> None:
        if inner and unused:
            self.warnings += (InnerTensorMatched(tuple(inner), tuple(unused), are_inputs),)


def _find_each(find: Callable[[str], _Found], names: Iterable[str]) -> dict[str, _Found]:
    """Calls `find` for each name, and skips the names that the model does not have."""
    found = {}
    for name in names:
        with contextlib.suppress(ModelError):
            found[name] = find(name)
    return found


def _port(spec: TensorSpec) -> Port:
    return Port(spec.name, spec.dtype, spec.shape, is_optional=spec.has_default)


BACKEND = _TensorFlow()
