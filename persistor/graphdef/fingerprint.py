"""Hashes the subgraph behind a tensor, whatever its nodes are called and however they are ordered.

A walk back from the tensor numbers the nodes as it meets them, and the digest covers each node's
own hash and the numbers of its inputs. Unlike a hash of hashes, that closes loops, and tells one
node used twice from two that look alike.
"""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from persistor.errors import ModelError, did_you_mean
from persistor.graphdef.attribute_hashes import hashed, node_hash
from persistor.graphdef.graph import post_order
from persistor.graphdef.interface import PIPELINE_OPS, PLACEHOLDERS
from persistor.graphdef.nodes import (
    functions_by_name,
    is_stateful,
    nodes_by_name,
    output_types,
)
from persistor.graphdef.tensorflow import FunctionDef, GraphDef, NodeDef
from persistor.tensors import plain_name, split_name

MAX_CALL_DEPTH = 64


@dataclass(frozen=True)
class Fingerprint:
    """What a tensor is computed from."""

    digest: str
    """A SHA-256, in hexadecimal, of the ops, attributes, weights and wiring that feed it."""
    inputs: tuple[str, ...]
    """The names of the inputs that it depends on, sorted."""


class _Step(NamedTuple):
    """A node, or an input at which the walk stops."""

    own_hash: bytes
    sources: Sequence[tuple[str, str]] = ()
    """For each data input, the step that gives it and which of its outputs it is."""
    controls: Sequence[str] = ()
    is_input: bool = False
    closes_loop: bool = False


def fingerprint_tensors(
    graph: GraphDef, names: Sequence[str], fed: Collection[str] = ()
) -> dict[str, Fingerprint]:
    """The fingerprint of each named tensor. What lies behind a `fed` tensor does not count."""
    nodes = nodes_by_name(graph)
    stops = {plain_name(name) for name in fed}
    functions = _FunctionHashes(graph)

    def source(edge: str) -> tuple[str, str]:
        name, index = split_name(edge)
        if name not in nodes:
            raise ModelError(f"the graph has no node '{name}'.{did_you_mean(name, nodes)}")
        op = nodes[name].op
        if op in PIPELINE_OPS or (stops and op != "Placeholder" and plain_name(edge) in stops):
            return f"{name}:{index}", "0"  # No node's name holds a colon.
        return name, str(index)

    def step(key: str) -> _Step:
        if key in nodes:
            return _node_step(nodes[key], source, functions)
        name, index = split_name(key)
        types = output_types(nodes[name], graph) or []
        kind = types[index].name if index < len(types) else ""
        return _Step(hashed(b"fed", kind.encode()), is_input=True)

    walker = _Walker(step)
    return {name: walker.fingerprint(_Step(b"", [source(name)])) for name in names}


def _node_step(
    node: NodeDef, source: Callable[[str], tuple[str, str]], functions: "_FunctionHashes"
) -> _Step:
    edges = list(node.input)
    return _Step(
        node_hash(node, functions.of),
        [source(edge) for edge in edges if not edge.startswith("^")],
        list(dict.fromkeys(source(edge[1:])[0] for edge in edges if edge.startswith("^"))),
        is_input=node.op in PLACEHOLDERS,
        closes_loop=node.op.endswith("NextIteration"),
    )


