import argparse
from pathlib import Path

from persistor.cli import options
from persistor.errors import UsageError
from persistor.fixtures.layout import fixtures_under
from persistor.jobs.export import FORMATS, ExportFormat, export

_UNCHANGED_COPY = "this format copies the stored values, tolerances and graph unchanged"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", type=Path, metavar="DIR", help="a fixture, or a folder of fixtures")
    add("--format", required=True, choices=FORMATS)
    add("-o", "--output", required=True, type=Path, metavar="OUT", help="the folder to write to")
    add("--overwrite", action="store_true", help="also replace files persistor did not export")
    add("--test-prefix", action="store_true", help="name each ONNX test test_*, for onnx's runner")
    add("--prepared", action="store_true", help="for dl4j: write the graph that a runtime gets")
    options.add_graph_options(parser)
    options.add_fetch_option(parser)
    options.add_tolerance_options(parser)
    options.add_worker_options(parser)
    options.add_report_options(parser)


def run(arguments: argparse.Namespace) -> int:
    form = ExportFormat(arguments.format, arguments.test_prefix, arguments.prepared)
    if form.name != "dl4j":
        options.reject_options(arguments, ["prepared"], "this option is for --format dl4j")
    if form.name != "onnx":
        options.reject_options(arguments, ["test_prefix"], "this option is for --format onnx")
    if not form.prepares_graph:
        options.reject_options(arguments, ["rtol", "atol", "dynamic"], _UNCHANGED_COPY)
        if not arguments.lift:
            raise UsageError(
                f"--no-lift cannot be used here: {_UNCHANGED_COPY}. Remove that option."
            )
    fixtures, job_options = fixtures_under(arguments.folder), options.job_options(arguments)
    job = export(fixtures, form, arguments.output, job_options, arguments.overwrite)
    return options.report(job, list(fixtures), arguments)
