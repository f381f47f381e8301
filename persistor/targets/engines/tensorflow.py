"""A SavedModel, a Keras file, a checkpoint or a frozen graph, opened as an entry's model is."""

import contextlib
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from persistor.errors import ModelError, listed
from persistor.goldens.digests import Sources
from persistor.goldens.recipes import open_recipe
from persistor.manifest.recipe import FileRef, Recipe
from persistor.models.meta_files import is_saved_model
from persistor.targets.engines.protocol import Engine, Order
from persistor.targets.ports import Port
from persistor.tensors import Arrays, TensorSpec

Found = TypeVar("Found")

_KERAS_ENDINGS = (".keras", ".h5", ".hdf5")


class TensorFlow(Engine):
    """Any tensor of a graph has a name, so a golden's may find one that no user of the file sees.

    That counts only where the entry, too, chose its tensors by name, and it gets a warning.
    """

    def __init__(self, path: Path, order: Order) -> None:
        with contextlib.ExitStack() as opened:
            self._model = opened.enter_context(open_recipe(_recipe(path, order), Sources(path, {})))
            self._named = set(order.target.names.values())
            self._find_outputs(order)
            self._find_inputs(order)
            self._opened = opened.pop_all()

    def run(self, feeds: Arrays) -> Arrays:
        computed = self._model.run(feeds, [port.name for port in self.outputs])
        self.warnings = tuple(dict.fromkeys([*self.warnings, *computed.warnings]))
        self.repairs = computed.repairs
        return computed.predictions

    def close(self) -> None:
        self._opened.close()

    def _find_outputs(self, order: Order) -> None:
        own = self._model.own_outputs()
        found = _found(self._model.find_output, order.outputs)
        if order.recipe.outputs is None and order.target.outputs is None:
            found = {s: name for s, name in found.items() if name in own or s in self._named}
        names = [*found.values(), *(own if len(found) < len(order.outputs) else ())]
        self.outputs = [
            Port(name, aliases=tuple(s for s in found if found[s] == name))
            for name in dict.fromkeys(names)
        ]
        inner = [s for s, name in found.items() if name not in own and s not in self._named]
        self._warn(inner, [name for name in own if name not in names], "compared")

    def _find_inputs(self, order: Order) -> None:
        outputs = [port.name for port in self.outputs]
        own = [spec.name for spec in self._model.open_inputs(outputs) if not spec.has_default]
        found = _found(self._model.find_input, order.inputs)
        if order.recipe.inputs is None:
            found = {
                spelling: spec
                for spelling, spec in found.items()
                if spec.name in own or spec.has_default or spelling in self._named
            }
        unnamed = self._model.open_inputs(outputs, [spec.name for spec in found.values()])
        self.inputs = [
            *(replace(_port(spec), aliases=(spelling,)) for spelling, spec in found.items()),
            *map(_port, unnamed),
        ]
        inner = [s for s, spec in found.items() if spec.name not in own and s not in self._named]
        fed = {port.name for port in self.inputs}
        self._warn(inner, [name for name in own if name not in fed], "fed")

    def _warn(self, inner: list[str], passed_over: list[str], verb: str) -> None:
        if inner and passed_over:
            self.warnings += (
                f"{listed(inner)} was found inside the target, whose own {listed(passed_over)} is "
                f"not {verb}. Say under `names` which tensor is meant.",
            )


def _recipe(path: Path, order: Order) -> Recipe:
    entry, signature = order.recipe, order.target.signature
    is_keras = path.suffix.lower() in _KERAS_ENDINGS
    return Recipe(
        f"{entry.name} [{order.target.name}]",
        FileRef(path, path.name),
        seed=entry.seed,
        signature=signature or (entry.signature if is_saved_model(path) else None),
        custom_objects=entry.custom_objects if is_keras else {},
        trust=entry.trust,
    )


def _found(find: Callable[[str], Found], spellings: Iterable[str]) -> dict[str, Found]:
    found = {}
    for spelling in spellings:
        with contextlib.suppress(ModelError):
            found[spelling] = find(spelling)
    return found


def _port(spec: TensorSpec) -> Port:
    return Port(spec.name, spec.dtype, spec.shape, is_optional=spec.has_default)
