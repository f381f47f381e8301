"""Reads the values of a graph's variables and tables, and makes a graph that holds them.

The values come from the user's live Session (`freeze_session`), or from a Session of our own in
which the saved model's restore and init ops have run (`restore`). Here a *stateful* node is a
variable or a lookup table, and a *reader* is a node whose output is the value of one.
"""

import contextlib
import os
import re
import tempfile
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

import numpy as np

from persistor.errors import ModelError
from persistor.execution.session import error_text, session_config, short_error_text
from persistor.files import check_has_content, is_lfs_pointer, shown
from persistor.graphdef.editing import placeholders_for
from persistor.graphdef.effects import check_side_effects
from persistor.graphdef.functions import inline_calls
from persistor.graphdef.graph import Graph
from persistor.graphdef.graph_files import check_weight_size
from persistor.graphdef.interface import PIPELINE_OPS, PLACEHOLDERS, tensor_spec
from persistor.graphdef.known_values import KnownValues
from persistor.graphdef.nodes import (
    constant_node,
    control_inputs,
    data_inputs,
    make_node,
    placeholder_node,
    source_node,
    unique_name,
    unique_scope,
)
from persistor.graphdef.outlines import Weights
from persistor.graphdef.tensorflow import GRAPH_ERRORS, GraphDef, MetaGraphDef, NodeDef, tf
from persistor.graphdef.variables import VARIABLES
from persistor.models.freezing import (
    INITIALISERS,
    TABLES,
    Contents,
    embed_tables,
    embed_variables,
    export_node,
)
from persistor.models.saved_files import collected_variables
from persistor.tensors import join_name, plain_name, split_name

_STRING = tf.string.as_datatype_enum


@dataclass(frozen=True)
class GraphState:
    variables: Mapping[str, np.ndarray]
    tables: Mapping[str, Contents]


def freeze_session(
    session: tf.compat.v1.Session, fed: Collection[str], outputs: Sequence[str]
) -> Graph:
    """Returns a self-contained graph from `fed` to `outputs`. It does not change the Session."""
    whole = Graph(session.graph.as_graph_def())
    graph = feedable(inline_calls(whole), fed, outputs)
    readers = _readers(whole)
    unreadable = [node for node in stateful_nodes(graph) if node.name not in readers]
    state = _read_state(session, [n for n in stateful_nodes(graph) if n.name in readers], readers)
    return embed_state(
        graph, GraphState(state.variables, {**state.tables, **_refill(whole, unreadable)})
    )


def embed_state(graph: Graph, state: GraphState, weights: Weights | None = None) -> Graph:
    """Returns `graph` with `state` as constants. With `weights`, large ones hold only a hash."""
    if weights is None:
        check_weight_size(sum(value.nbytes for value in state.variables.values()))
    graph = embed_variables(graph, state.variables, weights.constant if weights else constant_node)
    return _portable(embed_tables(graph, state.tables))


def stateful_nodes(nodes: Iterable[NodeDef]) -> list[NodeDef]:
    return [node for node in nodes if node.op in VARIABLES or node.op in TABLES]


def feedable(graph: Graph, fed: Collection[str], outputs: Sequence[str]) -> Graph:
    """Returns the part of the graph between `fed` and `outputs`, with placeholders for `fed`."""
    fed_nodes = {split_name(name)[0] for name in fed}
    plain = {plain_name(name) for name in fed}
    if missing := sorted(fed_nodes - graph.nodes.keys()):
        raise ModelError(
            f"the graph has no tensor '{missing[0]}'. Check the name with `persistor inspect`."
        )
    running = {node.name for node in graph.needed(outputs, plain)}

    def replacement(node: NodeDef) -> list[NodeDef]:
        if node.name not in fed_nodes or node.op in PLACEHOLDERS:
            return [node]
        count = len(graph.output_types(node) or [None])
        uses_other_outputs = node.name in running and count > 1
        if uses_other_outputs and node.op not in PIPELINE_OPS:
            return [node]
        if uses_other_outputs or any(join_name(node.name, i) in plain for i in range(1, count)):
            names = (unique_name(f"{node.name}/{i}", graph.nodes) for i in range(count))
            specs = {name: tensor_spec(graph, node, i) for i, name in enumerate(names)}
            return placeholders_for(node.name, specs)
        return [placeholder_node(node.name, tensor_spec(graph, node))]

    replaced = graph.with_nodes(new for node in graph for new in replacement(node))
    return replaced.prune([*plain, *outputs])


