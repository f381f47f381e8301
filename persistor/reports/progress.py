"""Shows a job's results as they come, and writes its reports, also after an interruption."""

import contextlib
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from tqdm import tqdm

from persistor.errors import PersistorError
from persistor.reports.terminal import is_noteworthy, result_text
from persistor.reports.wording import counts_text
from persistor.reports.writing import ReportOptions, refuse_unwritable, write_reports
from persistor.results import Result, ResultKey, Results, Status, Unfinished

# Bounds the memory of a run in which everything fails, and the size of its page.
_RESULTS_WITH_PICTURES = 100


def follow(
    job: Results,
    keys: Sequence[ResultKey],
    options: ReportOptions,
    faults: Sequence[Result] = (),
    unreported: Callable[[], Iterable[Result]] = tuple,
) -> list[Result]:
    """The job's results. `keys` are those to come; `faults` belong to no fixture, and fail the run.

    After an interruption, `unreported` gives the results of work that is known to have been done.
    """
    refuse_unwritable(options)
    out, started = options.terminal, time.perf_counter()
    done: dict[ResultKey, Result] = {}
    with_pictures = 0
    try:
        with (
            contextlib.closing(job),
            tqdm(total=len(keys), unit=" fixtures", leave=False, disable=None) as progress,
        ):
            for result in job:
                if any(t.evidence and t.evidence.pictures for t in result.tensors):
                    with_pictures += 1
                is_kept_whole = with_pictures <= _RESULTS_WITH_PICTURES
                done[result.key] = result if is_kept_whole else _without_pictures(result)
                if _is_shown(result, options):
                    progress.write(result_text(result), out)
                    out.flush()
                progress.update()
    except (KeyboardInterrupt, PersistorError):
        for result in unreported():
            # The signal may have reached its worker first.
            if result.key not in done or done[result.key].crashed:
                done[result.key] = result
                print(result_text(result), file=out)
        # An interrupted run's reports must not look like a clean one's.
        for key in keys:
            done.setdefault(key, key.result(Status.ERROR, Unfinished()))
        write_reports(_in_order(done.values(), keys), options, faults)
        raise
    results = _in_order(done.values(), keys)
    print(f"{counts_text(results)} in {time.perf_counter() - started:.1f} s", file=out)
    write_reports(results, options, faults)
    return results


def _is_shown(result: Result, options: ReportOptions) -> bool:
    if options.creating_is_routine and result.status is Status.CREATED:
        return options.verbose or bool(result.warnings)
    return options.verbose or is_noteworthy(result)


def _in_order(results: Iterable[Result], keys: Sequence[ResultKey]) -> list[Result]:
    position = {key.name: index for index, key in enumerate(keys)}
    return sorted(results, key=lambda r: (position.get(r.name, len(keys)), *(part or "" for part in r.key[1:])))


def _without_pictures(result: Result) -> Result:
    tensors = (
        replace(tensor, evidence=tensor.evidence and replace(tensor.evidence, pictures=()))
        for tensor in result.tensors
    )
    return replace(result, tensors=tuple(tensors))
