"""`persistor inspect`: what a model takes, gives and holds."""

import argparse
import contextlib
import io
import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict
from itertools import starmap
from pathlib import Path
from typing import Any

from persistor.cli.options import add_custom_objects_option
from persistor.errors import ModelError, UsageError, listed
from persistor.files import shown, write_atomically
from persistor.tensors import dtype_name, shape_text

Report = dict[str, Any]

_STANDARD_OUTPUT = "-"
_MOST_SIZES = 30


def add_parser(commands: Any) -> None:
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
    report = _report(model, arguments)
    document = json.dumps(report, indent=2)
    if target == _STANDARD_OUTPUT:
        print(document)
        return 0
    if target is not None:
        write_atomically(Path(target), f"{document}\n".encode())
    print("\n".join(map(_printable, _lines(report))))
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


def _report(model: Path, arguments: argparse.Namespace) -> Report:
    from persistor import graphs
    from persistor.graphdef.tensorflow import silenced_stderr
    from persistor.graphs.inspected import Options, reading
    from persistor.user_code import load_object

    options = Options(
        signature=arguments.signature,
        tags=arguments.tags,
        weights=arguments.weights,
        trust=arguments.trust,
    )
    with silenced_stderr():
        own = {key: load_object(file, name) for key, file, name in arguments.custom_objects}
    options["custom_objects"] = own
    quiet = contextlib.redirect_stdout(io.StringIO())
    with silenced_stderr(), quiet, reading(model, options) as source:
        summary = graphs.summary(source)
        try:
            fingerprints, warnings = graphs.fingerprints(source, summary.outputs), []
        except ModelError as error:  # A model that cannot be frozen is the one most worth a look.
            fingerprints, warnings = {}, [f"no fingerprints: {error}"]
        return {
            "version": 1,
            "model": shown(model),
            "kind": source.kind,
            **asdict(summary),
            "inputs": [{**asdict(i), "dtype": dtype_name(i.dtype)} for i in summary.inputs],
            "parameters": asdict(graphs.count_parameters(source)),
            "variables_to_save": graphs.variables_to_save(source),
            "collections": {
                **{key: [] for key in graphs.collection_defs(source)},
                **graphs.node_names_in_collections(source),
            },
            "assets": graphs.asset_annotations(source),
            "train_ops": graphs.train_ops(source),
            "fingerprints": {name: asdict(found) for name, found in fingerprints.items()},
            "warnings": warnings,
        }


def _lines(report: Report) -> Iterator[str]:
    counts, parameters = report["op_counts"], report["parameters"]
    yield f"{report['model']}: {report['kind']}, {sum(counts.values()):,} nodes"
    yield from _section("Signatures", ([name] for name in report["signatures"]))
    yield from _section("Inputs", map(_input_row, report["inputs"]), always=True)
    yield from _section("Likely outputs", ([name] for name in report["outputs"]), always=True)
    yield from _section("Ops", ([op, f"{count:,}"] for op, count in counts.items()))
    for kind in ("random", "stateful", "unknown"):
        yield from _section(f"{kind.capitalize()} ops", _listing(report[f"{kind}_ops"]))
    total, everything = parameters["total"], parameters["all_variable_elements"]
    yield ""
    if report["kind"] == "frozen graph":
        yield f"Parameters: {total:,}"
    else:
        yield f"Parameters: {total:,} trainable, of {everything:,} values in variables"
    yield from _section("Parameters by scope", _largest(parameters["by_scope"]))
    yield from _section("Parameters by name", _largest(parameters["by_name"]))
    yield from _section("Variables of unknown size", ([n] for n in parameters["uncounted"]))
    if saved := report["variables_to_save"]:
        yield from _section("Variables to save", [[listed(saved, 4)]])
    yield from _section("Collections", _listing(report["collections"]))
    yield from _section("Assets", report["assets"].items())
    yield from _section("Train ops", ([name] for name in report["train_ops"]))
    yield from _section("Fingerprints", starmap(_fingerprint_row, report["fingerprints"].items()))
    yield from _section("Warnings", ([text] for text in report["warnings"]))


def _input_row(spec: Report) -> list[str]:
    default = "has a default" if spec["has_default"] else ""
    return [spec["name"], spec["dtype"], shape_text(spec["shape"]), default]


def _fingerprint_row(name: str, found: Report) -> list[str]:
    return [name, found["digest"], f"inputs: {listed(found['inputs'])}"]


def _listing(names: Mapping[str, list[str]]) -> list[list[str]]:
    return [[key, listed(items, 3) if items else ""] for key, items in names.items()]


def _largest(sizes: Mapping[str, int]) -> list[list[str]]:
    ranked = sorted(sizes.items(), key=lambda item: -item[1])
    rows = [[name, f"{size:,}"] for name, size in ranked[:_MOST_SIZES]]
    if rest := ranked[_MOST_SIZES:]:
        rows.append([f"{len(rest):,} more (see --json)", f"{sum(size for _, size in rest):,}"])
    return rows


def _section(title: str, rows: Iterable[Iterable[str]], *, always: bool = False) -> list[str]:
    table = [list(row) for row in rows] or ([["none"]] if always else [])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
    return ["", title, *lines] if lines else []


def _printable(line: str) -> str:
    """A name in a stranger's model must not steer the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)
