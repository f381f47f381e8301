"""Lists all test cases of the op suite, and turns the selected ones into `FixtureSpec`s.

It loads no TensorFlow until a case's graph is asked for.
"""

import fnmatch
import functools
import hashlib
import importlib
import pkgutil
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np

from persistor.compare import Tolerance, ToleranceOverride
from persistor.errors import UsageError, did_you_mean, listed
from persistor.manifest.entries import SuiteEntry
from persistor.manifest.spec import Description, FixtureSpec, GeneratedGraph
from persistor.suite import families
from persistor.suite.cases import EXACT, OpCase, Unordered
from persistor.suite.definitions import Definition, expand
from persistor.suite.derived import derived_cases
from persistor.suite.labels import KERNEL_BEHAVIOUR, RANDOM_GRAPHS, Edge, is_kernel_behaviour
from persistor.suite.random_graphs import RandomGraph, random_graph
from persistor.suite.wiring import Wiring
from persistor.tensors import DTYPES, STRING, Arrays

_OPS_BY_REASON = {
    "Today's TensorFlow cannot run this op, so the suite tests its later version instead.": (
        "PlaceholderV2 RandomCrop RandomPoisson TensorArrayConcat TensorArrayConcatV2 "
        "TensorArrayGather TensorArrayGatherV2 TensorArrayRead TensorArrayReadV2 "
        "TensorArrayScatter TensorArrayScatterV2 TensorArraySize TensorArraySizeV2 "
        "TensorArraySplit TensorArraySplitV2 TopK"
    ),
    "This op name is older than TensorFlow 1.0. The suite tests the op without `Batch`.": (
        "BatchMatrixBandPart BatchMatrixDeterminant BatchMatrixSetDiag"
    ),
    "This op has no CPU kernel, so the suite cannot run it.": "AccumulateNV2 CudnnRNN",
    "This op holds or changes a variable, and a frozen graph has no variables.": (
        "AssignAdd AssignAddVariableOp AssignSub AssignSubVariableOp AssignVariableOp "
        "IsVariableInitialized ReadVariableOp ResourceGather ScatterAdd ScatterDiv ScatterMax "
        "ScatterMin ScatterMul ScatterNdAdd ScatterNdSub ScatterNdUpdate ScatterSub ScatterUpdate "
        "VarHandleOp VarIsInitializedOp Variable VariableV2"
    ),
    "This op belongs to an input pipeline, which importers replace with a placeholder.": (
        "FIFOQueue FIFOQueueV2 Iterator IteratorGetNext IteratorV2 OneShotIterator QueueDequeue "
        "QueueDequeueMany QueueDequeueManyV2 QueueDequeueUpTo QueueDequeueUpToV2 QueueDequeueV2"
    ),
    "This op only handles checkpoints or logs, so a model importer needs no test for it.": (
        "MergeV2Checkpoints Print RestoreV2 SaveV2 ShardedFilename"
    ),
    "Only TensorFlow's runtime, Grappler or XLA adds this op, so saved models rarely have it.": (
        "Copy CopyHost HostConst XlaConvV2 XlaDotV2 XlaDynamicUpdateSlice XlaSharding "
        "_FusedConv2D _FusedMatMul"
    ),
    "This op has no single correct result: it depends on an approximation or a decoder library.": (
        "ApproxTopK DecodeJpeg"
    ),
    "This op draws random crops for training, so it has no fixed result to test.": (
        "SampleDistortedBoundingBox SampleDistortedBoundingBoxV2"
    ),
    "This op packs a ragged tensor into a variant tensor, which a fixture cannot store.": (
        "RaggedTensorFromVariant RaggedTensorToVariant"
    ),
}

LEFT_OUT = {op: reason for reason, ops in _OPS_BY_REASON.items() for op in ops.split()}
"""The ops that some importer supports but the suite does not test, each with the reason."""

# A larger Session saves little more time, and slows down a user who asks for one case.
_BATCH = 64
# Few users will give this seed to `persistor fuzz`, so their graphs add to the suite's.
_RANDOM_SEED, _RANDOM_COUNT = 1_000_003, 400


@functools.cache
def definitions() -> dict[str, list[tuple[str, Definition]]]:
    """Maps each op to (family name, definition) pairs: first its `define`, then each `extend`."""
    found: dict[str, list[tuple[str, Definition]]] = {}
    for module in pkgutil.iter_modules(families.__path__):
        for definition in importlib.import_module(f"{families.__name__}.{module.name}").OPS:
            for op in definition.ops:
                found.setdefault(op, []).append((module.name, definition))
    return {op: sorted(found[op], key=lambda pair: pair[1].first is None) for op in sorted(found)}


def op_names() -> tuple[str, ...]:
    return tuple(definitions())


def family_of(op: str) -> str:
    return definitions()[op][0][0]


def cases_of(op: str, with_repairs: bool = False) -> tuple[OpCase, ...]:
    """Returns the op's cases. `with_repairs` adds those that a CPU runs only after a rewrite."""
    if op not in definitions() and op != RANDOM_GRAPHS:
        raise UsageError(f"the suite has no op '{op}'.{did_you_mean(op, definitions())}")
    return tuple(c for c in _cases_by_name(op).values() if with_repairs or not c.needs_repair)


def written_cases(op: str) -> list[OpCase]:
    """Returns the cases that the families define for `op`, without the derived ones."""
    return [case for _, definition in definitions()[op] for case in expand(definition, op)]


def all_cases(with_repairs: bool = False) -> Iterator[OpCase]:
    for op in (*op_names(), RANDOM_GRAPHS):
        yield from cases_of(op, with_repairs)