def _portable(graph: Graph) -> Graph:
    """Returns a copy of `graph` without devices and source locations, which differ by machine."""
    result = graph.copy()
    result.ClearField("debug_info")
    for nodes in (result.node, *(function.node_def for function in result.library.function)):
        for node in nodes:
            node.ClearField("device")
            node.ClearField("experimental_debug_info")
            node.attr.pop("_class", None)
            if node.op != "IdentityN":
                node.attr.pop("_output_shapes", None)
    return Graph(result)


def _with_readers(graph: Graph, stateful: Iterable[NodeDef]) -> tuple[GraphDef, dict[str, str]]:
    """Copies `graph` and adds an op to read each `stateful` node. Also returns those ops' names."""
    result = graph.copy()
    readers = {}
    for node in stateful:
        name = readers[node.name] = unique_name(f"{node.name}/contents", graph.nodes)
        if node.op in TABLES:
            result.node.append(export_node(name, node))
        elif node.op == "VarHandleOp":
            kind = node.attr["dtype"].type
            result.node.append(make_node(name, "ReadVariableOp", [node.name], dtype=kind))
        else:
            readers[node.name] = node.name
    return result, readers


def _read_state(
    session: tf.compat.v1.Session, stateful: Sequence[NodeDef], readers: Mapping[str, str]
) -> GraphState:
    """Fetches the variables and tables in `stateful`. `readers` maps each to its read op."""
    fetches = {
        node.name: [f"{readers[node.name]}:{i}" for i in range(2 if node.op in TABLES else 1)]
        for node in stateful
    }
    try:
        values = session.run(fetches) if fetches else {}
    except RuntimeError as error:
        raise ModelError(
            f"the variables cannot be read: {error} Store the graph while its Session is open."
        ) from error
    except tf.errors.OpError as error:
        if len(stateful) > 1:
            for node in stateful:  # Read them one by one, to find the one that fails.
                _read_state(session, [node], readers)
        kind = "lookup table" if stateful[0].op in TABLES else "variable"
        raise ModelError(
            f"the {kind} '{stateful[0].name}' has no value: it was never initialised or restored. "
            "Run its initialiser, or restore it from a checkpoint. TensorFlow says: "
            f"{error_text(error).splitlines()[0][:200]}"
        ) from error

    def array(value: object) -> np.ndarray:
        return np.asarray(value, dtype=object if isinstance(value, bytes) else None)

    return GraphState(
        {node.name: array(values[node.name][0]) for node in stateful if node.op in VARIABLES},
        {node.name: tuple(values[node.name]) for node in stateful if node.op in TABLES},
    )


def _readers(graph: Graph) -> dict[str, str]:
    """Maps each variable and table to an existing node that outputs its value, if there is one."""
    readers = {node.name: node.name for node in graph if node.op in VARIABLES - {"VarHandleOp"}}
    for node in graph:
        if node.op.startswith(("ReadVariableOp", "LookupTableExport")) and len(node.input) == 1:
            readers.setdefault(plain_name(node.input[0]), node.name)
    return readers


def _refill(graph: Graph, stateful: Sequence[NodeDef]) -> Mapping[str, Contents]:
    """Returns the contents of the tables in `stateful`, by initialising them in a new Session."""
    if stuck := next((node for node in stateful if not node.op.startswith("HashTable")), None):
        raise ModelError(
            f"the graph has no op that reads '{stuck.name}' ({stuck.op}), so its value cannot be "
            "read. Create a tf.compat.v1.train.Saver in the graph first."
        )
    plan = RestorePlan(Path(), init_ops=table_fillers(graph, stateful))
    return restore(graph, stateful, plan, trust=True).tables


def table_fillers(graph: Graph, stateful: Iterable[NodeDef]) -> list[str]:
    """Returns the ops that initialise the static tables among the `stateful` nodes."""
    names = {node.name for node in stateful if node.op.startswith("HashTable")}
    return [
        node.name
        for node in graph
        if node.op.startswith(INITIALISERS) and data_inputs(node)[0] in names
    ]


class SavedAs(NamedTuple):
    """The name under which a checkpoint stores a variable."""

    name: str
    part: str = ""
    """For a partitioned variable, the full shape and this slice, in the syntax of RestoreV2."""


