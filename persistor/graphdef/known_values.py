"""Works out small values, such as flags and axes, and the branches that they select.

It does this from constants and from the values of inputs, without running the graph.
"""

from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np

from persistor.graphdef.functions import BRANCHES, LOOPS, MAX_CALL_DEPTH, FunctionLibrary, inlined
from persistor.graphdef.graph import Graph, NodeIndex
from persistor.graphdef.nodes import (
    constant_shape,
    constant_values,
    copy_of,
    data_inputs,
    make_node,
    source_node,
)
from persistor.graphdef.tensorflow import NodeDef, tf
from persistor.tensors import join_name, plain_name, split_name

Known = Mapping[str, np.ndarray | None]
"""The value of each fed tensor by its name; None if it is fed but its value is unknown."""

_MAX_VALUES = 8
_MAX_DEPTH = 50
_SWITCHES = frozenset({"Switch", "RefSwitch"})
_UNCHANGED = _SWITCHES | {"Identity", "Enter", "StopGradient", "Snapshot", "Squeeze"}
_ARITHMETIC: dict[str, Callable[..., object]] = {
    **dict.fromkeys(("Add", "AddV2"), np.add),
    **dict.fromkeys(("Div", "RealDiv"), np.divide),
    **dict.fromkeys(("Inv", "Reciprocal"), np.reciprocal),
    **dict.fromkeys(("Select", "SelectV2"), np.where),
    **{"Sub": np.subtract, "Mul": np.multiply, "Minimum": np.minimum, "Maximum": np.maximum},
    **{"LogicalNot": np.logical_not, "LogicalAnd": np.logical_and, "LogicalOr": np.logical_or},
    **{"Equal": np.equal, "NotEqual": np.not_equal, "Less": np.less, "Greater": np.greater},
}


class KnownValues:
    """Evaluates the small tensors that follow from constants and from `known` tensors.

    With `use_defaults`, a PlaceholderWithDefault that is not fed has its default value.
    """

    def __init__(self, index: NodeIndex, known: Known, use_defaults: bool) -> None:
        self.index = index
        self.nodes = index.nodes
        self.known = known
        self._use_defaults = use_defaults
        self._values = dict(known)

    def source(self, tensor: str, through: Collection[str] = ()) -> NodeDef:
        """Returns the node of the tensor that `origin` finds; an empty NodeDef if there is none."""
        node = self.nodes.get(source_node(self.origin(tensor, through)))
        return node or NodeDef()

    def origin(self, tensor: str, through: Collection[str] = ()) -> str:
        """Returns the tensor that `tensor` is a copy of, going back past Identity and similar ops.

        The op types in `through` count as copies too. The result is "" for an input of unknown
        value.
        """
        for _ in self.nodes:
            name, index = split_name(tensor)
            node = self.nodes.get(name)
            if node is None or tensor in self.known or not data_inputs(node):
                break
            if node.op == "IdentityN":
                tensor = data_inputs(node)[index]
            elif node.op in _UNCHANGED or node.op in through:
                tensor = data_inputs(node)[0]
            else:
                break
        return "" if tensor in self.known and self.known[tensor] is None else tensor

    def value(self, tensor: str, depth: int = 0) -> np.ndarray | None:
        """Returns the value of a tensor; None if it is large or cannot be worked out."""
        tensor = self.origin(plain_name(tensor))
        if tensor not in self._values and depth < _MAX_DEPTH:
            self._values[tensor] = None
            node = self.nodes.get(source_node(tensor))
            self._values[tensor] = None if node is None else self._compute(node, depth + 1)
        return self._values.get(tensor)

    def number(self, tensor: str) -> float | None:
        """Returns the value of a tensor that holds one real number; otherwise None."""
        value = self.value(tensor)
        if value is None or value.size != 1 or value.dtype.kind in "OSUc":
            return None
        return float(value.item())

    def _compute(self, node: NodeDef, depth: int) -> np.ndarray | None:
        if node.op == "Const":
            return constant_values(node) if _is_small(node) else None
        is_default = node.op == "PlaceholderWithDefault" and self._use_defaults
        if not (is_default or node.op == "Cast" or node.op in _ARITHMETIC):
            return None
        given = []
        for edge in data_inputs(node):
            if (value := self.value(edge, depth)) is None:
                return None
            given.append(value)
        try:
            with np.errstate(all="ignore"):
                if node.op == "Cast":
                    return given[0].astype(tf.as_dtype(node.attr["DstT"].type).as_numpy_dtype)
                return given[0] if is_default else np.asarray(_ARITHMETIC[node.op](*given))
        except (TypeError, ValueError):
            return None


