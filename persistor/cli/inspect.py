"""`persistor inspect`: what a model takes, gives and holds."""

import argparse
from pathlib import Path

from persistor.cli.commands import Commands
from persistor.cli.options import add_custom_objects_option
from persistor.errors import UsageError
from persistor.files import shown, write_atomically

_STANDARD_OUTPUT = "-"


def add_parser(commands: Commands) -> None:
    purpose = "show a model's inputs, outputs, ops, parameters, collections and fingerprints"
    parser = commands.add_parser("inspect", help=purpose, description=f"{purpose.capitalize()}.")
    parser.add_argument(
        "model",
        nargs="?",
        metavar="MODEL",
        help="a frozen graph, a SavedModel, a checkpoint or a Keras file",
    )
    parser.add_argument(
        "--json",
        nargs="?",
        const=_STANDARD_OUTPUT,
        metavar="FILE",
        help="print JSON in place of text, or write it to FILE as well",
    )
    parser.add_argument("--signature", help="a SavedModel's signature (default: serving_default)")
    parser.add_argument(
        "--tags",
        type=tag_list,
        help='a SavedModel\'s tags, with commas between; "" for none (default: serve)',
    )
    parser.add_argument("--weights", metavar="FILE", help="the weights for a Keras architecture")
    add_custom_objects_option(parser)
    parser.add_argument("--trust", action="store_true", help="let the model run its own code")
    parser.set_defaults(run=run)


def tag_list(text: str) -> list[str]:
    return [tag.strip() for tag in text.split(",") if tag.strip()]


def run(arguments: argparse.Namespace) -> int:
    model, target = _model_and_target(arguments)
    # Only now, since these load TensorFlow.
    from persistor.graphs.inspected import Options
    from persistor.jobs.inspect import inspect_model
    from persistor.reports.inspection import inspection_json, inspection_text

    options = Options(
        signature=arguments.signature,
        tags=arguments.tags,
        weights=arguments.weights,
        trust=arguments.trust,
    )
    report = inspect_model(model, options, arguments.custom_objects)
    if target == _STANDARD_OUTPUT:
        print(inspection_json(report))
        return 0
    if target is not None:
        write_atomically(Path(target), f"{inspection_json(report)}\n".encode())
    print(inspection_text(report))
    return 0


def _model_and_target(arguments: argparse.Namespace) -> tuple[Path, str | None]:
    model, target = arguments.model, arguments.json
    if model is None:
        if target in (None, _STANDARD_OUTPUT):
            raise UsageError("inspect needs a MODEL: a model's file or folder.")
        return Path(target), _STANDARD_OUTPUT  # In `--json MODEL`, the option took the model.
    if target not in (None, _STANDARD_OUTPUT):
        file = Path(target).resolve()
        if file.is_dir() or file in (Path(p).resolve() for p in (model, arguments.weights) if p):
            raise UsageError(f"--json would overwrite {shown(file)}. Name another file.")
    return Path(model), target
