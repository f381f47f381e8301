import argparse
import math
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from persistor.compare import ToleranceOverride
from persistor.errors import UsageError
from persistor.files import shown
from persistor.fixtures.store import Store
from persistor.jobs import JobOptions
from persistor.reports.sentences import sentence
from persistor.reports.writing import ReportOptions, follow
from persistor.results import NothingLookedAt, Result, ResultKey, Results, Status
from persistor.workers.tasks import Execution, usable_cores


def add_manifest_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-m", "--manifest", type=Path, default=Path("models.yaml"), metavar="FILE",
        help="the manifest; default: models.yaml",
    )  # fmt: skip


def add_custom_objects_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--custom-objects",
        type=_custom_object,
        action="append",
        default=[],
        metavar="[KEY=]FILE.py:NAME",
        help="a layer or function that is not part of Keras; can be repeated",
    )


def _custom_object(text: str) -> tuple[str, Path, str]:
    found = re.fullmatch(r"(?:([^=/]+)=)?(.+\.py):(\w+)", text)
    if found is None or not Path(found[2]).is_file():
        raise argparse.ArgumentTypeError(
            f"'{text}' must be FILE.py:NAME, and that file must exist."
        )
    return found[1] or found[3], Path(found[2]), found[3]


def add_selection(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", metavar="NAME", help="names or globs; default: all")
    add_manifest_option(parser)
    parser.add_argument(
        "--golden", type=Path, metavar="DIR", help="default: golden/ beside the manifest"
    )


def add_graph_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--no-lift", dest="lift", action="store_false",
        help="do not turn constant data into inputs, so a converter may precompute it",
    )  # fmt: skip
    summary = "keep the inputs' unknown dimensions unknown, and do not fix them to the stored sizes"
    parser.add_argument("--dynamic", action="store_true", help=summary)
    summary = "also run graphs that write files, open connections or call Python"
    parser.add_argument("--trust", action="store_true", help=summary)


def add_rounding_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--allow-rounding", action="store_true",
        help="pass a float tensor that is outside its tolerance, if rounding explains the error",
    )  # fmt: skip


def add_worker_options(
    parser: argparse.ArgumentParser, *, jobs: bool = True, timeout: str = "none"
) -> None:
    add = parser.add_argument_group("workers").add_argument
    if jobs:
        add("-j", "--jobs", type=count, metavar="N", help="workers; default: the usable cores")
    add("--timeout", type=seconds, metavar="SECONDS", help=f"for each fixture; default: {timeout}")
    add("--scheduler", metavar="ADDRESS", help="run on this Dask cluster")


def add_fetch_option(parser: argparse.ArgumentParser) -> None:
    summary = "download models and runtimes that are not in the cache"
    parser.add_argument("--fetch", action="store_true", help=summary)


def add_tolerance_options(
    parser: argparse.ArgumentParser,
    summary: str = "use this {} in place of the stored ones, for this run only",
) -> None:
    for name in ("rtol", "atol"):
        parser.add_argument(f"--{name}", type=_not_negative, help=summary.format(name))


def add_report_options(parser: argparse.ArgumentParser, *, verbose: bool = True) -> None:
    add = parser.add_argument_group("reports").add_argument
    add("--strict", action="store_true", help="exit 1 on skips and warnings too")
    add("--json", type=Path, metavar="FILE", help="write results as JSON; - for standard output")
    add("--junit", type=Path, metavar="FILE", help="write results as JUnit XML")
    add("--html", type=Path, metavar="FILE", help="write results as one HTML page")
    add("--markdown", type=Path, metavar="FILE", help="write a summary; - for standard output")
    if verbose:
        add("-v", "--verbose", action="store_true", help="also print what passed or is unchanged")


def reject_options(arguments: argparse.Namespace, names: Iterable[str], reason: str) -> None:
    """Raises if an option in `names` was given. `reason` tells the user why it does not apply."""
    for name in names:
        value = getattr(arguments, name)
        if value is not None and value is not False:
            raise UsageError(f"--{name.replace('_', '-')} cannot be used here: {reason}.")


def job_options(arguments: argparse.Namespace) -> JobOptions:
    """Builds JobOptions from the arguments, with defaults for options that the command lacks."""
    given = vars(arguments).get
    return JobOptions(
        Execution(given("jobs") or usable_cores(), given("timeout"), given("scheduler")),
        tolerance=ToleranceOverride(given("rtol"), given("atol")),
        fetch=given("fetch", False),
        evidence=given("html") is not None,
        trust=given("trust", False),
        lift=given("lift", True),
        allow_rounding=given("allow_rounding", False),
        dynamic=given("dynamic", False),
        all_ops=given("all_ops", False),
    )


def golden_store(arguments: argparse.Namespace) -> Store:
    root = (arguments.golden or arguments.manifest.parent / "golden").absolute()
    if root.exists() and not root.is_dir():
        raise UsageError(f"{shown(root)} is a file. Pass a folder to --golden.")
    return Store(root)


def report_options(arguments: argparse.Namespace) -> ReportOptions:
    return ReportOptions(
        arguments.json,
        arguments.junit,
        arguments.html,
        arguments.strict,
        getattr(arguments, "verbose", False),
        markdown=arguments.markdown,
        command=arguments.command,
    )


def report(job: Results, names: Iterable[str], arguments: argparse.Namespace) -> int:
    """Runs a job, writes its reports in the order of `names`, and returns the exit status."""
    keys = list(map(ResultKey, names))
    return exit_status(follow(job, keys, report_options(arguments)), arguments)


def exit_status(results: Sequence[Result], arguments: argparse.Namespace) -> int:
    if all(result.status is Status.SKIPPED for result in results):
        print(f"persistor: {sentence(NothingLookedAt())}", file=sys.stderr)
        return 1
    return int(any(result.is_bad(arguments.strict) for result in results))


def _not_negative(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise argparse.ArgumentTypeError(f"'{text}' is not a number, 0 or more")
    return value


def seconds(text: str) -> float:
    if (value := _not_negative(text)) == 0:
        raise argparse.ArgumentTypeError("the number of seconds must be above 0")
    return value


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number, 1 or more")
    return int(text)
