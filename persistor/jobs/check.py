"""`persistor check`: runs today's models on the stored inputs, and compares. It writes nothing."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from persistor.compare import Tolerance, ToleranceFor, compare_all, failures, weak_goldens
from persistor.compare.tolerance import EXACT
from persistor.errors import FixtureError, PersistorError, listed
from persistor.fixtures.causes import Damaged
from persistor.fixtures.fixture import FixtureData, all_outputs, arrays_of
from persistor.fixtures.layout import Role
from persistor.fixtures.record import Provenance, Record, current_environment
from persistor.fixtures.store import Store
from persistor.fixtures.stored import open_stored
from persistor.goldens.causes import (
    Freshness,
    StillWithinTolerance,
    StoredText,
    TooLargeToDiagnose,
)
from persistor.goldens.diff import MODEL_KEYS, Golden, GoldenDiff
from persistor.goldens.freshness import Assessment, assess, could_not_start
from persistor.goldens.sources import SourceFinder
from persistor.jobs.options import JobOptions
from persistor.manifest.loading import FailedEntry
from persistor.manifest.spec import FixtureSpec
from persistor.models.protocol import Model
from persistor.results import Result, ResultKey, Results, Status
from persistor.tensors import Arrays
from persistor.workers.scheduler import run_tasks
from persistor.workers.tasks import Step, Task

_REMEDY = "Run `persistor generate`."
# Looking for rounding needs the weights in float64, and a graph holds at most 2 GiB.
_MOST_BYTES_TO_DIAGNOSE, _MOST_BYTES_ON_REQUEST = 2**29, 2**30


def check(specs: Iterable[FixtureSpec | FailedEntry], store: Store, options: JobOptions) -> Results:
    finder = SourceFinder(options.fetch)
    return run_tasks((_step(spec, finder, store, options) for spec in specs), options.execution)


def _step(
    spec: FixtureSpec | FailedEntry, finder: SourceFinder, store: Store, options: JobOptions
) -> Step:
    if isinstance(spec, FailedEntry):
        return ResultKey(spec.name).error(spec.error, spec.place)
    try:
        found, folder = assess(spec, finder.find(spec), store), store.folder(spec.name)
        record = found.stored_record(folder)
    except (PersistorError, OSError) as error:
        return could_not_start(spec, error)
    work = functools.partial(_check_one, spec, found, record, folder, options)
    return Task(ResultKey(spec.name), work, spec.place(), spec.group)


def _check_one(
    spec: FixtureSpec, found: Assessment, record: Record, folder: Path, options: JobOptions
) -> Result:
    """Runs one model on its stored inputs in a worker, and compares the outputs with the golden."""
    from persistor.goldens.opening import open_spec, output_names

    old = Golden(_read_golden(folder, record), record.provenance)
    with open_spec(spec, found.sources) as model:
        names = output_names(spec, model)
        outputs, listed_tolerance = list(names.values()), spec.tolerances(names)

        def tolerance_for(name: str) -> Tolerance:
            return options.tolerance.over(listed_tolerance(name))

        _check_same_outputs(outputs, found, record)
        inputs = _stored_inputs(spec, found, old.fixture, model, outputs)
        computed = model.run(inputs, outputs, spec.intermediates)
        stored = all_outputs(old.fixture)
        intermediates = {n: v for n, v in computed.intermediates.items() if n in stored}
        tolerances = {name: tolerance_for(name) for name in stored}
        new = FixtureData(
            old.fixture.inputs, computed.predictions, intermediates, tolerances=tolerances
        )
        diff = GoldenDiff(old, Golden(new), evidence=options.evidence)
        allowed = spec.allowed_weak(old.fixture.predictions, names)
        warnings = (
            *(found.sources.download.warnings if found.sources.download else ()),
            *map(StoredText, record.provenance.warnings),
            *computed.warnings,
            *weak_goldens(old.fixture.predictions, tolerance_for, allowed),
        )
        result = Result(
            spec.name,
            Status.FAILED if diff.failures else Status.PASSED,
            causes=failures(diff.failures),
            warnings=warnings,
            tensors=diff.outputs_and_failures,
            repairs=computed.repairs,
        )
        if diff.failures and not found.changes.damage:
            result = _diagnose(result, model, inputs, diff, tolerance_for, options.allow_rounding)
        if result.status is Status.FAILED or found.freshness is Freshness.STALE:
            now = replace(_provenance(model, inputs, outputs), recipe=spec.describe())
            now = replace(now, sources=found.sources.digests)
            result = _explain(result, GoldenDiff(old, Golden(new, now)))
    if not found.changes.damage:
        return result
    status = Status.FAILED if result.status is Status.FAILED else Status.ERROR
    causes = (*failures(diff.failures), Damaged(found.changes.damage, "the golden"))
    return replace(result, status=status, causes=causes)


def _read_golden(folder: Path, record: Record) -> FixtureData:
    """Reads the tensors that fixture.json lists, and ignores any others in the folder."""
    try:
        with open_stored(folder) as stored:
            found = stored.load()
    except FixtureError as error:
        raise FixtureError(f"{error} Restore it, or run `persistor generate`.") from error
    inputs, predictions, intermediates = (
        {name: arrays_of(found, role)[name] for name in record.names(role)} for role in Role
    )
    return replace(found, inputs=inputs, predictions=predictions, intermediates=intermediates)


def _check_same_outputs(outputs: Sequence[str], found: Assessment, record: Record) -> None:
    if set(stored := record.names(Role.PREDICTION)) != set(outputs):
        raise FixtureError(
            f"the golden was made from other outputs ({listed(stored)}) than the entry lists "
            f"({listed(outputs)}). {_REMEDY}"
        )
    if "intermediates" in found.changes.entry_keys:
        raise FixtureError(f"the golden was made with other intermediates. {_REMEDY}")


def _stored_inputs(
    spec: FixtureSpec, found: Assessment, golden: FixtureData, model: Model, outputs: Sequence[str]
) -> Arrays:
    """Returns the golden's inputs. Raises if the manifest entry now produces different inputs."""
    from persistor.goldens.opening import check_all_fed, make_inputs
    from persistor.inputs.fitting import fit

    changes = found.changes
    if changes.has_no_entry or changes.input_files or {*changes.entry_keys} & {*spec.input_keys}:
        made = make_inputs(spec, model, outputs)
        other = [t.name for t in compare_all(golden.inputs, made, lambda _: EXACT) if not t.passed]
        if other := other + [name for name in made if name not in golden.inputs]:
            raise FixtureError(
                "the golden was made from other inputs than the entry now gives "
                f"({listed(other)}). {_REMEDY}"
            )
    inputs = {name: fit(values, model.find_input(name)) for name, values in golden.inputs.items()}
    check_all_fed(model, outputs, inputs)
    return inputs


