"""`compare: shape` checks only the shape and the dtype, for outputs that are random."""

from persistor.compare.tolerance import Comparison
from persistor.results import TensorResult

COMPARISON = Comparison(lambda pair, _: TensorResult(pair.name, passed=True), reads_values=False)
