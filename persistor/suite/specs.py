"""Expands a `SuiteEntry` to a `FixtureSpec` for each case that it selects from the catalogue."""

import fnmatch
import functools
import hashlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from persistor.compare import Tolerance, ToleranceOverride
from persistor.errors import UsageError, did_you_mean, listed
from persistor.manifest.entries import SuiteEntry
from persistor.manifest.spec import Description, FixtureSpec, GeneratedGraph
from persistor.suite.catalogue import cases_of, op_names
from persistor.suite.left_out import LEFT_OUT
from persistor.suite.op_case import OpCase, Unordered
from persistor.suite.wiring import Wiring
from persistor.tensors import DTYPES, STRING, Arrays


@dataclass(frozen=True)
class CatalogueGraph(GeneratedGraph):
    """It names its case, since an OpCase holds functions and cannot be sent to a worker."""

    op: str
    name: str

    @property
    def _case(self) -> OpCase:
        return _cases_by_name(self.op)[self.name]

    def describe(self) -> Description:
        case = self._case
        edges = sorted(edge.label for edge in case.edges)
        return {"suite": case.path, "dtype": case.dtype, "edges": edges, "digest": _digest(case)}

    def graph(self) -> bytes:
        return self._case.graph()

    def inputs(self) -> Arrays:
        return dict(sorted(self._case.inputs().items()))

    def outputs(self) -> tuple[str, ...]:
        return self._case.outputs

    def companions(self) -> tuple[GeneratedGraph, ...]:
        return _plain_cases(self.op)


def selected_cases(selection: SuiteEntry) -> list[OpCase]:
    """In the catalogue's order. Refuses a pattern or a dtype that selects nothing."""
    for dtype in selection.dtypes or ():
        if dtype not in list(DTYPES):
            raise UsageError(f"'{dtype}' is not a dtype.{did_you_mean(dtype, DTYPES)}")
    paths = {
        case.path
        for pattern in selection.patterns
        for case in _matching(pattern, selection.with_repairs)
    }
    ops = sorted({path.partition("/")[0] for path in paths})
    cases = [case for op in ops for case in _cases_by_name(op).values() if case.path in paths]
    chosen = [case for case in cases if not selection.dtypes or case.dtype in selection.dtypes]
    if not chosen:
        raise UsageError(
            f"no case of {listed(ops, 3)} is in {listed(selection.dtypes or ())}. "
            f"There are cases in {listed(sorted({case.dtype for case in cases}), 20)}."
        )
    return chosen


def suite_specs(entry: SuiteEntry) -> list[FixtureSpec]:
    return [case_spec(case, entry) for case in selected_cases(entry)]


def case_spec(case: OpCase, entry: SuiteEntry) -> FixtureSpec:
    """Returns the spec of one case. Its folder is below the entry's name, if the entry has one."""
    folder = f"{entry.name}/{case.op}".lstrip("/")
    return FixtureSpec(
        f"{folder}/{case.name}",
        CatalogueGraph(case.op, case.name),
        outputs=_overrides(case, entry.tolerance),
        intermediates=entry.intermediates,
        tolerance=entry.tolerance.over(Tolerance()),
        store_graph=entry.store_graph,
        allow_weak=("*",) if case.is_weak_on_purpose else (),
        is_binary=entry.is_binary,
        format_warnings=False,  # The cases are small, and some have complex values on purpose.
        group=folder,
        manifest=entry.manifest,
        line=entry.line,
    )


def known_ops(ops: Collection[str]) -> tuple[list[str], list[str]]:
    """Those that the catalogue has, and the others."""
    known = set(op_names())
    return sorted(known.intersection(ops)), sorted(set(ops) - known)


def _matching(pattern: str, with_repairs: bool) -> list[OpCase]:
    """A pattern is `OP` or `OP/CASE`, and either part may be a glob."""
    op_glob, _, case_glob = pattern.rstrip("/").partition("/")
    ops = [op for op in op_names() if fnmatch.fnmatchcase(op, op_glob)]
    if not ops and op_glob in LEFT_OUT:
        raise UsageError(f"the suite leaves out {op_glob}. {LEFT_OUT[op_glob]}")
    cases = [case for op in ops for case in _cases_by_name(op).values()]
    if found := [case for case in cases if fnmatch.fnmatchcase(case.name, case_glob or "*")]:
        # Those that need a repair also come where nothing else was asked for.
        return [case for case in found if with_repairs or not case.needs_repair] or found
    hint = did_you_mean(pattern, [case.path for case in cases] or op_names())
    raise UsageError(
        f"'{pattern}' matches nothing in the suite.{hint} `persistor suite --list` shows it all."
    )


@functools.cache
def _cases_by_name(op: str) -> dict[str, OpCase]:
    return {case.name: case for case in cases_of(op, with_repairs=True)}


@functools.cache
def _plain_cases(op: str) -> tuple[GeneratedGraph, ...]:
    cases = _cases_by_name(op).values()
    return tuple(CatalogueGraph(op, case.name) for case in cases if not case.needs_repair)


def _overrides(case: OpCase, entry: ToleranceOverride) -> dict[str, ToleranceOverride]:
    order = case.unordered
    return {
        name: _override(own, order if order and order.output == name else None, entry)
        for name, own in case.tolerances.items()
    }


@functools.cache
def _override(
    own: Tolerance, order: Unordered | None, entry: ToleranceOverride
) -> ToleranceOverride:
    if order:
        keys: dict[str, object] = {"compare": "unordered", "axis": order.axis}
        if order.with_outputs:
            keys["with"] = list(order.with_outputs)
        own = ToleranceOverride.of(keys).over(own)
    return ToleranceOverride.of(entry.over(own).as_keys())


def _digest(case: OpCase) -> str:
    """Of all that the case's graph and inputs are made from. It needs no TensorFlow."""
    digest = hashlib.sha256(repr([*_structure(case.wiring), case.outputs]).encode())
    for array in case.arrays():
        digest.update(repr(array.tolist()).encode() if array.dtype == STRING else array.tobytes())
    return digest.hexdigest()


def _structure(wiring: Wiring) -> Iterator[object]:
    for node in wiring.nodes:
        inputs = [wire.name for wire in node.inputs]
        shape = node.values.shape if node.values else None
        yield node.name, node.op, inputs, node.after, sorted(node.attributes.items()), shape
    for name, body in wiring.functions.items():
        yield name, [wire.name for wire in body.results], list(_structure(body))
