"""Random graphs that a correct importer passes, aimed at the rewrites that converters make.

`growth` adds the `patterns` to a `builder`, `steps` draws each op's operands and attributes, and
`evaluation` computes the op in NumPy to decide whether it stays. This module turns the finished
graph into nodes, inputs and tolerances. TensorFlow is loaded only to write the GraphDef.
"""

import math
from collections.abc import Collection, Sequence

import numpy as np

from persistor.compare import Tolerance
from persistor.errors import UsageError, listed
from persistor.fixtures.fixture import FixtureData, Run
from persistor.suite.random_graphs.builder import Dice, GraphBuilder
from persistor.suite.random_graphs.evaluation import ROUNDING, Call, Input, Tensor
from persistor.suite.random_graphs.growth import Grower
from persistor.suite.random_graphs.steps import STEPS
from persistor.suite.values import Values, const
from persistor.suite.wiring import Node, Operand, WiredNode, Wiring
from persistor.tensors import Arrays

OPS = frozenset(STEPS)
DTYPES = ("float32", "float64", "float16", "int32", "int64", "bool")
USUAL_DTYPES = ("float32", "int32", "bool")
_TRIES = 30
_READ_ONLY_SHAPES = ("Shape", "ZerosLike", "OnesLike")


class RandomGraph:
    """A finished graph. The ops in `removed` are left out, and their values are fed instead."""

    def __init__(self, builder: GraphBuilder, removed: Collection[Call] = ()) -> None:
        self._builder, self._removed = builder, removed
        self._nodes: dict[Call, Node] = {}
        self._sources: dict[Tensor, Values] = {}
        self._settings: dict[str, Values] = {}
        outputs = self._choose_outputs()
        self.wiring = Wiring([self._operand(tensor) for tensor in outputs], "int32")
        self._tensors = {values: tensor for tensor, values in self._sources.items()}
        self._outputs = dict(zip((wire.name for wire in self.wiring.results), outputs, strict=True))
        self.tolerances = {name: _tolerance(tensor) for name, tensor in self._outputs.items()}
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

    def fixture(self) -> FixtureData:
        """Returns the graph with its runs. The outputs are NumPy's, and not yet TensorFlow's."""
        first, *later = (
            Run(inputs, {name: t.runs[run].astype(t.dtype) for name, t in self._outputs.items()})
            for run, inputs in enumerate(self.runs)
        )
        return FixtureData(
            first.inputs,
            first.predictions,
            graph=self.graph(),
            tolerances=self.tolerances,
            later_runs=later,
        )

    def arrays(self) -> list[np.ndarray]:
        """Returns the values of all constants, and of the inputs of every run."""
        constants = [self._array(node) for node in self.wiring.nodes if node.op == "Const"]
        return [*constants, *(values for inputs in self.runs for values in inputs.values())]

    def without(self, names: Collection[str]) -> "RandomGraph":
        """Returns this graph without the named nodes. Their operands become outputs."""
        calls = [call for call, node in self._nodes.items() if self.wiring.node(node).name in names]
        return RandomGraph(self._builder, {*self._removed, *calls})

    def _choose_outputs(self) -> list[Tensor]:
        """Returns the exported tensors, and enough others that every op's values are compared."""
        outputs: list[Tensor] = []
        read: set[Tensor] = set()
        for call in reversed(self._builder.calls):
            if call in self._removed:
                continue
            chosen = [result for result in call.results if result.is_live and result.is_data][:3]
            # If one output of a Split is read, the others stay unused, as in real models.
            if is_read := not read.isdisjoint(call.results):
                chosen = [result for result in chosen if result in self._builder.exported]
            outputs += reversed(chosen)
            if (chosen or is_read) and call.op not in _READ_ONLY_SHAPES:
                read.update(call.tensors)
        return outputs[::-1]

    def _operand(self, given: Input) -> Operand:
        if isinstance(given, tuple):
            return tuple(map(self._operand, given))
        if not isinstance(given, Tensor):
            literal = const(given, "int32")
            is_shared = self._builder.shares_settings
            return self._settings.setdefault(repr(given), literal) if is_shared else literal
        if (call := given.call) is None or call in self._removed:
            if given not in self._sources:
                self._sources[given] = _source(given)
            return self._sources[given]
        if call not in self._nodes:
            self._nodes[call] = Node(call.op, *map(self._operand, call.operands), **call.attributes)
        return self._nodes[call].output(call.results.index(given))

    def _array(self, node: WiredNode, run: int = 0) -> np.ndarray:
        assert node.values is not None
        if tensor := self._tensors.get(node.values):
            return tensor.runs[run].astype(tensor.dtype, order="C")
        return node.values.array("", node.outputs[0].dtype)


def _source(tensor: Tensor) -> Values:
    """Returns a placeholder or a constant for `tensor`. A fixed shape is a constant."""
    first, last = tensor.runs[0], tensor.runs[-1]
    is_fed = tensor.is_live and (
        tensor.is_data or not tensor.call or not np.array_equal(first, last)
    )
    unknown = tuple(axis for axis, size in enumerate(tensor.shape) if size is None)
    return Values(first.shape, lambda *_: first, (), tensor.dtype, is_fed, unknown)


def random_graph(
    seed: int,
    number: int,
    ops: Collection[str] = OPS,
    dtypes: Sequence[str] = USUAL_DTYPES,
    *,
    may_be_large: bool = True,
) -> RandomGraph:
    """Returns the graph with this number. It depends on the arguments alone."""
    allowed, dtypes = OPS.intersection(ops), tuple(dtype for dtype in DTYPES if dtype in dtypes)
    dice = Dice(f"{seed}/{number}")
    for _ in range(_TRIES if allowed and dtypes else 0):
        builder = GraphBuilder(dice, allowed, dtypes, may_be_large)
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
