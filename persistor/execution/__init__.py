"""Runs graphs on TensorFlow: sessions, repairs, intermediates, subgraphs and rounding checks."""

from persistor.errors import ModelError


class NodeError(ModelError):
    """A graph failed to run. `node` and `op` name the failing node and its type, if known."""

    def __init__(self, message: str, *, node: str = "", op: str = "") -> None:
        super().__init__(message)
        self.node, self.op = node, op
