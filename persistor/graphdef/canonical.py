"""Makes a traced graph reproducible, so that it has the same bytes in every process.

TensorFlow puts counters, UUIDs and devices into a graph, and these depend on what else the process
has done. This module removes or renumbers them, and sorts the nodes.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence

from persistor.graphdef.editing import rename_nodes, renamed_edge
from persistor.graphdef.graph import Graph, post_order
from persistor.graphdef.nodes import (
    callees,
    control_inputs,
    function_attributes,
    source_in_body,
    source_node,
)
from persistor.graphdef.tensorflow import FunctionDef, GraphDef, NameAttrList, NodeDef

# These hints for Grappler, placement and gradients hold UUIDs, counters or thread settings.
_PROCESS_ATTRS = frozenset(
    {"api_implements", "api_preferred_device", "backward_function_name", "forward_function_name"}
    | {"_gradient_op_type", "_has_manual_control_dependencies", "_user_specified_name", "_class"}
    | {"_acd_function_control_output", "_read_only_resource_inputs", "_collective_manager_ids"}
    | {"_construction_context", "_original_func_name", "_XlaScope", "config_proto"}
)
# Inlining and lowering add `/_12` to names, and a captured tensor is named `scope/12`.
_GENERATED_SUFFIX = re.compile(r"(?<=/)_\d+(?=/|$)")
_CAPTURE_NUMBER = re.compile(r"(?:(?<=/)|^)\d+(?:_\d+)?$")
_FUNCTION_COUNTERS = re.compile(r"_\d+")


def canonical(graph: Graph, outputs: Sequence[str], keep: Collection[str] = ()) -> Graph:
    """Returns the part of the graph that `outputs` and `keep` need, in a reproducible form.

    Only names that TensorFlow numbered are changed, and never those in `outputs` or `keep`.
    """
    roots = [*sorted(outputs), *sorted(keep)]
    result = graph.with_nodes(graph.needed(roots))
    order = _ordered(result, roots)
    rename_nodes(order, _stable_names(order, {source_node(root) for root in roots}))
    order = _ordered(order, roots)
    functions = _functions_in_calling_order(order, result)
    for function in functions:
        _normalise_function(function)
    everything = [*order, *(node for function in functions for node in function.node_def)]
    for node in everything:
        _normalise_node(node)
    _rename_functions(functions, everything)
    _rename_resources(everything)

    proto = GraphDef()
    proto.versions.CopyFrom(graph.proto.versions)
    proto.node.extend(order)
    proto.library.function.extend(functions)
    return Graph(proto)


def _stem(name: str) -> str:
    """Returns a name without the numbers that TensorFlow generated."""
    return _CAPTURE_NUMBER.sub("", _GENERATED_SUFFIX.sub("_", name))


def _ordered(nodes: Iterable[NodeDef], roots: Iterable[str]) -> list[NodeDef]:
    """Returns the nodes that `roots` need, in a topological order that is the same in every run."""
    by_name = {node.name: node for node in nodes}

    def rank(edge: str) -> tuple[str, list[str], int, str]:
        name = source_in_body(edge)
        edges = by_name[name].input if name in by_name else ()
        return _stem(name), sorted(_stem(source_in_body(e)) for e in edges), len(name), name

    def known(edges: Iterable[str]) -> list[str]:
        return [name for name in map(source_in_body, edges) if name in by_name]

    def sources(name: str) -> list[str]:
        data = [edge for edge in by_name[name].input if not edge.startswith("^")]
        return known([*data, *sorted(control_inputs(by_name[name]), key=rank)])

    return [by_name[name] for name in post_order(known(roots), sources)]


def _stable_names(nodes: Sequence[NodeDef], fixed: Collection[str]) -> dict[str, str]:
    """Maps each node name that has a generated number to a new name, numbered in order."""
    # The inputs of a Pack op are numbered too, but by position, so their names are stable.
    elements = {f"{n.name}/{i}" for n in nodes if n.op == "Pack" for i in range(len(n.input))}
    stems = {}
    for node in nodes:
        stem = _GENERATED_SUFFIX.sub("_", node.name)
        if node.op == "Const" and node.name not in elements:
            stem = _CAPTURE_NUMBER.sub("captured", stem)
        if stem != node.name and node.name not in fixed:
            stems[node.name] = stem
    return _numbered(stems, {node.name for node in nodes} - set(stems))


def _numbered(stems: Mapping[str, str], taken: Collection[str] = ()) -> dict[str, str]:
    """Returns a unique new name for each key of `stems`: its value plus the lowest free number."""
    used = set(taken)
    counts: Counter[str] = Counter()
    names = {}
    for old, stem in stems.items():
        separator = "" if stem.endswith("/_") else "_"
        while (name := f"{stem}{separator}{counts[stem]}") in used:
            counts[stem] += 1
        used.add(name)
        names[old] = name
    return names


def _functions_in_calling_order(nodes: Sequence[NodeDef], graph: Graph) -> list[FunctionDef]:
    waiting = dict(graph.functions)
    functions = []
    callers = list(nodes) if waiting else []
    for node in callers:
        for name in callees(node):
            if name in waiting:
                functions.append(waiting.pop(name))
                callers += _body(functions[-1])
    return functions


def _body(function: FunctionDef) -> list[NodeDef]:
    results = [function.ret[output.name] for output in function.signature.output_arg]
    effects = sorted(function.control_ret.values(), key=lambda name: (_stem(name), len(name), name))
    rest = sorted(node.name for node in function.node_def)
    return _ordered(function.node_def, [*results, *effects, *rest])


def _normalise_function(function: FunctionDef) -> None:
    """Sorts a function's nodes, and renames its arguments and results by position, in place."""
    signature = function.signature
    body = _body(function)
    names = _stable_names(body, ())
    taken = {names.get(node.name, node.name) for node in body}
    names |= _numbered({argument.name: "argument" for argument in signature.input_arg}, taken)
    rename_nodes(body, names)
    for argument in signature.input_arg:
        argument.name = names[argument.name]
    results = [renamed_edge(function.ret[output.name], names) for output in signature.output_arg]
    function.ret.clear()
    for position, output in enumerate(signature.output_arg):
        output.name = f"result_{position}"
        function.ret[output.name] = results[position]
    effects = sorted(names.get(name, name) for name in function.control_ret.values())
    function.control_ret.clear()
    function.control_ret.update({name: name for name in effects})
    signature.control_output[:] = effects

    copied = GraphDef(node=body)
    del function.node_def[:]
    function.node_def.extend(copied.node)
    function.ClearField("resource_arg_unique_id")
    _drop_process_attrs(function, *function.arg_attr.values())


