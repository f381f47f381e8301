"""Resolves a target's keys against its entry's goldens, reads the goldens, and opens the target."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from persistor.compare.tolerance import NO_OVERRIDE, Tolerance, ToleranceOverride
from persistor.errors import ModelError, did_you_mean, listed
from persistor.fixtures.fixture import Run, all_outputs
from persistor.fixtures.layout import Role
from persistor.fixtures.record import Record
from persistor.fixtures.stored import open_stored
from persistor.manifest.spec import CodeRef, FileRef, FixtureSpec, TargetSpec
from persistor.runtimes import SignatureError
from persistor.runtimes.interface import ModelFile, Session
from persistor.runtimes.registry import load_runtime, target_spec
from persistor.runtimes.spec import RuntimeSpec
from persistor.tensors import Arrays, find_name, plain_name

if TYPE_CHECKING:
    from persistor.models.protocol import Model

Value = TypeVar("Value")

CHANNELS_FIRST, CHANNELS_LAST = "channels_first", "channels_last"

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
    state: Mapping[str, str]
    """Maps each golden input that is state to the golden tensor that feeds it in the next run."""
    has_state: bool
    """Whether a run depends on the runs before it, through `state` or through variables."""
    without: Collection[str]
    """The golden inputs that the target lacks on purpose."""
    source_inputs: Sequence[str]
    """The golden's inputs, in the order that the model has them."""
    source_outputs: Sequence[str]
    source_ops: Sequence[str]
    """The types of the model's ops. Empty if the golden does not say."""
    behind: Mapping[str, str]
    """Maps an output to the golden's intermediate that feeds its saturating end, if needed."""

    @property
    def tolerance_place(self) -> str:
        return self.target.place("outputs" if self.target.outputs else "tolerance")

    def target_name(self, name: str) -> str:
        return self.names.get(name, name)

    def tolerance_for(self, name: str) -> Tolerance:
        return self.tolerances[name]

    def find_output(self, written: str, place: str) -> str:
        model_names = {written: name for name, written in self.entry_names.items()}
        return _find(written, model_names, list(self.tolerances), place)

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

    if entry.labels is None and any(tolerance(n).accuracy_drop is not None for n in compared):
        raise TargetError(
            "the tolerance has `accuracy_drop`, but the entry has no `labels`. Add the true class "
            "of each sample to the entry, as in `labels: {file: test.npz, key: y}`.",
            target.place("tolerance"),
        )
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
        {fed: given for fed, given in records[0].state.items() if fed in inputs},
        bool(target.state) or any(record.state for record in records),
        resolved("without", dict.fromkeys(target.without), inputs).keys(),
        records[0].provenance.input_order or inputs,
        predictions,
        records[0].provenance.ops,
        {
            output: logits
            for output, logits in records[0].provenance.logits.items()
            if output in compared and tolerance(output).snr is None
        },
    )


def _find(written: str, model_names: Mapping[str, str], known: Sequence[str], place: str) -> str:
    name = model_names.get(plain_name(written), written)
    if found := find_name(name, known) or find_name(written, known):
        return found
    raise TargetError(
        f"the golden has no '{written}' among its tensors.{did_you_mean(written, known)} "
        f"Write one of these names: {listed(dict.fromkeys(known))}.",
        place,
    )


@dataclass(frozen=True)
class StoredCase:
    """A golden that is complete and up to date."""

    spec: FixtureSpec
    folder: Path
    record: Record


@dataclass(frozen=True)
class GoldenTensors:
    """The tensors of one run: those fed to a target, and those compared with its outputs."""

    inputs: Arrays
    intermediates: Arrays
    """Inner tensors that the target takes as inputs, because it lacks the model's first layers."""
    outputs: Arrays
    behind: Arrays = field(default_factory=dict)
    """What feeds the outputs' saturating ends. It is not compared, but sizes their tolerances."""

    @property
    def feedable(self) -> Arrays:
        return {**self.inputs, **self.intermediates}

    @property
    def batch_size(self) -> int:
        """The size of the first axis if all inputs and outputs agree on it, and otherwise 1."""
        tensors = (*self.feedable.values(), *self.outputs.values())
        sizes = {len(values) for values in tensors if values.ndim}
        return sizes.pop() if len(sizes) == 1 else 1

    @property
    def has_images(self) -> bool:
        return any(values.ndim > 3 for values in self.feedable.values())

    def rows(self, start: int, stop: int) -> "GoldenTensors":
        """Returns a part of the batch."""
        sides = (self.inputs, self.intermediates, self.outputs)
        return GoldenTensors(
            *({name: v[start:stop] if v.ndim else v for name, v in side.items()} for side in sides)
        )


def read_golden(
    folder: Path, plan: TargetPlan, is_fed: Callable[[str], bool]
) -> list[GoldenTensors]:
    """Reads each run of the golden in `folder`. `is_fed` selects the intermediates to feed."""
    first: dict[Role, dict[str, np.ndarray]] = {role: {} for role in Role}
    behind = set(plan.behind.values())
    with open_stored(folder) as stored:
        for tensor in (tensor for tensor in stored.tensors() if tensor.is_recorded):
            name, role = tensor.names[0], tensor.role
            is_needed = role is Role.INTERMEDIATE and (name in behind or is_fed(name))
            if role is Role.INPUT or name in plan.tolerances or is_needed:
                first[role][name] = tensor.read()
        runs = [Run(*first.values()), *stored.later_runs(first)]
    others = {*plan.tolerances, *first[Role.INPUT]}
    fed = [name for name in first[Role.INTERMEDIATE] if name not in others and is_fed(name)]
    return [
        GoldenTensors(
            run.inputs,
            {name: run.intermediates[name] for name in fed},
            {name: values for name, values in all_outputs(run).items() if name in plan.tolerances},
            {name: values for name, values in run.intermediates.items() if name in behind},
        )
        for run in runs
        if all(name in run.intermediates for name in fed)
    ]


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
        files={file.label: file.path for file in target.files} if target.more_files else {},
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
