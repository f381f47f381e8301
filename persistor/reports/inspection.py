import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import starmap
from typing import TypedDict, cast

from persistor.errors import listed
from persistor.fixtures.ownership import FileKind
from persistor.reports.tables import Block, Paragraph, Table, as_text, code
from persistor.tensors import shape_text

INSPECTION_FILE = FileKind(
    "a JSON report of `inspect`", re.compile(rb'\{\s*"version": 1,\s*"model": ".*",\s*"kind": ')
)

_MOST_SIZES = 30


class _InputJson(TypedDict):
    name: str
    dtype: str
    shape: tuple[int | None, ...] | None
    has_default: bool


class _ParametersJson(TypedDict):
    total: int
    by_scope: Mapping[str, int]
    by_name: Mapping[str, int]
    all_variable_elements: int
    uncounted: Sequence[str]


class _FingerprintJson(TypedDict):
    digest: str
    inputs: Sequence[str]


class Inspection(TypedDict):
    """The result of `persistor inspect`, in the form that `--json` writes."""

    version: int
    model: str
    kind: str
    inputs: Sequence[_InputJson]
    outputs: Sequence[str]
    signatures: Sequence[str]
    op_counts: Mapping[str, int]
    random_ops: Mapping[str, list[str]]
    stateful_ops: Mapping[str, list[str]]
    unknown_ops: Mapping[str, list[str]]
    parameters: _ParametersJson
    variables_to_save: Sequence[str]
    collections: Mapping[str, list[str]]
    assets: Mapping[str, str]
    train_ops: Sequence[str]
    fingerprints: Mapping[str, _FingerprintJson]
    warnings: Sequence[str]


class PortJson(TypedDict):
    index: int | None
    name: str
    aliases: Sequence[str]
    dtype: str | None
    shape: tuple[int | None, ...] | None
    quantisation: Mapping[str, float] | None
    has_default: bool


class FileInspection(TypedDict):
    """The result of `persistor inspect` for a converted file, in the form that `--json` writes."""

    version: int
    model: str
    kind: str
    inputs: Sequence[PortJson]
    outputs: Sequence[PortJson]
    signatures: Sequence[str]
    precision: str | None
    state: Sequence[str]
    possible_state: Mapping[str, list[str]]
    op_counts: Mapping[str, int]


def inspection_json(report: Inspection | FileInspection) -> str:
    return json.dumps(report, indent=2)


def inspection_text(report: Inspection | FileInspection) -> str:
    if "precision" in report:
        return as_text(_file_blocks(cast(FileInspection, report)))
    return as_text(_blocks(report))


def _file_blocks(report: FileInspection) -> Iterator[Block]:
    counts, signatures = report["op_counts"], report["signatures"]
    facts = [report["kind"], report["precision"], counts and f"{sum(counts.values()):,} ops"]
    yield Paragraph(f"{report['model']}: {', '.join(map(str, filter(None, facts)))}")
    marks = (
        name + " (shown here)" * (name == signatures[0] != signatures[-1]) for name in signatures
    )
    yield from _table("Signatures", ([name] for name in marks))
    yield from _table("Inputs, by index", map(_port_row, report["inputs"]), always=True)
    yield from _table("Outputs, by index", map(_port_row, report["outputs"]), always=True)
    yield from _table(
        "State kept between runs", ([n] for n in report["state"]), always=bool(counts)
    )
    title = "Inputs that could be state, with the outputs of the same shape"
    yield from _table(title, _listing(report["possible_state"]))
    yield from _table("Ops", ([op, f"{count:,}"] for op, count in counts.items()))


def _port_row(port: PortJson) -> list[str]:
    steps = port["quantisation"]
    remarks = [
        f"scale {steps['scale']:.8g}, zero point {steps['zero_point']}" if steps else "",
        "has a default" if port["has_default"] else "",
        f"also named {listed(port['aliases'], 3)}" if port["aliases"] else "",
    ]
    index = "-" if port["index"] is None else str(port["index"])
    shape = shape_text(port["shape"])
    return [index, port["name"], port["dtype"] or "?", shape, "; ".join(filter(None, remarks))]


def _blocks(report: Inspection) -> Iterator[Block]:
    counts, parameters = report["op_counts"], report["parameters"]
    yield Paragraph(f"{report['model']}: {report['kind']}, {sum(counts.values()):,} nodes")
    yield from _table("Signatures", ([name] for name in report["signatures"]))
    yield from _table("Inputs", map(_input_row, report["inputs"]), always=True)
    yield from _table("Likely outputs", ([name] for name in report["outputs"]), always=True)
    yield from _table("Ops", ([op, f"{count:,}"] for op, count in counts.items()))
    yield from _table("Random ops", _listing(report["random_ops"]))
    yield from _table("Stateful ops", _listing(report["stateful_ops"]))
    yield from _table("Unknown ops", _listing(report["unknown_ops"]))
    total, everything = parameters["total"], parameters["all_variable_elements"]
    if report["kind"] == "frozen graph":
        yield Paragraph(f"Parameters: {total:,}")
    else:
        yield Paragraph(f"Parameters: {total:,} trainable, of {everything:,} values in variables")
    yield from _table("Parameters by scope", _largest(parameters["by_scope"]))
    yield from _table("Parameters by name", _largest(parameters["by_name"]))
    yield from _table("Variables of unknown size", ([n] for n in parameters["uncounted"]))
    if saved := report["variables_to_save"]:
        yield from _table("Variables to save", [[listed(saved, 4)]])
    yield from _table("Collections", _listing(report["collections"]))
    yield from _table("Assets", report["assets"].items())
    yield from _table("Train ops", ([name] for name in report["train_ops"]))
    yield from _table("Fingerprints", starmap(_fingerprint_row, report["fingerprints"].items()))
    yield from _table("Warnings", ([text] for text in report["warnings"]))


def _input_row(spec: _InputJson) -> list[str]:
    default = "has a default" if spec["has_default"] else ""
    return [spec["name"], spec["dtype"], shape_text(spec["shape"]), default]


def _fingerprint_row(name: str, found: _FingerprintJson) -> list[str]:
    return [name, found["digest"], f"inputs: {listed(found['inputs'])}"]


def _listing(names: Mapping[str, list[str]]) -> list[list[str]]:
    return [[key, listed(items, 3) if items else ""] for key, items in names.items()]


def _largest(sizes: Mapping[str, int]) -> list[list[str]]:
    ranked = sorted(sizes.items(), key=lambda item: -item[1])
    rows = [[name, f"{size:,}"] for name, size in ranked[:_MOST_SIZES]]
    if rest := ranked[_MOST_SIZES:]:
        rows.append([f"{len(rest):,} more (see --json)", f"{sum(size for _, size in rest):,}"])
    return rows


def _table(title: str, rows: Iterable[Iterable[str]], *, always: bool = False) -> Iterator[Table]:
    """Yields one table with this title. An empty table is skipped, unless `always` is true."""
    cells = [list(map(code, row)) for row in rows]
    if cells or always:
        yield Table((), cells or [[code("none")]], title)