class RandomCase(OpCase):
    """One of the suite's random graphs. Its name ends in its number, and it is drawn on demand."""

    @functools.cached_property
    def _drawn(self) -> RandomGraph:
        # The families have large cases of their own, and these would take 18 MB more.
        return random_graph(_RANDOM_SEED, int(self.name.rpartition("_")[2]), may_be_large=False)

    @functools.cached_property
    def wiring(self) -> Wiring:
        return self._drawn.wiring

    @functools.cached_property
    def tolerances(self) -> dict[str, Tolerance]:
        return self._drawn.tolerances

    @functools.cached_property
    def edges(self) -> frozenset[Edge]:
        return frozenset([Edge.CHAIN])

    def later_inputs(self) -> list[dict[str, np.ndarray]]:
        return list(map(dict, self._drawn.runs[1:]))


@dataclass(frozen=True)
class CatalogueGraph(GeneratedGraph):
    """The graph of one suite case. It keeps only names, because an OpCase cannot be pickled."""

    op: str
    name: str

    @property
    def _case(self) -> OpCase:
        return _cases_by_name(self.op)[self.name]

    def describe(self) -> Description:
        return self._description

    @functools.cached_property
    def _description(self) -> Description:
        case = self._case
        edges = sorted(edge.label for edge in case.edges)
        mark = {KERNEL_BEHAVIOUR: True} if is_kernel_behaviour(case.path) else {}
        found = {"suite": case.path, "dtype": case.dtype, "edges": edges, "digest": _digest(case)}
        return {**found, **mark}

    def graph(self) -> bytes:
        return self._case.graph()

    def inputs(self) -> Arrays:
        return dict(sorted(self._case.inputs().items()))

    def later_inputs(self) -> list[Arrays]:
        return [dict(sorted(inputs.items())) for inputs in self._case.later_inputs()]

    def outputs(self) -> tuple[str, ...]:
        return self._case.outputs

    def companions(self) -> tuple[GeneratedGraph, ...]:
        return _batches(self.op).get(self.name, ())


def selected_cases(entry: SuiteEntry) -> list[OpCase]:
    """Returns the cases that `entry` selects. Raises UsageError if a pattern matches no case."""
    for dtype in entry.dtypes or ():
        if dtype not in list(DTYPES):
            raise UsageError(f"'{dtype}' is not a dtype.{did_you_mean(dtype, DTYPES)}")
    paths = {
        case.path for pattern in entry.patterns for case in _matching(pattern, entry.with_repairs)
    }
    ops = sorted({path.partition("/")[0] for path in paths})
    cases = [case for op in ops for case in _cases_by_name(op).values() if case.path in paths]
    chosen = [case for case in cases if not entry.dtypes or case.dtype in entry.dtypes]
    if not chosen:
        raise UsageError(
            f"no case of {listed(ops, 3)} is in {listed(entry.dtypes or ())}. "
            f"Choose a dtype from: {listed(sorted({case.dtype for case in cases}), 20)}."
        )
    return chosen


def suite_specs(entry: SuiteEntry) -> list[FixtureSpec]:
    return [case_spec(case, entry) for case in selected_cases(entry)]


def case_spec(case: OpCase, entry: SuiteEntry) -> FixtureSpec:
    """Returns the fixture spec of `case`. The folder is `OP/CASE`, below any `entry.name`."""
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


def find_case(path: str) -> OpCase:
    op, _, name = path.partition("/")
    return _cases_by_name(op)[name]


def known_ops(ops: Collection[str]) -> tuple[list[str], list[str]]:
    """Splits `ops` into two sorted lists: those that the suite has cases for, and the others."""
    known = set(op_names())
    return sorted(known.intersection(ops)), sorted(set(ops) - known)


def _matching(pattern: str, with_repairs: bool) -> list[OpCase]:
    """Returns the cases that match `OP` or `OP/CASE`. Either part may be a glob."""
    op_glob, _, case_glob = pattern.rstrip("/").partition("/")
    ops = [op for op in (*op_names(), RANDOM_GRAPHS) if fnmatch.fnmatchcase(op, op_glob)]
    if not ops and op_glob in LEFT_OUT:
        raise UsageError(f"the suite leaves out {op_glob}. {LEFT_OUT[op_glob]}")
    cases = [case for op in ops for case in _cases_by_name(op).values()]
    if found := [case for case in cases if fnmatch.fnmatchcase(case.name, case_glob or "*")]:
        # If every match needs a repair, the user must have meant those cases.
        return [case for case in found if with_repairs or not case.needs_repair] or found
    hint = did_you_mean(pattern, [case.path for case in cases] or op_names())
    raise UsageError(
        f"'{pattern}' matches nothing in the suite.{hint} `persistor suite --list` lists all cases."
    )


@functools.cache
def _cases_by_name(op: str) -> dict[str, OpCase]:
    if op == RANDOM_GRAPHS:
        names = (f"float32_{number:03}" for number in range(_RANDOM_COUNT))
        # Among the many outputs of such a graph, one may well be constant.
        return {n: RandomCase(op, n, "float32", (), EXACT, declared_uniform=True) for n in names}
    written = written_cases(op)
    return {case.name: case for case in (*written, *derived_cases(family_of(op), written))}


@functools.cache
def _batches(op: str) -> dict[str, tuple[GeneratedGraph, ...]]:
    """Maps the name of each case to the cases that share a Session with it."""
    graphs = [CatalogueGraph(op, case.name) for case in cases_of(op)]
    batches = [tuple(graphs[start:][:_BATCH]) for start in range(0, len(graphs), _BATCH)]
    return {graph.name: batch for batch in batches for graph in batch}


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
    """Hashes everything that the case's graph and inputs are made from, without TensorFlow."""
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
