"""Ops that do more than compute: random ones, and those that a stranger's graph may not run."""

from collections.abc import Collection, Iterable

from persistor.errors import ModelError
from persistor.graphs.nodes import all_nodes, needed_nodes, with_function_bodies
from persistor.graphs.tensorflow import GraphDef, NodeDef

_RANDOM_PREFIXES = (
    *("Random", "Stateful", "TruncatedNormal", "ParameterizedTruncatedNormal", "Multinomial"),
    *("SampleDistortedBoundingBox", "Rng", "Timestamp"),
)
_CALLS_PYTHON = frozenset({"PyFunc", "PyFuncStateless", "EagerPyFunc"})
_WRITES_FILES = (
    *("WriteFile", "Save", "MergeV2Checkpoints", "CreateSummaryFileWriter", "CreateSummaryDb"),
    *("DatasetToTFRecord", "ExperimentalDatasetToTFRecord", "Snapshot", "CacheDataset"),
    *("DebugIdentity", "DebugNanCount", "DebugNumericSummary", "DistributedSave", "DumpTensor"),
)


def is_random(node: NodeDef) -> bool:
    """Whether an op may give other values for the same inputs."""
    if node.op == "StatefulPartitionedCall":
        return False
    if node.op == "Empty":
        return not ("init" in node.attr and node.attr["init"].b)
    if node.op in ("FractionalAvgPool", "FractionalMaxPool"):
        return not ("deterministic" in node.attr and node.attr["deterministic"].b)
    return node.op.startswith(_RANDOM_PREFIXES) or node.op.endswith("CandidateSampler")


def random_nodes(
    graph: GraphDef, outputs: Iterable[str], fed: Collection[str] = ()
) -> list[NodeDef]:
    """The random ops that `outputs` depend on, inside functions too."""
    nodes = with_function_bodies(graph, needed_nodes(graph, outputs, fed))
    return [node for node in nodes if is_random(node)]


def refuse_untrusted(graph: GraphDef, outputs: Iterable[str], fed: Collection[str] = ()) -> None:
    """Raises where computing `outputs` would write a file or call Python."""
    if not any(map(_side_effect, all_nodes(graph))):
        return
    for node in with_function_bodies(graph, needed_nodes(graph, outputs, fed)):
        if effect := _side_effect(node):
            raise ModelError(
                f"node '{node.name}' is a {node.op} op, which {effect}. If you trust the model, "
                "put `trust: true` on its entry, or pass --trust (trust=True in Python)."
            )


def _side_effect(node: NodeDef) -> str | None:
    if node.op in _CALLS_PYTHON:
        return "calls Python"
    if node.op == "PrintV2" and "output_stream" in node.attr:
        return "writes files" if node.attr["output_stream"].s.startswith(b"file:") else None
    # A plain Snapshot only copies a tensor.
    return "writes files" if node.op.startswith(_WRITES_FILES) and node.op != "Snapshot" else None