def _normalise_node(node: NodeDef) -> None:
    node.ClearField("device")
    node.ClearField("experimental_debug_info")
    data = [edge for edge in node.input if not edge.startswith("^")]
    node.input[:] = [*data, *sorted(set(control_inputs(node)))]
    _drop_process_attrs(node, *function_attributes(node))


def _drop_process_attrs(
    *holders: NodeDef | NameAttrList | FunctionDef | FunctionDef.ArgAttrs,
) -> None:
    for holder in holders:
        for key in _PROCESS_ATTRS.intersection(holder.attr):
            del holder.attr[key]


def _rename_functions(functions: Sequence[FunctionDef], nodes: Iterable[NodeDef]) -> None:
    old = [function.signature.name for function in functions]
    names = _numbered({name: _FUNCTION_COUNTERS.sub("", name) for name in old})
    for function in functions:
        function.signature.name = names[function.signature.name]
    for node in nodes if names else ():
        node.op = names.get(node.op, node.op)
        for reference in function_attributes(node):
            reference.name = names.get(reference.name, reference.name)


def _rename_resources(nodes: Iterable[NodeDef]) -> None:
    """Renumbers tables and loop frames, because their names contain a UUID or a counter."""
    names: dict[tuple[str, bytes], bytes] = {}
    for node in nodes:
        for key in ("shared_name", "frame_name"):
            if key in node.attr and (old := node.attr[key].s):
                fresh = f"{key.removesuffix('_name')}_{len(names)}".encode()
                node.attr[key].s = names.setdefault((key, old), fresh)
