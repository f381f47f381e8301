"""Shows a job's results as they come, and writes the reports that were asked for."""

import contextlib
import os
import re
import sys
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TextIO

from tqdm import tqdm

from persistor.errors import PersistorError, UsageError
from persistor.files import shown
from persistor.fixtures.ownership import FileKind, check_output_file, is_stream, write_output_file
from persistor.reports.json_report import json_report
from persistor.reports.junit import junit_report
from persistor.reports.markdown import markdown_report
from persistor.reports.summary import worst_results_text
from persistor.reports.wording import counts_text, is_noteworthy, result_text
from persistor.results import Crashed, Result, ResultKey, Results, Status, Unfinished
from persistor.suite.labels import Label

STANDARD_OUTPUT = Path("-")

# A report may replace only an earlier report of its own kind, which starts like this.
_KINDS = {
    "json": FileKind(
        "a JSON report", re.compile(rb'\{\s*"version": 1,\s*"(results|cases|target)": ')
    ),
    "junit": FileKind(
        "a JUnit report", re.compile(rb'<\?xml[^>]*>\s*<testsuites name="persistor"')
    ),
    "html": FileKind("an HTML report", re.compile(rb"(?s)<!doctype html>.*?<title>persistor: ")),
    "markdown": FileKind("a Markdown report", re.compile(rb"### persistor\b")),
}
# This bounds the memory of a run in which everything fails, and the size of its HTML page.
_RESULTS_WITH_PICTURES = 100


@dataclass(frozen=True)
class ReportOptions:
    json: Path | None = None
    junit: Path | None = None
    html: Path | None = None
    strict: bool = False
    verbose: bool = False
    creating_is_routine: bool = False
    """Whether to omit the terminal line for each created fixture, as `persistor suite` does."""
    labels: Mapping[str, Label] = field(default_factory=dict)
    """Maps the name of each `persistor suite` fixture to its op, dtype and edge cases."""
    claiming: Collection[str] = ()
    """The names of the runtimes whose file says which ops or dtypes they support."""
    holds_back: bool = False
    """Whether the terminal shows only the worst results, at the end, as a long replay does."""
    markdown: Path | None = None
    command: str = ""
    """The command's name, for the heading of the Markdown report."""

    @property
    def terminal(self) -> TextIO:
        """The stream for messages: stderr if a report goes to stdout, and otherwise stdout."""
        return sys.stderr if STANDARD_OUTPUT in (self.json, self.markdown) else sys.stdout


def follow(
    job: Results,
    keys: Sequence[ResultKey],
    options: ReportOptions,
    unreported: Callable[[], Iterable[Result]] = tuple,
) -> list[Result]:
    """Runs a job, shows its progress, writes its reports, and returns its results.

    `keys` names the results to expect, in the order of the reports. If the job is stopped, the
    reports are still written, and `unreported` gives the results of work that is known to be done.
    """
    check_report_paths(options)
    out, started = options.terminal, time.perf_counter()
    done: dict[ResultKey, Result] = {}
    with_pictures: Counter[bool] = Counter()  # Passes must not use up the room of failures.
    try:
        with (
            contextlib.closing(job),
            tqdm(total=len(keys), unit=" fixtures", leave=False, disable=None) as progress,
        ):
            for result in job:
                with_pictures[result.is_bad()] += _has_pictures(result)
                keeps_pictures = with_pictures[result.is_bad()] <= _RESULTS_WITH_PICTURES
                done[result.key] = result if keeps_pictures else _without_pictures(result)
                if _is_shown(result, options):
                    progress.write(result_text(result), out)
                    out.flush()
                progress.update()
    except (KeyboardInterrupt, PersistorError):
        for result in unreported():
            # A signal may have killed the worker just after it finished.
            if result.key not in done or done[result.key].find(Crashed):
                done[result.key] = result
                print(result_text(result), file=out)
        # The reports of a stopped run must not look like those of a clean one.
        for key in keys:
            done.setdefault(key, key.result(Status.ERROR, Unfinished()))
        write_reports(_in_order(done.values(), keys), options)
        raise
    results = _in_order(done.values(), keys)
    if options.holds_back and (text := worst_results_text(results, options.labels, options.strict)):
        print(text, file=out)
    print(f"{counts_text(results)} in {time.perf_counter() - started:.1f} s", file=out)
    write_reports(results, options)
    return results