def _diagnose(
    result: Result,
    model: Model,
    inputs: Arrays,
    diff: GoldenDiff,
    tolerance_for: ToleranceFor,
    allow_rounding: bool,
) -> Result:
    """Finds out whether rounding explains a failure, and otherwise which op is at fault."""
    from persistor.divergence.changed_model import model_divergence
    from persistor.divergence.verdict import with_harmless_marked
    from persistor.execution.subgraphs import Subgraph
    from persistor.graphdef.outlines import external_weight_bytes, with_weights

    golden = diff.old.fixture
    expected, actual = all_outputs(golden), all_outputs(diff.new.fixture)
    both = [name for name in expected if name in actual]
    fetched = list(golden.predictions) if model.runs_frozen_graph else both
    outline = model.freeze(inputs, fetched).graph
    size = external_weight_bytes(outline)
    if size > (_MOST_BYTES_ON_REQUEST if allow_rounding else _MOST_BYTES_TO_DIAGNOSE):
        return replace(result, causes=(*result.causes, TooLargeToDiagnose(size)))
    graph = with_weights(outline)
    subgraph = Subgraph(graph, inputs, both)
    result = with_harmless_marked(
        result, subgraph, expected, actual, tolerance_for, allow_rounding=allow_rounding
    )
    if not result.has_fault:
        return result
    op = model_divergence(replace(golden, inputs=inputs), graph, tolerance_for)
    return replace(result, faulty_ops=(replace(op, is_first=True),) if op else ())


def _provenance(model: Model, inputs: Arrays, outputs: Sequence[str]) -> Provenance:
    from persistor.execution.session import current_settings
    from persistor.graphdef.fingerprint import fingerprint_tensors

    prints = fingerprint_tensors(model.freeze(inputs, outputs).graph, outputs, inputs)
    return Provenance(
        fingerprints={name: fingerprint.digest for name, fingerprint in prints.items()},
        environment=current_environment(current_settings()),
    )


def _explain(result: Result, diff: GoldenDiff) -> Result:
    """Returns `result` with a note on what changed in the model or the libraries."""
    keys = tuple(key for key in diff.changes.entry_keys if key in MODEL_KEYS)
    changes = replace(diff.changes, entry_keys=keys, input_files=())
    if result.status is Status.FAILED:
        return replace(result, root_cause=changes or result.root_cause)
    if not changes.is_stale:
        return result
    changes = replace(changes, environment=())
    if result.rounding:
        return replace(result, root_cause=changes)
    return replace(result, causes=(StillWithinTolerance(changes),))
