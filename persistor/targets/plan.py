"""Resolves a target's keys against the tensors in its entry's goldens, and opens the target."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from persistor.compare.tolerance import NO_OVERRIDE, Tolerance, ToleranceOverride
from persistor.errors import ModelError, did_you_mean, listed
from persistor.fixtures.layout import Role
from persistor.fixtures.record import Record
from persistor.manifest.spec import CodeRef, FileRef, FixtureSpec, TargetSpec
from persistor.runtimes.interface import ModelFile, Session
from persistor.runtimes.protocol import SignatureError
from persistor.runtimes.registry import RuntimeSpec, load_runtime, target_spec
from persistor.tensors import find_name, plain_name

if TYPE_CHECKING:
    from persistor.models.protocol import Model

Value = TypeVar("Value")

_KERAS_ENDINGS = (".keras", ".h5", ".hdf5")


class TargetError(ModelError):
    """A mistake in a target or its manifest keys. It would make every case fail."""

    def __init__(self, message: str, place: str = "") -> None:
        super().__init__(message)
        if place:
            self.place = place


@dataclass(frozen=True)
class TargetPlan:
    """A target's settings from the manifest, with tensor names resolved to those in the goldens."""

    target: TargetSpec
    entry: FixtureSpec
    names: Mapping[str, str]
    """The target's name for each tensor that is listed under `names`."""
    name_places: Mapping[str, str]
    """The manifest line of each tensor that is listed under the key `names`."""
    entry_names: Mapping[str, str]
    """Maps each output's name in the model to its name in the manifest entry."""
    inputs: Sequence[str]
    """The inputs, and the intermediates that `names` lists as inputs of the target."""
    dtypes: Mapping[str, str]
    tolerances: Mapping[str, Tolerance]
    """The tensors that are compared, each with its tolerance."""
    overrides: Mapping[str, ToleranceOverride]
    """For each compared tensor, the tolerance keys that are set under the target's `outputs`."""
    left_out: Sequence[str]
    """The golden outputs that are not compared, because the target's key `outputs` omits them."""
    may_be_weak: Collection[str]
    """The compared tensors that get no warning if a wrong model could match them."""
    layouts: Mapping[str, str]
    """The layout of each tensor that is listed under the target's key `layout`."""

    def target_name(self, name: str) -> str:
        return self.names.get(name, name)

    def tolerance_for(self, name: str) -> Tolerance:
        return self.tolerances[name]

    def layout_of(self, name: str) -> str | None:
        layout = self.target.layout
        return layout if isinstance(layout, str) else self.layouts.get(name)


def make_plan(
    entry: FixtureSpec, target: TargetSpec, records: Sequence[Record], override: ToleranceOverride
) -> TargetPlan:
    """Resolves a target's keys. `records` has one item per case, and `override` is the CLI's."""
    model_names = records[0].provenance.output_names
    inputs, predictions, intermediates = (
        list(dict.fromkeys(name for record in records for name in record.names(role)))
        for role in Role
    )
    everything = [*inputs, *predictions, *intermediates]

    def resolved(key: str, given: Mapping[str, Value], known: Sequence[str]) -> dict[str, Value]:
        return {_find(n, model_names, known, target.place(key, n)): v for n, v in given.items()}

    listed_outputs = resolved("outputs", target.outputs or {}, [*predictions, *intermediates])
    compared = listed_outputs or dict.fromkeys(predictions, NO_OVERRIDE)
    names = resolved("names", target.names, everything)
    entry_tolerance = entry.tolerances(model_names)

    def tolerance(name: str) -> Tolerance:
        own = entry_tolerance(name)
        # An output that is random on purpose is also random in the target.
        own = target.tolerance.over(own) if own.reads_values else own
        return override.over(compared[name].over(own)).with_output_names(model_names)

    outputs, layouts = {*compared, *predictions}, target.layout
    return TargetPlan(
        target,
        entry,
        names,
        resolved("names", {n: target.place("names", n) for n in target.names}, everything),
        {name: written for written, name in model_names.items()},
        [*inputs, *(name for name in names if name in intermediates and name not in outputs)],
        {tensor.name: tensor.dtype for record in records for tensor in record.tensors},
        {name: tolerance(name) for name in compared},
        compared,
        [name for name in predictions if name not in compared],
        entry.allowed_weak(predictions, model_names) | (compared.keys() - predictions),
        resolved("layout", layouts if isinstance(layouts, Mapping) else {}, everything),
    )


def _find(written: str, model_names: Mapping[str, str], known: Sequence[str], place: str) -> str:
    name = model_names.get(plain_name(written), written)
    if found := find_name(name, known) or find_name(written, known):
        return found
    raise TargetError(
        f"the golden has no '{written}' among its tensors.{did_you_mean(written, known)} "
        f"Write one of these names before the colon: {listed(dict.fromkeys(known))}.",
        place,
    )


def runtime_of(target: TargetSpec) -> RuntimeSpec:
    """Finds the target's runtime, but does not load it. Raises UsageError for a missing runtime."""
    runtime = target.runtime
    given = (runtime.file.path, runtime.name) if isinstance(runtime, CodeRef) else runtime
    return target_spec(given, target.model.path if target.model else None, target.directory)


def open_target(plan: TargetPlan) -> Session:
    target, entry = plan.target, plan.entry
    path = target.model.path if target.model else None
    file = ModelFile(
        path,
        [plan.target_name(name) for name in plan.inputs],
        {plan.target_name(name): plan.dtypes[name] for name in plan.tolerances},
        signature=target.signature,
        default_signature=entry.signature,
        inner_inputs=entry.inputs is not None,
        inner_outputs=entry.outputs is not None or target.outputs is not None,
        explicit_names=set(target.names.values()),
        loader=None if path is None else lambda: _open_with_tensorflow(path, plan),
    )
    try:
        return load_runtime(runtime_of(target)).open(file)
    except SignatureError as error:
        raise TargetError(str(error), target.place("signature")) from error


def _open_with_tensorflow(path: Path, plan: TargetPlan) -> AbstractContextManager["Model"]:
    """Opens the model at `path` with TensorFlow, using the options of the target's entry."""
    # These modules load TensorFlow, which other targets do not need.
    from persistor.goldens.opening import open_spec
    from persistor.goldens.sources import Sources
    from persistor.models.saved_files import is_saved_model

    entry = plan.entry
    spec = FixtureSpec(
        f"{entry.name} [{plan.target.name}]",
        FileRef(path, path.name),
        seed=entry.seed,
        signature=plan.target.signature or (entry.signature if is_saved_model(path) else None),
        custom_objects=entry.custom_objects if path.suffix.lower() in _KERAS_ENDINGS else {},
        trust=entry.trust,
    )
    return open_spec(spec, Sources(path, {}))
