"""Writes a small graph for people to read: as a plain listing, and as calls of `tf.raw_ops`."""

import inspect
import keyword
import re
from collections.abc import Callable, Iterator

import numpy as np

from persistor.divergence.ops import attributes
from persistor.graphdef.graph import Graph
from persistor.graphdef.nodes import (
    constant_node,
    constant_shape,
    constant_values,
    copy_of,
    data_inputs,
    declared_attributes,
    op_definition,
    shape_of,
    unique_name,
)
from persistor.graphdef.tensorflow import AttrValue, NodeDef, OpDef, TensorShapeProto, tf
from persistor.tensors import DTYPES, STRING, dtype_name, is_bfloat16, shape_text, split_name

_MOST_VALUES_INLINE = 150
# These say where a node came from, and may describe shapes that a reduction has changed.
_NOTES = ("_output_shapes", "_class", "_user_specified_name", "_has_manual_control_dependencies")
_RESERVED = frozenset({*keyword.kwlist, "tf", "np", "graph", "object"})


def input_labels(graph: Graph, name: str) -> Iterator[str]:
    """Yields what each op that reads the node `name` calls that input, such as `perm`."""
    for node in graph.data_consumers(name):
        for edge, port in zip(data_inputs(node), graph.input_ports(node), strict=False):
            if edge == name:
                yield port.label.partition(":")[0]


def plain_names(graph: Graph) -> dict[str, str]:
    """Maps each node to a short name that is also a Python variable, such as `x` or `bias_add`."""
    names: dict[str, str] = {}
    taken = set(_RESERVED)
    for node in graph.ordered():
        if node.op == "Placeholder":
            word = "x"
        elif node.op == "Const":
            word = next(input_labels(graph, node.name), "")
            word = word if len(word) > 1 else "constant"
        else:
            word = re.sub(r"V\d$", "", node.op) if op_definition(node.op) else "call"
        word = (
            re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=.)(?=[A-Z][a-z])|[^A-Za-z0-9]", "_", word)
            .lower()
            .strip("_")
        )
        names[node.name] = unique_name(word if word[:1].isalpha() else "node", taken)
        taken.add(names[node.name])
    return names


def normalised(graph: Graph) -> Graph:
    """Returns `graph` as today's TensorFlow would write it, with each node after its inputs."""
    result = graph.with_nodes(map(_normalised, graph.ordered()))
    result.proto.versions.CopyFrom(tf.Graph().graph_def_versions)
    return result


def _normalised(node: NodeDef) -> NodeDef:
    if node.op == "Const" and tf.as_dtype(node.attr["dtype"].type).name in DTYPES:
        return constant_node(node.name, constant_values(node), node.attr["dtype"].type, node.input)
    node = copy_of(node)
    for field in ("device", "experimental_debug_info", "experimental_type"):
        node.ClearField(field)
    node.input[:] = [edge.removesuffix(":0") for edge in node.input]
    for key in set(_NOTES).intersection(node.attr):
        del node.attr[key]
    for declared in declared_attributes(node.op):
        if declared.name not in node.attr and declared.HasField("default_value"):
            node.attr[declared.name].CopyFrom(declared.default_value)
    return node


def listing(graph: Graph) -> str:
    """Returns one line for each node, such as `tile = Tile(x, multiples, T=float32)`."""

    def line(node: NodeDef) -> str:
        if node.op != "Const":
            settings = (f"{key}={value}" for key, value in attributes(node).items())
            return f"{node.name} = {node.op}({', '.join([*node.input, *settings])})"
        kind = f"{tf.as_dtype(node.attr['dtype'].type).name} {shape_text(constant_shape(node))}"
        values = constant_values(node)
        shown = _literal(values) if values.size <= _MOST_VALUES_INLINE else "..."
        return f"{node.name} = Const({kind}, {shown})"

    lines = list(map(line, graph.ordered()))
    for name, function in graph.functions.items():
        arguments = ", ".join(argument.name for argument in function.signature.input_arg)
        lines += ["", f"function {name}({arguments}):"]
        lines += [f"  {line(node)}" for node in function.node_def]
        lines.append(f"  return {', '.join(function.ret[key] for key in sorted(function.ret))}")
    return "".join(f"{text}\n" for text in lines)


class _NotWritableError(Exception):
    pass


