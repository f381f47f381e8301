import argparse
from pathlib import Path

from persistor.cli.options import add_custom_objects_option
from persistor.errors import UsageError
from persistor.fixtures.ownership import check_output_file, write_output_file
from persistor.jobs.inspect import inspect_model
from persistor.models.protocol import open_options
from persistor.reports.inspection import INSPECTION_FILE, inspection_json, inspection_text

_STANDARD_OUTPUT = "-"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        nargs="?",
        metavar="MODEL",
        help="a TensorFlow or Keras model, or a .tflite, .onnx or OpenVINO .xml file",
    )
    parser.add_argument(
        "--json",
        nargs="?",
        const=_STANDARD_OUTPUT,
        metavar="FILE",
        help="print JSON instead of text; with FILE, print text and write the JSON there",
    )
    parser.add_argument(
        "--signature", help="the signature of a SavedModel or .tflite; default: serving_default"
    )
    parser.add_argument(
        "--tags",
        type=tag_list,
        help='a SavedModel\'s tags, separated by commas; "" for the untagged graph; default: serve',
    )
    parser.add_argument("--weights", metavar="FILE", help="the weights for a Keras architecture")
    add_custom_objects_option(parser)
    parser.add_argument("--trust", action="store_true", help="let the model run its own code")


def tag_list(text: str) -> list[str]:
    return [tag.strip() for tag in text.split(",") if tag.strip()]


def run(arguments: argparse.Namespace) -> int:
    model, json_path = arguments.model, arguments.json
    if model is None:
        if json_path in (None, _STANDARD_OUTPUT):
            raise UsageError("inspect needs a MODEL: a model's file or folder.")
        # In `inspect --json MODEL`, argparse gives the model to the option.
        model, json_path = json_path, _STANDARD_OUTPUT
    json_file = None if json_path in (None, _STANDARD_OUTPUT) else Path(json_path)
    if json_file:
        check_output_file(json_file, INSPECTION_FILE, "--json")
    options = open_options(
        signature=arguments.signature,
        tags=arguments.tags,
        weights=arguments.weights,
        trust=arguments.trust,
    )
    report = inspect_model(Path(model), options, arguments.custom_objects)
    if json_file:
        write_output_file(json_file, [f"{inspection_json(report)}\n".encode()])
    print(inspection_json(report) if json_path == _STANDARD_OUTPUT else inspection_text(report))
    return 0