def restored_copies(graph: Graph, restore_op: str) -> dict[str, str]:
    """Maps each variable that the restore op skips to the copy that it restores instead.

    `tf.saved_model.save` exports each Keras 3 variable twice. The signatures read the first. The
    second is initialised from the first, and is the one that the Saver knows.
    """
    nodes = graph.nodes
    restored = {node.name for node in graph.needed([restore_op])}
    copies = {}
    for node in graph:
        if node.op == "AssignVariableOp":
            copy, value = map(source_node, data_inputs(node))
            if copy in restored and nodes[value].op == "ReadVariableOp":
                copies[source_node(nodes[value].input[0])] = copy
    return {original: copy for original, copy in copies.items() if original not in restored}


def saved_parts(meta: MetaGraphDef) -> dict[str, SavedAs]:
    """Returns where a default Saver stores each part of a partitioned variable, by node name."""
    parts = {}
    for variable in collected_variables(meta, "variables"):
        if variable.HasField("save_slice_info_def"):
            info = tf.Variable.SaveSliceInfo(  # type: ignore[attr-defined]
                save_slice_info_def=variable.save_slice_info_def
            )
            parts[source_node(variable.variable_name)] = SavedAs(info.full_name, info.spec)
    return parts


def _add_restore_op(proto: GraphDef, wanted: Iterable[tuple[NodeDef, SavedAs]]) -> tuple[str, str]:
    """Adds restore ops to `proto`. Returns the names of the op to run and its file name input."""
    scope = unique_scope("restore", proto.node)
    filename = f"{scope}/filename"
    nodes = [make_node(filename, "Placeholder", dtype=_STRING)]
    steps = []
    for number, (variable, saved) in enumerate(wanted):
        kind = variable.attr["dtype"].type
        name, part, value, step = (f"{scope}/{number}/{n}" for n in ("name", "part", "read", "set"))
        read = make_node(value, "RestoreV2", [filename, name, part])
        read.attr["dtypes"].list.type.append(kind)
        if variable.op == "VarHandleOp":
            assign = make_node(step, "AssignVariableOp", [variable.name, value], dtype=kind)
        else:
            assign = make_node(step, "Assign", [variable.name, value], T=kind)
        texts = (
            constant_node(name, [saved.name], _STRING),
            constant_node(part, [saved.part], _STRING),
        )
        nodes += [*texts, read, assign]
        steps.append(f"^{step}")
    proto.node.extend([*nodes, make_node(scope, "NoOp", steps)])
    return scope, filename


@dataclass(frozen=True)
class RestorePlan:
    """The checkpoint, the nodes to run and the asset files that restore a graph's state."""

    prefix: Path
    restore_op: str | None = None
    filename: str | None = None
    init_ops: Sequence[str] = ()
    assets: Mapping[str, Path] = field(default_factory=dict)
    """Maps each node that holds an asset's path to the asset's file."""
    copies: Mapping[str, str] = field(default_factory=dict)
    """For each variable that the restore op skips, the copy that gets its value."""
    saved_as: Mapping[str, SavedAs] = field(default_factory=dict)
    """The variables to read from the checkpoint directly, if the graph has no restore op."""

    @property
    def steps(self) -> list[str]:
        """The names of the nodes that are run or fed to restore the model."""
        return [*filter(None, [self.restore_op, self.filename]), *self.init_ops]


def restore(
    graph: Graph, stateful: Sequence[NodeDef], plan: RestorePlan, trust: bool
) -> GraphState:
    """Runs the plan in a new Session, and returns the values of the `stateful` nodes."""
    if not stateful:
        return GraphState({}, {})
    nodes = graph.nodes
    sources = {node.name: plan.copies.get(node.name, node.name) for node in stateful}
    proto, readers = _with_readers(graph, [nodes[name] for name in sources.values()])
    readers = {name: readers[source] for name, source in sources.items()}
    if plan.saved_as:
        wanted = [(nodes[name], saved) for name, saved in plan.saved_as.items()]
        restore_op, filename = _add_restore_op(proto, wanted)
        plan = replace(plan, restore_op=restore_op, filename=filename)
    graph = Graph(proto).prune([*plan.steps, *readers.values()])
    if not trust:
        check_side_effects(graph, [node.name for node in graph])
    for node in graph:
        if node.name in plan.assets:
            _check_asset(plan.assets[node.name])
            node.CopyFrom(constant_node(node.name, _path_bytes(plan.assets[node.name]), _STRING))
    with _as_model_error("its graph cannot be loaded"), tf.Graph().as_default() as imported:
        tf.import_graph_def(_portable(graph).proto, name="")
    with tf.compat.v1.Session(graph=imported, config=session_config()) as session:
        if plan.restore_op:
            _run_restore_op(session, plan)
        with _as_model_error("its tables and assets cannot be initialised"):
            session.run(list(plan.init_ops))
        return _read_state(session, stateful, readers)