class _Walker:
    """Fingerprints tensors of one graph or function, and hashes each node only once."""

    def __init__(self, make_step: Callable[[str], _Step]) -> None:
        self._make_step = make_step
        self._steps: dict[str, _Step] = {}
        self._ancestries: dict[str, bytes] = {}

    def fingerprint(self, root: _Step) -> Fingerprint:
        digest = hashlib.sha256()
        numbers: dict[str, int] = {}
        steps = [root]

        def number(key: str) -> int:
            if key not in numbers:
                numbers[key] = len(steps)
                steps.append(self._step(key))
            return numbers[key]

        # Control inputs have no order of their own, so they wait until the data inputs, which
        # do, have numbered all that they can.
        data_done = controls_done = 0
        while controls_done < len(steps):
            if data_done < len(steps):
                step = steps[data_done]
                edges = ",".join([f"{number(key)}:{output}" for key, output in step.sources])
                digest.update(step.own_hash + f"({edges})".encode())
                data_done += 1
                continue
            if controls := steps[controls_done].controls:
                unseen = [key for key in controls if key not in numbers]
                for key in sorted(unseen, key=self._ancestry) if len(unseen) > 1 else unseen:
                    number(key)
                digest.update(f"{controls_done}^{sorted(map(number, controls))}".encode())
            controls_done += 1
        inputs = sorted((plain_name(key), n) for key, n in numbers.items() if steps[n].is_input)
        digest.update(_order_of_alike_inputs((steps[n].own_hash, n) for _, n in inputs))
        return Fingerprint(digest.hexdigest(), tuple(name for name, _ in inputs))

    def _step(self, key: str) -> _Step:
        if key not in self._steps:
            self._steps[key] = self._make_step(key)
        return self._steps[key]

    def _ancestry(self, start: str) -> bytes:
        """A hash of hashes back to the inputs, with loops cut open: a sort key free of names."""
        known = self._ancestries

        def unhashed_before(key: str) -> list[str]:
            step = self._step(key)
            before = [*(source for source, _ in step.sources), *step.controls]
            return [] if step.closes_loop else [k for k in reversed(before) if k not in known]

        def hash_of(key: str) -> bytes:
            return known.get(key) or self._step(key).own_hash

        for key in post_order([] if start in known else [start], unhashed_before):
            step = self._step(key)
            if step.closes_loop:
                known[key] = step.own_hash
            else:
                data = [hash_of(source) + output.encode() for source, output in step.sources]
                known[key] = hashed(step.own_hash, *data, *sorted(map(hash_of, step.controls)))
        return known[start]


def _order_of_alike_inputs(inputs_by_name: Iterable[tuple[bytes, int]]) -> bytes:
    """The numbers of inputs of one type and shape, in name order: it tells x-y from y-x."""
    alike = defaultdict(list)
    for own_hash, number in inputs_by_name:
        alike[own_hash].append(number)
    return str(sorted(alike.values())).encode()


class _FunctionHashes:
    """The hash of each function's body, made when it is first asked for."""

    def __init__(self, graph: GraphDef) -> None:
        self._library = functions_by_name(graph)
        self._hashes: dict[str, bytes] = {}
        self._calling: list[str] = []

    def of(self, name: str) -> bytes:
        if name not in self._library:
            return name.encode()
        if name in self._calling:
            return f"recursion {self._calling[::-1].index(name)}".encode()
        if name not in self._hashes:
            if len(self._calling) >= MAX_CALL_DEPTH:
                raise ModelError(
                    f"function '{name}' is called more than {MAX_CALL_DEPTH} functions deep, "
                    "the limit for a fingerprint. Inline some of them."
                )
            self._calling.append(name)
            self._hashes[name] = self._body_hash(self._library[name])
            self._calling.pop()
        return self._hashes[name]

    def _body_hash(self, function: FunctionDef) -> bytes:
        signature = function.signature
        nodes = {node.name: node for node in function.node_def}
        arguments = {arg.name: f"{n}:{arg.type}" for n, arg in enumerate(signature.input_arg)}

        def source(edge: str) -> tuple[str, str]:
            name, _, output = edge.partition(":")
            if name in nodes and nodes[name].op in self._library:
                callee = self._library[nodes[name].op].signature
                label, _, index = output.partition(":")
                positions = [n for n, arg in enumerate(callee.output_arg) if arg.name == label]
                return name, f"{positions}:{index}"
            return name, output

        def step(key: str) -> _Step:
            if key in nodes:
                return _node_step(nodes[key], source, self)
            return _Step(hashed(b"argument", arguments.get(key, "missing").encode()))

        results = [source(function.ret.get(arg.name, "")) for arg in signature.output_arg]
        effects = [n for n in nodes if is_stateful(nodes[n].op)]
        controls = list(dict.fromkeys([*effects, *sorted(function.control_ret.values())]))
        return _Walker(step).fingerprint(_Step(b"", results, controls)).digest.encode()
