"""Random graphs that a correct importer passes, aimed at the rewrites that converters make.

`growth` adds the `patterns` to a `builder`, `steps` draws each op's operands and attributes, and
`evaluation` computes the op in NumPy to decide whether it stays. This module turns the finished
graph into nodes, inputs and tolerances. Only `RandomGraph.graph` loads TensorFlow.
"""

import math
from collections.abc import Collection, Sequence

import numpy as np

from persistor.compare import Tolerance
from persistor.errors import UsageError, listed
from persistor.suite.random_graphs.builder import Builder, Dice
from persistor.suite.random_graphs.evaluation import ROUNDING, Call, Input, Tensor
from persistor.suite.random_graphs.growth import Grower
from persistor.suite.random_graphs.steps import STEPS
from persistor.suite.values import Values
from persistor.suite.wiring import Node, Operand, WiredNode, Wiring
from persistor.tensors import Arrays

OPS = frozenset(STEPS)
DTYPES = ("float32", "float64", "float16", "int32", "int64", "bool")
USUAL_DTYPES = ("float32", "int32", "bool")
_TRIES = 30


class RandomGraph:
    """A finished graph. The ops in `removed` are left out, and their values are fed instead."""

    def __init__(self, builder: Builder, removed: Collection[Call] = ()) -> None:
        self._builder, self._removed = builder, removed
        self._nodes: dict[Call, Node] = {}
        self._sources: dict[Tensor, Values] = {}
        outputs = self._outputs()
        self.wiring = Wiring([self._operand(tensor) for tensor in outputs], "int32")
        self._tensors = {values: tensor for tensor, values in self._sources.items()}
        wires = zip(self.wiring.results, outputs, strict=True)
        self.tolerances = {wire.name: _tolerance(tensor) for wire, tensor in wires}
        """The tolerance of each output, by its name."""
        fed = [node for node in self.wiring.nodes if node.op == "Placeholder"]
        self.runs: tuple[Arrays, ...] = tuple(
            {node.name: self._array(node, run) for node in fed} for run in range(builder.run_count)
        )
        """The inputs of each run."""

    @property
    def op_count(self) -> int:
        return len(self._nodes)

    def graph(self) -> bytes:
        from persistor.suite.graph_def import graph_def  # It loads TensorFlow.

        return graph_def(self.wiring, self._array).SerializeToString(deterministic=True)

    def arrays(self) -> list[np.ndarray]:
        """Returns the values of all constants, and of the inputs of every run."""
        constants = [self._array(node) for node in self.wiring.nodes if node.op == "Const"]
        return [*constants, *(values for inputs in self.runs for values in inputs.values())]

    def without(self, names: Collection[str]) -> "RandomGraph":
        """Returns this graph without the named nodes. Their operands become outputs."""
        calls = [call for call, node in self._nodes.items() if self.wiring.node(node).name in names]
        return RandomGraph(self._builder, [*self._removed, *calls])

    def _outputs(self) -> list[Tensor]:
        """Returns the exported tensors, and enough others that every op's values are compared."""
        outputs: list[Tensor] = []
        read: set[Tensor] = set()
        for call in reversed(self._builder.calls):
            if call in self._removed:
                continue
            results = [result for result in call.results if result.is_live and result.is_data]
            exported = [result for result in results if result in self._builder.exported]
            # Converters must also handle an op of which only some outputs are used.
            chosen = exported if read.intersection(call.results) else results[:3]
            outputs += reversed(chosen)
            if (chosen or read.intersection(call.results)) and call.op not in (
                "Shape",
                "ZerosLike",
                "OnesLike",
            ):
                read.update(call.tensors)
        return outputs[::-1]

    def _operand(self, given: Input) -> Operand:
        if isinstance(given, tuple):
            return tuple(map(self._operand, given))
        if not isinstance(given, Tensor):
            return given
        if (call := given.call) is None or call in self._removed:
            if given not in self._sources:
                unknown = tuple(axis for axis, size in enumerate(given.shape) if size is None)
                is_fed = given.is_live and (
                    given.is_data
                    or not np.array_equal(given.runs[0], given.runs[-1])
                    or call is None
                )
                self._sources[given] = Values(
                    given.shapes[0], lambda *_: given.runs[0], (), given.dtype, is_fed, unknown
                )
            return self._sources[given]
        if call not in self._nodes:
            self._nodes[call] = Node(call.op, *map(self._operand, call.operands), **call.attributes)
        return self._nodes[call].output(call.results.index(given))

    def _array(self, node: WiredNode, run: int = 0) -> np.ndarray:
        assert node.values is not None
        if tensor := self._tensors.get(node.values):
            return tensor.runs[run].astype(tensor.dtype, order="C")
        return node.values.array("", node.outputs[0].dtype)


def random_graph(
    seed: int, number: int, ops: Collection[str] = OPS, dtypes: Sequence[str] = USUAL_DTYPES
) -> RandomGraph:
    """Returns the graph with this number. It depends on the arguments alone."""
    allowed, dtypes = OPS.intersection(ops), tuple(dtype for dtype in DTYPES if dtype in dtypes)
    dice = Dice(f"{seed}/{number}")
    for _ in range(_TRIES if allowed and dtypes else 0):
        builder = Builder(dice, allowed, dtypes)
        with np.errstate(all="raise", under="ignore"):
            Grower(builder, allowed).grow()
        if (graph := RandomGraph(builder)).op_count >= 2:
            return graph
    raise UsageError(
        f"no graph of two ops can be made from {listed(sorted(ops), 8)} in {listed(dtypes)}. Add "
        "more ops or dtypes."
    )


def _tolerance(tensor: Tensor) -> Tolerance:
    if not tensor.is_float:
        return Tolerance(rtol=0, atol=0)
    unit = ROUNDING[tensor.dtype]
    # Rounding up to a power of two keeps the last bits of the error out of the tolerance.
    atol = 2.0 ** math.ceil(math.log2(tensor.error + unit))
    return Tolerance(rtol=float(f"{min(20 * unit, 0.005):.2g}"), atol=float(f"{atol:.2g}"))
