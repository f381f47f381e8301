"""`persistor check`: runs today's models on the stored inputs, and compares. It writes nothing."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from persistor.compare import Tolerance, ToleranceFor, compare_all
from persistor.compare.tolerance import EXACT
from persistor.errors import FixtureError, PersistorError, listed
from persistor.fixtures.causes import Damaged
from persistor.fixtures.fixture import FixtureData, Run, all_outputs
from persistor.fixtures.layout import Role
from persistor.fixtures.record import Provenance, Record, current_environment
from persistor.fixtures.store import Store
from persistor.fixtures.stored import open_stored
from persistor.goldens.behind import with_behind
from persistor.goldens.causes import (
    Freshness,
    StillWithinTolerance,
    StoredText,
)
from persistor.goldens.diff import MODEL_KEYS, Golden, GoldenDiff
from persistor.goldens.freshness import Assessment, assess, could_not_start
from persistor.goldens.sources import SourceFinder
from persistor.goldens.weakness import weak_outputs
from persistor.jobs import JobOptions
from persistor.manifest.loading import FailedEntry
from persistor.manifest.spec import FixtureSpec
from persistor.models.protocol import Model
from persistor.results import Result, ResultKey, Results, Status
from persistor.workers.scheduler import run_tasks
from persistor.workers.tasks import Step, Task

if TYPE_CHECKING:
    from persistor.goldens.feeds import Feeds
    from persistor.goldens.runs import Player

_REMEDY = "Run `persistor generate`."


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
    from persistor.goldens.runs import Player
    from persistor.jobs.check_diagnosis import diagnose

    old, behind = Golden(_read_golden(folder), record.provenance), record.provenance.behind
    with open_spec(spec, found.sources) as model:
        names = output_names(spec, model)
        outputs, listed_tolerance = list(names.values()), spec.tolerances(names)

        def tolerance_for(name: str) -> Tolerance:
            return options.tolerance.over(listed_tolerance(name))

        _check_same_outputs(outputs, found, record)
        feeds = _stored_feeds(spec, found, old, model, outputs)
        saturating = list(dict.fromkeys(end.output for end in behind.values()))
        player = Player(model, feeds, outputs, spec.intermediates, saturating)
        new = _played_again(player, old.fixture, tolerance_for)
        diff = GoldenDiff(old, new, evidence=options.evidence)
        allowed = spec.allowed_weak(old.fixture.predictions, names)
        warnings = (
            *(found.sources.download.warnings if found.sources.download else ()),
            *map(StoredText, record.provenance.warnings),
            *player.first.warnings,
            *weak_outputs(old.fixture, behind, with_behind(tolerance_for, behind), allowed),
        )
        result = Result(
            spec.name,
            Status.FAILED if diff.failures else Status.PASSED,
            causes=diff.failure_causes(diff.failures),
            warnings=warnings,
            tensors=diff.outputs_and_failures,
            repairs=player.first.repairs,
        )
        if diff.failures and not found.changes.damage:
            result = diagnose(result, player, diff, allow_rounding=options.allow_rounding)
        if result.status is Status.FAILED or found.freshness is Freshness.STALE:
            now = replace(
                _provenance(player), recipe=spec.describe(), sources=found.sources.digests
            )
            result = _explain(result, GoldenDiff(old, Golden(new.fixture, now)))
    if not found.changes.damage:
        return result
    status = Status.FAILED if result.status is Status.FAILED else Status.ERROR
    causes = (*diff.failure_causes(diff.failures), Damaged(found.changes.damage, "the golden"))
    return replace(result, status=status, causes=causes)


def _read_golden(folder: Path) -> FixtureData:
    """Reads the tensors that fixture.json lists, and ignores any others in the folder."""
    try:
        with open_stored(folder) as stored:
            arrays = {
                role: {t.names[0]: t.read() for t in stored.tensors([role]) if t.is_recorded}
                for role in Role
            }
            return stored.with_values(arrays)
    except FixtureError as error:
        raise FixtureError(f"{error} Restore it, or run `persistor generate`.") from error


def _check_same_outputs(outputs: Sequence[str], found: Assessment, record: Record) -> None:
    if set(stored := record.names(Role.PREDICTION)) != set(outputs):
        raise FixtureError(
            f"the golden was made from other outputs ({listed(stored)}) than the entry lists "
            f"({listed(outputs)}). {_REMEDY}"
        )
    if "intermediates" in found.changes.entry_keys:
        raise FixtureError(f"the golden was made with other intermediates. {_REMEDY}")


def _stored_feeds(
    spec: FixtureSpec, found: Assessment, golden: Golden, model: Model, outputs: Sequence[str]
) -> "Feeds":
    """Returns the golden's inputs. Raises if the manifest entry now produces different inputs."""
    from persistor.goldens.feeds import Feeds, check_all_fed, feeds_of
    from persistor.inputs.fitting import fit

    changes, stored = found.changes, golden.fixture
    if keys := [key for key in ("runs", "state") if key in changes.entry_keys]:
        raise FixtureError(f"the golden was made with another value of `{keys[0]}`. {_REMEDY}")
    edits = (
        changes.has_no_entry or changes.input_files or {*changes.entry_keys} & {*spec.input_keys}
    )
    if edits and (other := _other_inputs(feeds_of(spec, model, outputs), golden)):
        raise FixtureError(
            f"the golden was made from other inputs than the entry now gives ({listed(other)}). "
            f"{_REMEDY}"
        )
    runs: list[Run] = [stored, *stored.later_runs]
    per_run = {
        name: [fit(run.inputs[name], tensor) for run in runs]
        for name, tensor in zip(stored.inputs, map(model.find_input, stored.inputs), strict=True)
    }
    check_all_fed(model, outputs, per_run)
    # The rest of the stored state is inside the model, which carries it by itself.
    state = {name: output for name, output in stored.state.items() if name in per_run}
    first = {name: values[0] for name, values in per_run.items()}
    return Feeds(first, per_run, state=state, runs=len(runs), place=spec.key_place)


