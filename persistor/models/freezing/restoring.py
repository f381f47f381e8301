"""Reads the variables and tables of a saved graph, by running its own restore and init ops."""

import contextlib
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PureWindowsPath

from persistor.errors import ModelError
from persistor.execution.session import GRAPH_FAULTS, fault_text
from persistor.files import is_lfs_pointer, refuse_placeholder_file, shown
from persistor.graphdef.effects import refuse_untrusted
from persistor.graphdef.functions import constant_node
from persistor.graphdef.known_values import Values
from persistor.graphdef.nodes import control_inputs, data_inputs, nodes_by_name, source_node
from persistor.graphdef.slicing import prune
from persistor.graphdef.tensorflow import GraphDef, NodeDef, tf
from persistor.models.freezing.missing_restores import SavedAs, add_restore_op
from persistor.models.freezing.session import State, open_session, read_state, with_readers

_STRING = tf.string.as_datatype_enum


@dataclass(frozen=True)
class Restoration:
    """How a graph gets its state. Ops and tensors go by their nodes' names."""

    prefix: Path
    restore_op: str | None = None
    filename: str | None = None
    init_ops: Sequence[str] = ()
    assets: Mapping[str, Path] = field(default_factory=dict)
    """The file for each node that holds a path."""
    copies: Mapping[str, str] = field(default_factory=dict)
    """For a variable that the restore op leaves out, the one that gets its value."""
    saved_as: Mapping[str, SavedAs] = field(default_factory=dict)
    """The variables to read from the checkpoint, where the graph has no restore op."""


def restore(graph: GraphDef, holders: Sequence[NodeDef], plan: Restoration, trust: bool) -> State:
    """The contents of `holders`, which are variables and tables of the graph."""
    if not holders:
        return State({}, {})
    nodes = nodes_by_name(graph)
    sources = {holder.name: plan.copies.get(holder.name, holder.name) for holder in holders}
    graph, readers = with_readers(graph, [nodes[name] for name in sources.values()])
    readers = {name: readers[source] for name, source in sources.items()}
    if plan.saved_as:
        wanted = [(nodes[name], saved) for name, saved in plan.saved_as.items()]
        restore_op, filename = add_restore_op(graph, wanted)
        plan = replace(plan, restore_op=restore_op, filename=filename)
    steps = [*filter(None, [plan.restore_op, plan.filename]), *plan.init_ops]
    graph = prune(graph, [*steps, *readers.values()])
    if not trust:
        refuse_untrusted(graph, [node.name for node in graph.node])
    for node in graph.node:
        if node.name in plan.assets:
            _refuse_absent(plan.assets[node.name])
            node.CopyFrom(constant_node(node.name, _path_bytes(plan.assets[node.name]), _STRING))
    with _explained("its graph cannot be loaded"):
        session = open_session(graph)
    with session:
        if plan.restore_op:
            _run_restore_op(session, plan)
        with _explained("its tables and assets cannot be initialised"):
            session.run(list(plan.init_ops))
        return read_state(session, holders, readers)


def vocabularies(graph: GraphDef, fillers: Sequence[str], folder: Path) -> dict[str, Path]:
    """The files that `fillers` read, by the node that holds each path.

    A graph names its vocabulary by the path at training time. A copy in its `folder` wins.
    """
    nodes, values = nodes_by_name(graph), Values(graph.node, {}, use_defaults=False)
    files = {}
    for name in (name for name in fillers if "FromTextFile" in nodes[name].op):
        source = values.source(nodes[name].input[1])
        if source.op == "Const":
            written = source.attr["value"].tensor.string_val[0].decode(errors="surrogateescape")
            file = PureWindowsPath(written).name
            places = [folder / file, folder / "assets" / file, folder / written, Path(written)]
            files[source.name] = next(filter(Path.is_file, places), places[0])
    return files


def embed_assets(graph: GraphDef, assets: Mapping[str, Path]) -> None:
    """Puts the content of each asset that the graph reads in place of its path, in place."""
    files = {_path_bytes(file): file for file in assets.values()}
    paths = {}
    for node in graph.node if assets else ():
        texts = node.attr["value"].tensor.string_val if node.op == "Const" else []
        if file := assets.get(node.name) or (files.get(texts[0]) if len(texts) == 1 else None):
            paths[node.name] = file
            node.CopyFrom(constant_node(node.name, file.name, _STRING, control_inputs(node)))
    values = Values(graph.node, {}, use_defaults=False)
    for node in graph.node if paths else ():
        for file in filter(None, (paths.get(values.origin(edge)) for edge in data_inputs(node))):
            if node.op == "ReadFile":
                _refuse_absent(file)
                after = [f"^{source_node(edge)}" for edge in node.input]
                node.CopyFrom(constant_node(node.name, file.read_bytes(), _STRING, after))
            elif values.origin(node.name) == node.name:
                raise ModelError(
                    f"node '{node.name}' ({node.op}) takes the path of the asset {file.name}, "
                    "which a stored graph cannot hold. Feed a tensor that comes after it."
                )


def _path_bytes(path: Path) -> bytes:
    return bytes(path.absolute())


def _refuse_absent(asset: Path) -> None:
    if not asset.is_file():
        raise ModelError(f"{shown(asset)} is missing, and the model reads it. Copy it there.")
    with asset.open("rb") as file:
        # An asset may well be empty or a web page.
        if is_lfs_pointer(file.read(32)):
            refuse_placeholder_file(asset, ModelError)


def _run_restore_op(session: tf.compat.v1.Session, plan: Restoration) -> None:
    with _without_wildcards(plan.prefix) as prefix:
        try:
            session.run(
                session.graph.get_operation_by_name(plan.restore_op),
                {f"{plan.filename}:0": _path_bytes(prefix)},
            )
        except GRAPH_FAULTS as error:
            text = _brief(error)
            is_mismatch = re.search(r"not found in checkpoint|shapes of both|Expected to", text)
            cause = (
                "do not belong to this graph. Use the files that were saved together"
                if is_mismatch
                else "are truncated or damaged. Copy the .index and .data files again"
            )
            raise ModelError(
                f"the weights {shown(plan.prefix)} {cause}. TensorFlow says: {text}"
            ) from error


@contextlib.contextmanager
def _without_wildcards(prefix: Path) -> Iterator[Path]:
    """TensorFlow takes a prefix for a glob, and so finds nothing in a folder like `run[1]`."""
    if not re.search(r"[*?\[]", str(prefix.absolute())):
        yield prefix
        return
    with tempfile.TemporaryDirectory() as folder:
        for file in prefix.absolute().parent.iterdir():
            if file.name.startswith(prefix.name):
                Path(folder, "weights" + file.name.removeprefix(prefix.name)).symlink_to(file)
        yield Path(folder, "weights")


@contextlib.contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except GRAPH_FAULTS as error:
        raise ModelError(
            f"the model is unusable, as {what}. TensorFlow {tf.__version__} says: {_brief(error)}"
        ) from error


def _brief(error: BaseException) -> str:
    text = re.sub(r"\[\[.*?\]\]|\{\{function_node [^}]*\}\}", "", fault_text(error))
    return " ".join(text.split())[:300]
