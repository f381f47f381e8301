"""TensorFlow itself, on the graph as it is stored. Only here are intermediates compared too."""

from persistor.errors import FixtureError
from persistor.execution.intermediates import fetch_live
from persistor.execution.pieces import Piece
from persistor.execution.session import GraphRunner
from persistor.fixtures.fixture import Fixture, tolerance_of
from persistor.graphdef.effects import is_random
from persistor.graphdef.known_reasons import known_reason
from persistor.graphdef.tensorflow import GraphDef
from persistor.runtimes.backend import Backend, Runner
from persistor.tensors import Arrays

# With none of these, a tensor always has a value, and fetching it changes nothing.
_NEED_OWN_RUN = ("Switch", "Enter", "TemporaryVariable")


class TensorFlow(Backend[Piece]):
    is_reference = True

    def piece_for(self, graph: GraphDef, fixture: Fixture, *, lift: bool) -> Piece:
        _refuse_uninitialised(graph, fixture)
        others = [name for name in fixture.intermediates if name not in fixture.predictions]
        return Piece(graph, fixture.inputs, list(fixture.predictions), intermediates=others)

    def convert(self, piece: Piece) -> Piece:
        return piece

    def open(self, artefact: Piece) -> Runner:
        return _Session(artefact)


class _Session(Runner):
    def __init__(self, piece: Piece) -> None:
        self._graph = piece.graph
        is_apart = any(word in node.op for node in piece.graph.node for word in _NEED_OWN_RUN)
        self._apart = list(piece.intermediates) if is_apart else []
        self._together = [*piece.outputs, *(() if is_apart else piece.intermediates)]
        self._runner = GraphRunner(piece.graph, [*piece.inputs, *self._together])

    def run(self, inputs: Arrays) -> Arrays:
        values = self._runner.run(inputs, self._together)
        self.repairs = tuple(self._runner.repairs)
        return values | fetch_live(self._graph, inputs, self._apart)[0] if self._apart else values

    def close(self) -> None:
        self._runner.close()


def _refuse_uninitialised(graph: GraphDef, fixture: Fixture) -> None:
    """Such a fixture passes now and then by luck, which is worse than never."""
    for node in graph.node:
        if node.op == "Empty" and is_random(node):
            values = fixture.predictions.get(node.name)
            is_shape_only = tolerance_of(fixture, node.name).compare == "shape"
            if values is not None and values.size and not is_shape_only:
                raise FixtureError(known_reason(graph, [node.name], fixture.inputs))


BACKEND = TensorFlow()
