"""What `persistor inspect` found in a model, as JSON and as text."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import starmap
from typing import TypedDict

from persistor.errors import listed
from persistor.reports.tables import aligned
from persistor.tensors import shape_text

_MOST_SIZES = 30


class _Input(TypedDict):
    name: str
    dtype: str
    shape: tuple[int | None, ...] | None
    has_default: bool


class _Parameters(TypedDict):
    total: int
    by_scope: Mapping[str, int]
    by_name: Mapping[str, int]
    all_variable_elements: int
    uncounted: Sequence[str]


class _Fingerprint(TypedDict):
    digest: str
    inputs: Sequence[str]


class Inspection(TypedDict):
    """The JSON document."""

    version: int
    model: str
    kind: str
    inputs: Sequence[_Input]
    outputs: Sequence[str]
    signatures: Sequence[str]
    op_counts: Mapping[str, int]
    random_ops: Mapping[str, list[str]]
    stateful_ops: Mapping[str, list[str]]
    unknown_ops: Mapping[str, list[str]]
    parameters: _Parameters
    variables_to_save: Sequence[str]
    collections: Mapping[str, list[str]]
    assets: Mapping[str, str]
    train_ops: Sequence[str]
    fingerprints: Mapping[str, _Fingerprint]
    warnings: Sequence[str]


def inspection_json(report: Inspection) -> str:
    return json.dumps(report, indent=2)


def inspection_text(report: Inspection) -> str:
    return "\n".join(map(_printable, _lines(report)))


def _lines(report: Inspection) -> Iterator[str]:
    counts, parameters = report["op_counts"], report["parameters"]
    yield f"{report['model']}: {report['kind']}, {sum(counts.values()):,} nodes"
    yield from _section("Signatures", ([name] for name in report["signatures"]))
    yield from _section("Inputs", map(_input_row, report["inputs"]), always=True)
    yield from _section("Likely outputs", ([name] for name in report["outputs"]), always=True)
    yield from _section("Ops", ([op, f"{count:,}"] for op, count in counts.items()))
    yield from _section("Random ops", _listing(report["random_ops"]))
    yield from _section("Stateful ops", _listing(report["stateful_ops"]))
    yield from _section("Unknown ops", _listing(report["unknown_ops"]))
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


def _input_row(spec: _Input) -> list[str]:
    default = "has a default" if spec["has_default"] else ""
    return [spec["name"], spec["dtype"], shape_text(spec["shape"]), default]


def _fingerprint_row(name: str, found: _Fingerprint) -> list[str]:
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
    return ["", title, *(f"  {line}" for line in aligned(table))] if table else []


def _printable(line: str) -> str:
    """The line with escapes, since a name in a stranger's model must not steer the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)
