import argparse
from pathlib import Path

from persistor.cli.commands import Commands
from persistor.cli.options import add_graph_options, add_job_options, job_options
from persistor.cli.reporting import report
from persistor.fixtures.folders import fixtures_under
from persistor.jobs.export.job import FORMATS, export


def add_parser(commands: Commands) -> None:
    summary = "write the fixtures under a folder in another suite's layout"
    parser = commands.add_parser("export", help=summary, description=summary)
    add = parser.add_argument
    add("folder", type=Path, metavar="DIR", help="a fixture, or a tree of them")
    add("--format", required=True, choices=FORMATS)
    add("-o", "--output", required=True, type=Path, metavar="OUT", help="the folder to write to")
    add("--overwrite", action="store_true", help="also replace what persistor did not export")
    add("--test-prefix", action="store_true", help="name each ONNX test test_*, for onnx's runner")
    add("--prepared", action="store_true", help="for dl4j: the graph that a runtime gets, lifted")
    add_graph_options(parser)
    add_job_options(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    fixtures, options = fixtures_under(arguments.folder), job_options(arguments)
    job = export(
        fixtures,
        arguments.format,
        arguments.output,
        options,
        overwrite=arguments.overwrite,
        test_prefix=arguments.test_prefix,
        prepared=arguments.prepared,
    )
    return report(job, list(fixtures), arguments)
