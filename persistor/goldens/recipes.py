"""An entry of the manifest made ready to run: its model, outputs and inputs."""

import contextlib
import functools
import importlib
import random
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np

from persistor.errors import InputError, ModelError, PersistorError
from persistor.goldens.digests import Sources
from persistor.goldens.kept_models import KEPT_MODEL
from persistor.graphdef.tensorflow import GraphDef
from persistor.inputs.making import make_input
from persistor.manifest.recipe import Builder, RandomInput, ReadyMade, Recipe
from persistor.models.graph import GraphModel
from persistor.models.opening import open_model
from persistor.models.protocol import Computed, Model, OpenOptions, OptionalInput
from persistor.tensors import Arrays, TensorSpec, dtype_name, plain_name, shape_text
from persistor.user_code import load_object, user_fault
from persistor.workers.leftovers import HISTORY

_SEED_RANGE = 2**31


class _VettedGraph(GraphModel):
    """A case of the suite, which tests training mode and the like on purpose."""

    def run(
        self, inputs: Arrays, outputs: Sequence[str], intermediates: Sequence[str] = ()
    ) -> Computed:
        return replace(super().run(inputs, outputs, intermediates), notes=(), warnings=())


def open_recipe(recipe: Recipe, sources: Sources) -> contextlib.AbstractContextManager[Model]:
    """The entry's model, as if this worker had done nothing before. Its cases share one."""
    if recipe.case is None:
        KEPT_MODEL.release()
        return _open_afresh(recipe, sources)
    model_files = {group: files for group, files in sources.digests.items() if group != "inputs"}
    key = (sources.run, recipe.entry, recipe.model, model_files)
    return KEPT_MODEL.borrow(key, functools.partial(_open_afresh, recipe, sources))


@contextlib.contextmanager
def _open_afresh(recipe: Recipe, sources: Sources) -> Iterator[Model]:
    named = recipe.model
    if isinstance(named, ReadyMade):
        graph = GraphDef.FromString(named.graph())
        with contextlib.closing(_VettedGraph(graph, "the case", OpenOptions())) as case:
            yield case
        return
    runs_code = isinstance(named, Builder) or bool(recipe.custom_objects) or recipe.trust
    with HISTORY.new_entry(runs_code):
        if runs_code:
            _seed(recipe.seed)  # For what the files draw as they load.
        objects = recipe.custom_objects.items()
        custom = {key: load_object(code.file.path, code.name) for key, code in objects}
        source = _build(named, recipe.seed) if isinstance(named, Builder) else sources.model_path
    weights = recipe.weights.path if recipe.weights else None
    options = OpenOptions(
        recipe.signature, recipe.tags, weights, custom, recipe.trust, outline=not recipe.store_graph
    )
    with contextlib.closing(open_model(source, options)) as model:
        yield model


def output_names(recipe: Recipe, model: Model) -> dict[str, str]:
    """The model's name for each output, by the entry's spelling."""
    if recipe.outputs is None:
        return {name: name for name in own_outputs(model)}
    names: dict[str, str] = {}
    for spelling in recipe.outputs:
        with _at_line_of(spelling, recipe):
            name = model.find_output(spelling)
            if name in names.values():
                raise ModelError(f"'{spelling}' is the tensor '{name}' again. Keep one.")
            names[plain_name(spelling)] = name
    return names


def own_outputs(model: Model) -> list[str]:
    if not (names := model.own_outputs()):
        raise ModelError(f"{model.label} has no evident output. Name one under `outputs`.")
    return names


def make_inputs(recipe: Recipe, model: Model, outputs: Sequence[str]) -> dict[str, np.ndarray]:
    if isinstance(recipe.model, ReadyMade):
        return dict(recipe.model.inputs())
    if recipe.inputs is None:
        return random_inputs(model, outputs, recipe.seed, recipe.name)
    inputs = {}
    for spelling, source in recipe.inputs.items():
        with _at_line_of(spelling, recipe):
            spec = model.find_input(spelling)
            if spec.name in inputs:
                raise InputError(f"'{spelling}' is the input '{spec.name}' again. Keep one.")
            inputs[spec.name] = make_input(source, spec, recipe.seed, recipe.name)
    refuse_missing_feeds(model, outputs, inputs)
    return dict(sorted(inputs.items()))


def random_inputs(
    model: Model, outputs: Sequence[str], seed: int, entry: str
) -> dict[str, np.ndarray]:
    specs = sorted(model.open_inputs(outputs), key=lambda spec: spec.name)
    needed = [spec for spec in specs if _is_drawn(spec)]
    for spec in needed:
        if spec.shape == ():
            example = "false" if spec.dtype == np.bool_ else "1"
            raise InputError(
                f"input '{spec.name}' is a scalar, so it is a switch and is never guessed. "
                f"List the inputs, this one as `{spec.name}: {{value: {example}}}`."
            )
    return {spec.name: make_input(RandomInput(), spec, seed, entry) for spec in needed}


def refuse_missing_feeds(model: Model, outputs: Sequence[str], fed: Collection[str]) -> None:
    if missing := [spec for spec in model.open_inputs(outputs, fed) if not spec.has_default]:
        names = (f"'{s.name}' ({dtype_name(s.dtype)} {shape_text(s.shape)})" for s in missing)
        raise InputError(
            f"missing feed: the outputs of {model.label} need {', '.join(names)}. "
            "Add each to `inputs`."
        )


def _is_drawn(spec: TensorSpec) -> bool:
    return not spec.has_default or (isinstance(spec, OptionalInput) and spec.shape != ())


@contextlib.contextmanager
def _at_line_of(tensor: str, recipe: Recipe) -> Iterator[None]:
    try:
        yield
    except PersistorError as error:
        error.place = recipe.place(tensor)
        raise


def _build(builder: Builder, seed: int) -> object:
    _seed(seed)  # The files of custom objects may have drawn numbers.
    function = load_object(builder.code.file.path, builder.code.name)
    _seed(seed)
    try:
        return function(**builder.arguments)
    except (Exception, SystemExit) as error:
        raise ModelError(user_fault(builder.code.file.path, error)) from error


def _seed(seed: int) -> None:
    """Not TensorFlow's seed: that would seed the graph's own random ops, and so hide them."""
    with contextlib.suppress(ImportError):
        # Keras imports it, and it draws a number as it loads: in a worker's first entry alone.
        importlib.import_module("rich.style")
    random.seed(seed)
    np.random.seed(seed % _SEED_RANGE)
