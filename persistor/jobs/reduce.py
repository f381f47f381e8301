"""`persistor reduce`: turns a fixture that fails on a runtime into a small bug report."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from persistor.divergence.causes import combined
from persistor.downloads.cache import find_stored_model
from persistor.errors import PersistorError, UsageError, listed
from persistor.files import shown
from persistor.fixtures.layout import fixtures_under
from persistor.fixtures.ownership import OverwriteError, check_output_folder, check_owner
from persistor.fixtures.record import REDUCE, Provenance
from persistor.fixtures.store import Store
from persistor.jobs import JobOptions
from persistor.jobs.replay import resolve_runtimes, unavailable
from persistor.jobs.replay_tasks import FixtureOnRuntime, journal_files, resumable_task
from persistor.reports.sentences import sentence
from persistor.results import Result, ResultKey, Results, Status
from persistor.runtimes.model_files import TENSORFLOW
from persistor.runtimes.spec import RuntimeSpec
from persistor.workers.scheduler import run_tasks


def reduce(
    folder: Path, runtimes: Sequence[str], out: Path, options: JobOptions
) -> tuple[ResultKey, Results]:
    """Checks the arguments. Returns the only result's key, and a generator of that result."""
    spec, *others = resolve_runtimes(runtimes, options)
    if others:
        raise UsageError(
            "reduce takes one --runtime, since each runtime fails in its own way. Run the command "
            "once for each runtime."
        )
    if spec.name == TENSORFLOW:
        raise UsageError(
            "reduce compares a runtime with TensorFlow, so pass a --runtime other than TensorFlow."
        )
    inside = fixtures_under(folder)
    if list(inside) != ["."]:
        hint = (
            f" Pass one of the fixtures inside that folder: {listed(inside, 3)}." if inside else ""
        )
        raise UsageError(f"{shown(folder)} is not a fixture's folder.{hint}")
    if out.resolve() == folder.resolve():
        raise UsageError(f"-o {shown(out)} is the fixture itself. Pass a new folder to -o.")
    check_output_folder(out.resolve().parent)
    if out.is_file():
        raise UsageError(f"-o {shown(out)} is a file. Pass a new folder to -o.")
    try:
        check_owner(out, REDUCE, "Pass a new folder to -o.")
    except OverwriteError as error:
        raise UsageError(str(error)) from error
    key = ResultKey(shown(folder), spec.name)
    return key, _run(key, folder.absolute(), spec, out.resolve(), options)


def _run(
    key: ResultKey, folder: Path, spec: RuntimeSpec, out: Path, options: JobOptions
) -> Results:
    try:
        model = find_stored_model(folder, options.fetch)
    except (PersistorError, OSError) as error:
        yield unavailable(key, error)
        return
    work = partial(_reduce, FixtureOnRuntime(key, model, spec, options), out)
    with journal_files() as journals:
        task = resumable_task(
            key, work, next(journals), lambda result: [result], after_timeout=True
        )
        yield from run_tasks([task], replace(options.execution, jobs=1))


def _reduce(case: FixtureOnRuntime, out: Path, journal: Path) -> Result:
    # These load TensorFlow, which only a worker should do.
    from persistor.divergence.bug_report import write_report
    from persistor.divergence.reduction import reduce_fixture
    from persistor.execution.session import current_settings
    from persistor.fixtures.record import current_environment

    small = reduce_fixture(case.open(), case.key, journal, names_op=True)
    op, place = small.divergence, ""
    if op:
        place = f" at '{op.node}' ({op.op})" if op.confirmed else f", perhaps at {op.op}"
    provenance = Provenance(
        environment=current_environment(current_settings()),
        notes=(f"Made by `persistor reduce` to show a runtime's bug{place}.",),
        warnings=tuple(map(sentence, small.warnings)),
    )
    reduced = write_report(Store(out.parent, REDUCE), out.name, small, case.runtime, provenance)
    return replace(
        case.key.result(Status.CREATED, reduced),
        warnings=small.warnings,
        tensors=small.rounded,
        root_cause=combined(*small.notes),
        faulty_ops=(op,) if op and not small.rounded else (),
    )