def _is_shown(result: Result, options: ReportOptions) -> bool:
    if options.holds_back:
        return False
    if options.creating_is_routine and result.status is Status.CREATED:
        return options.verbose or bool(result.warnings)
    return options.verbose or is_noteworthy(result)


def _in_order(results: Iterable[Result], keys: Sequence[ResultKey]) -> list[Result]:
    """Sorts the results into the order of `keys`. Results with other names come last."""
    position = {key.name: index for index, key in enumerate(keys)}
    return sorted(
        results, key=lambda r: (position.get(r.name, len(keys)), r.runtime or "", r.target or "")
    )


def _has_pictures(result: Result) -> bool:
    return any(t.evidence and (t.evidence.pictures or t.evidence.points) for t in result.tensors)


def _without_pictures(result: Result) -> Result:
    tensors = (
        replace(
            tensor, evidence=tensor.evidence and replace(tensor.evidence, pictures=(), points=())
        )
        for tensor in result.tensors
    )
    return replace(result, tensors=tuple(tensors))


def check_report_paths(options: ReportOptions) -> None:
    """Raises a UsageError if a report's path cannot be written, or would replace another file."""
    if options.json == options.markdown == STANDARD_OUTPUT:
        raise UsageError(
            "--json and --markdown cannot share standard output. Pass a file path to one of these "
            "options."
        )
    taken: dict[Path, str] = {}
    for option, kind in _KINDS.items():
        path: Path | None = getattr(options, option)
        if path == STANDARD_OUTPUT and option not in ("json", "markdown"):
            raise UsageError(
                f"--{option} needs a file. Only --json and --markdown can write to standard output."
            )
        if path is None or path == STANDARD_OUTPUT or is_stream(path):
            continue
        if other := taken.get(path.resolve()):
            raise UsageError(
                f"--{option} and --{other} both name {shown(path)}, so one report would overwrite "
                "the other. Use a different file for each."
            )
        taken[path.resolve()] = option
        if not _is_job_summary(path):
            check_output_file(path, kind, f"--{option}")


def write_reports(results: Sequence[Result], options: ReportOptions) -> None:
    if options.json:
        write_report(options.json, json_report(results))
    if options.junit:
        write_report(options.junit, [junit_report(results, strict=options.strict)])
    if options.html:
        from persistor.reports.html import html_report  # Jinja is slow to import.

        page = html_report(
            results, strict=options.strict, labels=options.labels, claiming=options.claiming
        )
        write_report(options.html, [page])
    if options.markdown:
        summary = markdown_report(
            results,
            options.command,
            strict=options.strict,
            labels=options.labels,
            claiming=options.claiming,
        )
        write_report(options.markdown, [summary])


def write_report(path: Path, chunks: Iterable[bytes]) -> None:
    if path == STANDARD_OUTPUT:
        sys.stdout.writelines(chunk.decode() for chunk in chunks)
    elif _is_job_summary(path):
        with path.open("ab") as summary:
            summary.writelines([b"\n", *chunks] if summary.tell() else chunks)
    else:
        sys.stdout.flush()  # The path may be /dev/stdout.
        write_output_file(path, chunks)


def _is_job_summary(path: Path) -> bool:
    """Whether `path` is the step summary of GitHub Actions, which must be appended to."""
    summary = Path(os.environ.get("GITHUB_STEP_SUMMARY", ""))
    return summary.is_file() and path.resolve() == summary.resolve()
