"""`persistor add`: a working entry for a model."""

import argparse
import textwrap
from pathlib import Path

from persistor.cli.commands import Commands
from persistor.cli.inspect import tag_list
from persistor.cli.options import add_custom_objects_option, add_manifest_option
from persistor.files import shown


def add_parser(commands: Commands) -> None:
    summary = "append a working entry for a model to the manifest"
    parser = commands.add_parser("add", help=summary, description=summary)
    parser.add_argument("model", type=Path, metavar="MODEL", help="a model's file or folder")
    add_manifest_option(parser)
    parser.add_argument("--name", help="the entry's name; default: the model's")
    parser.add_argument("--signature", help="of a SavedModel")
    parser.add_argument(
        "--tags", type=tag_list, help='of a SavedModel, separated by commas; "" for none'
    )
    parser.add_argument("--weights", type=Path, metavar="FILE", help="for a Keras architecture")
    add_custom_objects_option(parser)
    parser.add_argument("--trust", action="store_true", help="let the model run code of its own")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from persistor.graphdef.tensorflow import silenced_stderr
    from persistor.jobs.add.job import add_entry, relative_path

    options = {
        "signature": arguments.signature,
        "tags": arguments.tags,
        "weights": arguments.weights,
        "custom_objects": {
            key: f"{relative_path(file, arguments.manifest)}:{name}"
            for key, file, name in arguments.custom_objects
        },
        "trust": arguments.trust,
    }
    with silenced_stderr():
        text = add_entry(arguments.manifest, arguments.model, arguments.name, options)
    print(f"Added to {shown(arguments.manifest)}:\n\n{textwrap.indent(text, '    ')}\n")
    print("Shapes and values that the model leaves open are guesses: look them over.")
    return 0
