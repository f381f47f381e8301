import argparse
import shlex
import sys
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np

from persistor.cli.options import reject_options
from persistor.embeddings import BATCH_SIZE, get_tensor_output
from persistor.embeddings.logdir import check_logdir, local_path
from persistor.embeddings.samples import SampleSet, read_data, read_stored, with_labels
from persistor.embeddings.saving import save_embedding, shown_name
from persistor.errors import UsageError
from persistor.fixtures.ownership import check_output_folder
from persistor.manifest.nodes import parse_value
from persistor.tensors import plain_name

_NEED_DATA = ("key", "feed", "preprocess", "batch_size", "signature", "trust")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="MODEL|FIXTURE", type=Path, help="a model (needs --data), or a fixture")
    add("--tensor", required=True, metavar="NAME", help="the tensor or layer")
    add("-o", "--output", required=True, metavar="LOGDIR", help="the log directory")
    add("--data", type=Path, metavar="PATH", help="a folder of images, or a .npy or .npz file")
    add("--key", metavar="NAME", help="the array to feed, in an .npz file that has several")
    add("--labels", type=Path, metavar="FILE", help="a CSV, TSV or .npy file: one row per sample")
    add(
        "--header",
        action=argparse.BooleanOptionalAction,
        help="whether the labels' first row names the columns (default: detected)",
    )
    add(
        "--preprocess",
        metavar="STEPS",
        help="for images, as in a manifest: a preset such as hub, or '{preset: hub, size: 224}'",
    )
    add(
        "--feed",
        action="append",
        type=_constant,
        metavar="NAME=VALUE",
        help="a constant input, such as keep_prob=1 or is_training=false; may be repeated",
    )
    add("--limit", type=_at_least(1), metavar="N", help="take only the first N samples")
    add("--batch-size", type=_at_least(1), metavar="N", help="samples in one run (default: 64)")
    add("--tag", help="the name to show (default: the tensor's)")
    add("--step", type=_at_least(0), default=0, metavar="N", help="a number shown after the tag")
    add("--no-thumbnails", action="store_true", help="draw dots, even if the inputs are images")
    add("--signature", metavar="NAME", help="the signature of a SavedModel")
    add(
        "--trust",
        action="store_true",
        help="allow a model that runs code, writes files or uses the network",
    )


def run(arguments: argparse.Namespace) -> int:
    if arguments.data is None:
        reject_options(arguments, _NEED_DATA, "this option is for a model, and needs --data")
    if arguments.header is not None and arguments.labels is None:
        raise UsageError("--header and --no-header need a labels file. Add --labels FILE.")
    with warnings.catch_warnings(action="ignore"):
        warnings.filterwarnings("default", category=UserWarning, module="persistor")
        warnings.showwarning = _print_warning
        _embed(arguments)
    return 0


def _print_warning(message: Warning | str, *_: object, **__: object) -> None:
    print(f"warning: {message}", file=sys.stderr)


def _embed(arguments: argparse.Namespace) -> None:
    tag = plain_name(arguments.tensor) if arguments.tag is None else arguments.tag
    # The options are validated before the model runs, which may take long.
    name, logdir = shown_name(tag, arguments.step), local_path(arguments.output)
    check_output_folder(logdir)
    check_logdir(logdir)
    if arguments.data is None:
        samples = read_stored(arguments.source, arguments.tensor)
    else:
        samples = read_data(arguments.data, arguments.key)
    if arguments.labels is not None:
        samples = with_labels(samples, arguments.labels, arguments.header, arguments.limit)
    vectors = _vectors(samples, arguments)
    count, table = len(vectors), samples.table
    images = None if arguments.no_thumbnails else samples.images
    save_embedding(
        vectors,
        logdir,
        tag=tag,
        step=arguments.step,
        metadata=table.rows[:count] if table else None,
        metadata_header=table.header if table else None,
        images=None if images is None else images[:count],
    )
    print(f"Wrote '{name}': {count:,} points of {vectors[0].size:,} values.")
    print("To see them at http://localhost:6006/#projector, run:")
    print(f"tensorboard --logdir {shlex.quote(str(logdir))}")


def _vectors(samples: SampleSet, arguments: argparse.Namespace) -> np.ndarray:
    if arguments.data is None:
        return np.asarray(samples.data)[: arguments.limit]
    return get_tensor_output(
        arguments.source,
        samples.data,
        arguments.tensor,
        limit=arguments.limit,
        batch_size=arguments.batch_size or BATCH_SIZE,
        feed=dict(arguments.feed or ()),
        preprocess=arguments.preprocess,
        progress=sys.stderr.isatty(),
        signature=arguments.signature,
        trust=arguments.trust,
    )


def _at_least(least: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be {least} or more")
        return int(text)

    return whole_number


def _constant(text: str) -> tuple[str, object]:
    name, _, value = text.partition("=")
    if not (name and value):
        raise argparse.ArgumentTypeError(f"'{text}' is not NAME=VALUE, as in keep_prob=1")
    try:
        return name.strip(), parse_value(value, name)
    except UsageError as error:
        raise argparse.ArgumentTypeError(str(error)) from error
