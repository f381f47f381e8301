"""Only the shape and the dtype count, as for the output of a random op."""

from persistor.compare.comparison import Comparison, Pair
from persistor.compare.tolerance import Tolerance
from persistor.results import TensorResult


def _judge(pair: Pair, _: Tolerance) -> TensorResult:
    return TensorResult(pair.name, passed=True)


COMPARISON = Comparison(_judge, reads_values=False)
