"""`persistor embed`: a tensor over a data set, for TensorBoard's projector."""

import argparse
import shlex
import sys
import warnings
from pathlib import Path
from typing import Any

from persistor.errors import UsageError

_NEED_DATA = ("key", "feed", "preprocess", "batch_size", "signature", "trust")


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "embed",
        help="a tensor over a data set, for TensorBoard's projector",
        description="Collects a tensor of a model over a data set, or takes one from a fixture, "
        "and writes it for TensorBoard's projector.",
    )
    add = parser.add_argument
    add("source", metavar="MODEL|FIXTURE", type=Path, help="a model with --data, else a fixture")
    add("--tensor", required=True, metavar="NAME", help="the tensor or layer")
    add("-o", "--output", required=True, metavar="LOGDIR", help="the log directory")
    add("--data", type=Path, metavar="PATH", help="a folder of images, or a .npy or .npz file")
    add("--key", metavar="NAME", help="the array to feed, in an .npz file that has several")
    add("--labels", type=Path, metavar="FILE", help="a CSV, TSV or .npy file: a row a sample")
    add(
        "--header",
        action=argparse.BooleanOptionalAction,
        help="whether the labels' first row names the columns (default: worked out)",
    )
    add(
        "--preprocess",
        metavar="STEPS",
        help="for images, as in a manifest: a preset such as hub, or '{preset: hub, size: 224}'",
    )
    add(
        "--feed",
        action="append",
        type=_switch,
        metavar="NAME=VALUE",
        help="a switch, such as keep_prob=1 or is_training=false; may be repeated",
    )
    add("--limit", type=_at_least(1), metavar="N", help="take only the first N samples")
    add("--batch-size", type=_at_least(1), metavar="N", help="samples in one run (default: 64)")
    add("--tag", help="the name to show (default: the tensor's)")
    add("--step", type=_at_least(0), default=0, metavar="N", help="shown after the tag")
    add("--no-thumbnails", action="store_true", help="draw dots, even if the inputs are images")
    add("--signature", metavar="NAME", help="the signature of a SavedModel")
    add("--trust", action="store_true", help="allow a model that runs code or writes files")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    if arguments.data is None:
        for name in (name for name in _NEED_DATA if getattr(arguments, name)):
            raise UsageError(f"--{name.replace('_', '-')} is for a model, and needs --data.")
    if arguments.header is not None and arguments.labels is None:
        raise UsageError("--header and --no-header describe the file of --labels. Name one.")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.filterwarnings("default", category=UserWarning, module="persistor")
        warnings.showwarning = _print_warning
        name, (count, width) = _embed(arguments)
    print(f"Wrote '{name}': {count:,} points of {width:,} values.")
    print("To see them at http://localhost:6006/#projector, run:")
    print(f"tensorboard --logdir {shlex.quote(str(Path(arguments.output).expanduser()))}")
    return 0


def _embed(arguments: argparse.Namespace) -> tuple[str, tuple[int, ...]]:
    from persistor.embeddings import get_tensor_output, save_embedding
    from persistor.embeddings.logdir import local_path, refuse_unusable
    from persistor.embeddings.samples import read_data, read_stored, with_labels
    from persistor.embeddings.saving import shown_name
    from persistor.tensors import plain_name

    tag = plain_name(arguments.tensor) if arguments.tag is None else arguments.tag
    # What can be refused is refused before the model runs, which may take long.
    shown_name(tag, arguments.step)
    refuse_unusable(local_path(arguments.output))
    if arguments.data is None:
        samples = read_stored(arguments.source, arguments.tensor)
    else:
        samples = read_data(arguments.data, arguments.key)
    if arguments.labels is not None:
        samples = with_labels(samples, arguments.labels, arguments.header, arguments.limit)
    if arguments.data is None:
        vectors = samples.data[: arguments.limit]
    else:
        vectors = get_tensor_output(
            arguments.source,
            samples.data,
            arguments.tensor,
            limit=arguments.limit,
            feed=dict(arguments.feed or ()),
            preprocess=arguments.preprocess,
            progress=sys.stderr.isatty(),
            signature=arguments.signature,
            trust=arguments.trust,
            **({"batch_size": arguments.batch_size} if arguments.batch_size else {}),
        )
    count, table = len(vectors), samples.table
    has_thumbnails = samples.images is not None and not arguments.no_thumbnails
    name = save_embedding(
        vectors,
        arguments.output,
        tag=tag,
        step=arguments.step,
        metadata=table.rows[:count] if table else None,
        metadata_header=table.header if table else None,
        images=samples.images[:count] if has_thumbnails else None,
    )
    return name, vectors.reshape(count, -1).shape


def _print_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"warning: {message}", file=sys.stderr)


def _at_least(least: int) -> Any:
    def whole_number(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be {least} or more")
        return int(text)

    return whole_number


def _switch(text: str) -> tuple[str, Any]:
    from persistor.manifest.document import parse_document
    from persistor.manifest.values import plain_value

    name, _, value = text.partition("=")
    if not (name and value):
        raise argparse.ArgumentTypeError(f"'{text}' is not NAME=VALUE, as in keep_prob=1")
    try:
        return name.strip(), plain_value(parse_document(value, name))
    except UsageError as error:
        raise argparse.ArgumentTypeError(str(error)) from error
