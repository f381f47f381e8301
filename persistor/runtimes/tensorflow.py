"""Uses TensorFlow as a runtime, for a fixture's stored graph or for a target's model file."""

import contextlib
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TypeVar

from persistor.errors import ModelError
from persistor.execution.intermediates import TensorRunner
from persistor.execution.subgraphs import Subgraph
from persistor.models.protocol import Model, open_options
from persistor.runtimes.causes import InnerTensorMatched
from persistor.runtimes.interface import Backend, ModelFile, Port, Session
from persistor.tensors import Arrays, TensorSpec

_Found = TypeVar("_Found")


class _TensorFlow(Backend):
    is_reference = True

    def open(self, file: ModelFile) -> Session:
        return _GraphSession(file.source) if file.source else _ModelSession(file)


class _GraphSession(Session):
    """Runs a graph. Returns its outputs, and those intermediates that TensorFlow can fetch."""

    def __init__(self, subgraph: Subgraph) -> None:
        self._tensors = TensorRunner(
            subgraph.graph, subgraph.inputs, subgraph.outputs, subgraph.intermediates
        )

    def run(self, feeds: Arrays) -> Arrays:
        values, _ = self._tensors.run(feeds)
        self.repairs = tuple(self._tensors.runner.repairs)
        return values

    def reset(self) -> None:
        self._tensors.reset()

    def close(self) -> None:
        self._tensors.close()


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
        if not self._model.reset():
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