class PythonWriter:
    """Writes arrays and graphs as Python source. Any text from the graph is written by `repr`."""

    def __init__(self) -> None:
        self.large: dict[str, np.ndarray] = {}
        """The arrays that are too large to write out. The source reads them from `VALUES`."""

    def array(self, values: np.ndarray) -> str:
        dtype = "object" if values.dtype == STRING else f"np.{values.dtype.type.__name__}"
        dtype = "tf.bfloat16.as_numpy_dtype" if is_bfloat16(values.dtype) else dtype
        if not values.size:
            return f"np.zeros({values.shape}, {dtype})"
        return f"np.array({self._values(values)}, {dtype})"

    def statements(self, graph: Graph) -> list[str] | None:
        """Returns the lines that build exactly `graph`, or None if `tf.raw_ops` cannot do that."""
        same = normalised(graph)
        names = {name.lower() for name in graph.nodes}  # TensorFlow would rename `X` after `x`.
        if graph.functions or same.nodes != graph.nodes or len(names) < len(graph.nodes):
            return None
        variables, large = plain_names(graph), dict(self.large)
        try:
            return [f"{variables[n.name]} = {self._call(n, graph, variables)}" for n in same]
        except _NotWritableError:
            self.large = large
            return None

    def _values(self, values: np.ndarray) -> str:
        if values.size <= _MOST_VALUES_INLINE or values.dtype == STRING:
            return _literal(values)
        name = f"array{len(self.large)}"
        self.large[name] = values.astype(np.float32) if is_bfloat16(values.dtype) else values
        return f"VALUES[{name!r}]"

    def _call(self, node: NodeDef, graph: Graph, variables: dict[str, str]) -> str:
        definition, function = op_definition(node.op), getattr(tf.raw_ops, node.op, None)
        has_frames = node.op.endswith(("Switch", "Merge", "Enter", "Exit", "NextIteration"))
        is_plain = len(data_inputs(node)) == len(node.input) and not has_frames
        if not (definition and function and is_plain) or any(k[:1] == "_" for k in node.attr):
            raise _NotWritableError
        if node.op == "Const":
            return self._constant(node)
        parameters, arguments = _parameters(definition, function), {}
        edges = iter([_tensor(edge, graph, variables) for edge in node.input])
        labels = [port.label.partition(":")[0] for port in graph.input_ports(node)]
        for argument in definition.input_arg:
            items = ", ".join(next(edges) for _ in range(labels.count(argument.name)))
            is_list = argument.number_attr or argument.type_list_attr
            arguments[argument.name] = f"[{items}]" if is_list else items
        for declared in definition.attr:
            value = node.attr[declared.name]
            is_default = declared.HasField("default_value") and value == declared.default_value
            if declared.name in parameters and not is_default:
                arguments[declared.name] = _attribute(value)
        written = [f"{parameters[key]}={text}" for key, text in arguments.items()]
        written.append(f"name={node.name!r}")
        return f"tf.raw_ops.{node.op}({', '.join(written)})"

    def _constant(self, node: NodeDef) -> str:
        if (dtype := tf.as_dtype(node.attr["dtype"].type).name) not in DTYPES:
            raise _NotWritableError
        values = constant_values(node)
        if dtype in ("string", "bfloat16") or not values.size:
            return f"tf.constant({self.array(values)}, tf.{dtype}, name={node.name!r})"
        return f"tf.constant({self._values(values)}, tf.{dtype}, name={node.name!r})"


def _parameters(definition: OpDef, function: Callable[..., object]) -> dict[str, str]:
    """Maps an op's inputs and attributes to the parameters of its `function` in `tf.raw_ops`."""
    inputs = definition.input_arg
    inferred = {name for i in inputs for name in (i.type_attr, i.number_attr, i.type_list_attr)}
    own = [i.name for i in inputs] + [a.name for a in definition.attr if a.name not in inferred]
    parameters = [name for name in inspect.signature(function).parameters if name != "name"]
    # Some have another name in Python, such as `axis` for `reduction_indices`.
    old, new = [n for n in own if n not in parameters], [n for n in parameters if n not in own]
    if len(old) != len(new):
        raise _NotWritableError
    return {name: name for name in own} | dict(zip(old, new, strict=True))


def _tensor(edge: str, graph: Graph, variables: dict[str, str]) -> str:
    name, index = split_name(edge)
    definition = op_definition(graph.nodes[name].op)
    outputs = definition.output_arg if definition else ()
    are_lists = [bool(output.number_attr or output.type_list_attr) for output in outputs]
    if len(are_lists) > 1 and any(are_lists):
        raise _NotWritableError
    return variables[name] if are_lists == [False] else f"{variables[name]}[{index}]"


def _attribute(value: AttrValue) -> str:
    if (kind := value.WhichOneof("value")) != "list":
        return _item(kind, getattr(value, kind or "s"))
    items = (_item(field.name, item) for field, held in value.list.ListFields() for item in held)
    return f"[{', '.join(items)}]"


def _item(kind: str | None, item: object) -> str:
    match kind, item:
        case "s", bytes():
            return repr(item.decode() if item.isascii() else item)
        case "f", float():
            return _literal(np.array(item, np.float32))
        case "type", int() if tf.as_dtype(item).base_dtype == item:
            return f"tf.{tf.as_dtype(item).name}"
        case "shape", TensorShapeProto():
            return repr(None if (shape := shape_of(item)) is None else list(shape))
        case "i" | "b", int():
            return repr(item)
    raise _NotWritableError


def _literal(values: np.ndarray) -> str:
    """Returns nested lists of the shortest numbers that give exactly `values` in their dtype."""
    if values.ndim:
        return f"[{', '.join(_literal(values[n, ...]) for n in range(len(values)))}]"
    if values.dtype.kind == "c":
        return f"complex({_literal(values.real)}, {_literal(values.imag)})"
    if values.dtype.kind in "OSbiu":
        return repr(values.item())
    number = np.float32(values) if dtype_name(values.dtype) == "bfloat16" else values[()]
    return re.sub(r"nan|inf", r"np.\g<0>", str(number))
