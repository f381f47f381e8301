import argparse
import re
import textwrap
from pathlib import Path

from persistor.cli.inspect import tag_list
from persistor.cli.options import add_custom_objects_option, add_manifest_option
from persistor.files import shown
from persistor.urls import public_url


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=_local_path, metavar="MODEL", help="the model's file or folder")
    add_manifest_option(parser)
    add("--name", help="the entry's name; default: the model's name")
    add(
        "--inputs",
        type=_local_path,
        metavar="PATH",
        help="real data to feed: an .npz, an .npy, or a folder of pictures or WAV files",
    )
    add("--signature", help="the signature of a SavedModel")
    add("--tags", type=tag_list, help='the tags of a SavedModel, separated by commas; "" for none')
    add("--weights", type=_local_path, metavar="FILE", help="the weights for a Keras architecture")
    add_custom_objects_option(parser)
    add("--trust", action="store_true", help="let the model run code of its own")


def _local_path(text: str) -> Path:
    if re.match(r"\w{2,}://", text):
        raise argparse.ArgumentTypeError(
            f"{public_url(text)} is a URL. Download the file first, or write an entry with "
            "`model: {url: ...}` by hand."
        )
    return Path(text)


def run(arguments: argparse.Namespace) -> int:
    # These load TensorFlow, which `--help` does not need.
    from persistor.graphdef.tensorflow import silenced_stderr
    from persistor.jobs.add import add_entry, relative_path

    manifest = arguments.manifest
    custom_objects = {
        key: f"{relative_path(file, manifest)}:{name}"
        for key, file, name in arguments.custom_objects
    }
    options = {
        "signature": arguments.signature or None,
        "tags": arguments.tags,  # An empty list selects the graph that has no tags.
        "weights": arguments.weights and relative_path(arguments.weights, manifest),
        "custom_objects": custom_objects or None,
        "trust": arguments.trust or None,
    }
    given = {key: value for key, value in options.items() if value is not None}
    with silenced_stderr():
        text = add_entry(manifest, arguments.model, arguments.name, given, arguments.inputs)
    print(f"Added to {shown(manifest)}:\n\n{textwrap.indent(text, '    ')}\n")
    print("Check the entry: any shape or value that the model does not specify is a guess.")
    if "range: [0, 255]" in text:
        print("Pictures are fed as 0 to 255. If the model was trained otherwise, change `range`.")
    if "samples: " in text:
        print("Each clip is cut or padded to `samples`. To stream a long one, use `per_run`.")
    return 0