def taken_path(graph: Graph, known: Known, outputs: Sequence[str]) -> KnownValues:
    """Returns the nodes that compute `outputs` when inputs have the `known` values.

    Functions are inlined, and large constants become NoOps. If the condition of a branch is known,
    only the selected side is included. The body of a loop is included once.
    """
    library = FunctionLibrary(graph.proto)
    nodes = [_without_weights(node) for node in graph.needed(outputs, known)]
    for _ in range(MAX_CALL_DEPTH):
        nodes = inlined(nodes, library)
        values = KnownValues(NodeIndex(nodes), known, use_defaults=True)
        functional = [node for node in nodes if node.op in BRANCHES | LOOPS]
        for node in functional:
            _become_call(node, values)
        if not functional:
            break
    absent = {source_node(name) for name in known} - {node.name for node in nodes}
    nodes += [make_node(name, "Placeholder") for name in sorted(absent)]
    _resolve_merges(NodeIndex(nodes).needed(outputs, known), known)
    for node in nodes:
        node.input[:] = data_inputs(node)
    return KnownValues(NodeIndex(NodeIndex(nodes).needed(outputs, known)), known, use_defaults=True)


def _is_small(constant: NodeDef) -> bool:
    sizes = constant_shape(constant)
    return len(sizes) <= 1 and sum(sizes) <= _MAX_VALUES


def _without_weights(node: NodeDef) -> NodeDef:
    is_weight = node.op == "Const" and not _is_small(node)
    return make_node(node.name, "NoOp", node.input) if is_weight else copy_of(node)


def _become_call(node: NodeDef, values: KnownValues) -> None:
    """Replaces an If, Case or While node, in place, with a call to the selected function."""
    inputs = list(node.input)
    if node.op in LOOPS:
        function = node.attr["body"].func.name
    else:
        choice = values.number(inputs.pop(0))
        if node.op.endswith("If"):
            function = node.attr["else_branch" if choice == 0 else "then_branch"].func.name
        else:
            branches = node.attr["branches"].list.func
            is_valid = choice is not None and 0 <= choice < len(branches)
            function = branches[int(choice or 0) if is_valid else -1].name
    node.CopyFrom(make_node(node.name, "PartitionedCall", inputs))
    node.attr["f"].func.name = function


def _resolve_merges(nodes: Sequence[NodeDef], known: Known) -> None:
    """Turns a Merge into an Identity, in place, if only one of its inputs can have a value."""
    values = KnownValues(NodeIndex(nodes), known, use_defaults=True)
    dead_nodes: set[str] = set()
    dead_tensors: set[str] = set()

    def is_dead(edge: str) -> bool:
        return plain_name(edge) in dead_tensors or source_node(edge) in dead_nodes

    for node in nodes:
        if node.op == "Merge":
            edges = [e for e in data_inputs(node) if values.source(e).op != "NextIteration"]
            alive = [edge for edge in edges if not is_dead(edge)]
            if not alive:
                dead_nodes.add(node.name)
            elif len(alive) == 1 < len(edges):
                node.op = "Identity"
                node.input[:] = alive
        elif any(map(is_dead, node.input)):
            dead_nodes.add(node.name)
        elif node.op in _SWITCHES and (choice := values.number(node.input[1])) is not None:
            dead_tensors.add(join_name(node.name, 0 if choice else 1))