def _other_inputs(feeds: "Feeds", golden: Golden) -> list[str]:
    """Returns the inputs for which `feeds` gives other values than the golden has."""
    runs: list[Run] = [golden.fixture, *golden.fixture.later_runs]
    ranged, ranges = [tensor.name for tensor in feeds.ranged], golden.provenance.ranges
    if feeds.runs not in (None, len(runs)) or (ranges is not None and bool(ranges) != bool(ranged)):
        return list(feeds.per_run) or ranged or list(feeds.first)
    other = list(feeds.first.keys() - runs[0].inputs.keys())
    for number, run in enumerate(runs):
        # Only the model can tell what these inputs get after the first run.
        unknown = {*ranged, *feeds.state} if number else ()
        stored = {name: values for name, values in run.inputs.items() if name not in unknown}
        results = compare_all(stored, feeds.of_run(number, {}), lambda _: EXACT)
        other += [result.name for result in results if not result.passed]
    return list(dict.fromkeys(other))


def _played_again(player: "Player", golden: FixtureData, tolerance_for: ToleranceFor) -> Golden:
    """Runs the model on the inputs of `golden`, and keeps the tensors that can be compared."""
    stored, feeds = all_outputs(golden), player.feeds
    played = player.play(feeds.of_run(number, {}) for number in range(1 + len(golden.later_runs)))
    first, *later = (
        Run(
            old.inputs,
            run.predictions,
            {n: v for n, v in run.intermediates.items() if n in stored or n in player.behind},
        )
        for old, run in zip([golden, *golden.later_runs], played, strict=True)
    )
    tolerances = {name: tolerance_for(name) for name in stored}
    fixture = FixtureData(
        **vars(first), tolerances=tolerances, later_runs=later, state=golden.state
    )
    return Golden(fixture, Provenance(behind=player.behind))


def _provenance(player: "Player") -> Provenance:
    from persistor.execution.session import current_settings
    from persistor.graphdef.fingerprint import fingerprint_tensors

    fed = player.feeds.first
    frozen = player.model.freeze(fed, player.fetched)
    prints = fingerprint_tensors(frozen.graph, [*player.outputs, *frozen.state.values()], fed)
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
