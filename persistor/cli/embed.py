"""`persistor embed` exports a tensor over a data set to TensorBoard's projector."""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path

from persistor.cli.options import reject_options
from persistor.errors import UsageError
from persistor.jobs.embed import EmbedOptions, embed
from persistor.manifest.nodes import parse_value
from persistor.reports.embedding import embedded_text, plain_warnings

_NEED_DATA = ("key", "feed", "preprocess", "batch_size", "signature", "trust")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="MODEL|FIXTURE", type=Path, help="a model with --data, else a fixture")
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
    add("--step", type=_at_least(0), default=0, metavar="N", help="shown after the tag")
    add("--no-thumbnails", action="store_true", help="draw dots, even if the inputs are images")
    add("--signature", metavar="NAME", help="the signature of a SavedModel")
    add(
        "--trust",
        action="store_true",
        help="allow a model that runs code, writes files or uses the network",
    )


def run(arguments: argparse.Namespace) -> int:

    if arguments.data is None:
        reject_options(arguments, _NEED_DATA, "it is for a model, and needs --data")
    if arguments.header is not None and arguments.labels is None:
        raise UsageError("--header and --no-header describe the file of --labels. Name one.")
    options = EmbedOptions(
        source=arguments.source,
        tensor=arguments.tensor,
        logdir=arguments.output,
        data=arguments.data,
        key=arguments.key,
        labels=arguments.labels,
        has_header=arguments.header,
        preprocess=arguments.preprocess,
        feed=dict(arguments.feed or ()),
        limit=arguments.limit,
        batch_size=arguments.batch_size,
        tag=arguments.tag,
        step=arguments.step,
        thumbnails=not arguments.no_thumbnails,
        signature=arguments.signature,
        trust=arguments.trust,
        progress=sys.stderr.isatty(),
    )
    with plain_warnings():
        embedded = embed(options)
    print(embedded_text(embedded))
    return 0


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