def vocabularies(graph: Graph, fillers: Sequence[str], folder: Path) -> dict[str, Path]:
    """Returns the files that `fillers` read, by the name of the node that holds each path.

    A graph holds the path that its vocabulary had during training. We prefer a file of the same
    name in `folder`, unless that name could mean two different vocabularies of the graph.
    """
    values = KnownValues(graph, {}, use_defaults=False)
    readers = [node for node in graph if "FromTextFile" in node.op]
    sources = {node.name: values.source(node.input[1]) for node in readers}
    written = {
        source.name: os.fsdecode(source.attr["value"].tensor.string_val[0])
        for source in sources.values()
        if source.op == "Const"
    }
    uses = Counter(PureWindowsPath(path).name for path in set(written.values()))
    files = {}
    for holder in (sources[filler].name for filler in fillers if filler in sources):
        if path := written.get(holder):
            name = PureWindowsPath(path).name
            copies = [folder / name, folder / "assets" / name] if uses[name] == 1 else []
            places = [*copies, folder / path, Path(path)]
            files[holder] = next(filter(Path.is_file, places), places[0])
    return files


def embed_assets(proto: GraphDef, assets: Mapping[str, Path]) -> None:
    """Replaces each op that reads an asset with a constant of the file's content, in place."""
    files = {_path_bytes(file): file for file in assets.values()}
    paths = {}
    graph = Graph(proto)
    for node in graph if assets else ():
        texts = node.attr["value"].tensor.string_val if node.op == "Const" else []
        if file := assets.get(node.name) or (files.get(texts[0]) if len(texts) == 1 else None):
            paths[node.name] = file
            node.CopyFrom(constant_node(node.name, file.name, _STRING, control_inputs(node)))
    values = KnownValues(graph, {}, use_defaults=False)
    for node in graph if paths else ():
        for file in filter(None, (paths.get(values.origin(edge)) for edge in data_inputs(node))):
            if node.op == "ReadFile":
                _check_asset(file)
                after = [f"^{source_node(edge)}" for edge in node.input]
                node.CopyFrom(constant_node(node.name, file.read_bytes(), _STRING, after))
            elif values.origin(node.name) == node.name:
                raise ModelError(
                    f"node '{node.name}' ({node.op}) takes the path of the asset {file.name}, "
                    "which a stored graph cannot hold. Choose a later tensor as the input instead."
                )


def _path_bytes(path: Path) -> bytes:
    return bytes(path.absolute())


def _check_asset(asset: Path) -> None:
    if not asset.is_file():
        raise ModelError(f"{shown(asset)} is missing, and the model reads it. Restore that file.")
    with asset.open("rb") as file:
        # We check only for an LFS pointer, since a valid asset may be empty or be a web page.
        if is_lfs_pointer(file.read(32)):
            check_has_content(asset, ModelError)


def _run_restore_op(session: tf.compat.v1.Session, plan: RestorePlan) -> None:
    with _without_wildcards(plan.prefix) as prefix:
        try:
            session.run(
                session.graph.get_operation_by_name(plan.restore_op),
                {f"{plan.filename}:0": _path_bytes(prefix)},
            )
        except GRAPH_ERRORS as error:
            text = short_error_text(error)
            is_mismatch = re.search(r"not found in checkpoint|shapes of both|Expected to", text)
            problem = (
                "do not belong to this graph. Use the files that were saved together"
                if is_mismatch
                else "are truncated or damaged. Copy the .index and .data files again"
            )
            raise ModelError(
                f"the weights {shown(plan.prefix)} {problem}. TensorFlow says: {text}"
            ) from error


@contextlib.contextmanager
def _without_wildcards(prefix: Path) -> Iterator[Path]:
    """Yields `prefix`, or a link to it if it has characters like `[` that TensorFlow expands."""
    if not re.search(r"[*?\[]", str(prefix.absolute())):
        yield prefix
        return
    with tempfile.TemporaryDirectory() as folder:
        for file in prefix.absolute().parent.iterdir():
            if file.name.startswith(prefix.name):
                Path(folder, "weights" + file.name.removeprefix(prefix.name)).symlink_to(file)
        yield Path(folder, "weights")


@contextlib.contextmanager
def _as_model_error(what: str) -> Iterator[None]:
    try:
        yield
    except GRAPH_ERRORS as error:
        raise ModelError(
            f"the model cannot be used, because {what}. "
            f"TensorFlow {tf.__version__} says: {short_error_text(error)}"
        ) from error
