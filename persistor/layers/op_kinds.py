"""Sorts ops into kinds by their names, which TensorFlow, LiteRT, ONNX and OpenVINO spell alike."""

import re
from collections.abc import Callable


def _named(pattern: str) -> Callable[[str], bool]:
    """Returns a test of whether an op's name, in lower case and without `_`, matches `pattern`."""
    expression = re.compile(pattern)
    return lambda op: expression.search(op.lower().replace("_", "")) is not None


is_product = _named("conv(?!ert)|matmul|gemm|fullyconnected|einsum")
"""Convolutions and matrix products, which sum many weighted inputs."""
is_scaling = _named("^(qlinear)?(mul|multiply|div|divide|prelu|batchnormalization)$")
is_addition = _named("^(qlinear)?(add|sub|subtract)$")
keeps_scale = _named("relu|clip|concat|pad|pool|mean$|^(de|fake)?quantize|^cast|^convert")
is_pooling = _named("pool|mean$|^(reduce)?(max|sum)$")
is_activation = _named("elu|softmax|softplus|sigmoid|tanh|clip|minimum|maximum")
is_clipping = _named("relu6|clip|minimum|quant")
is_maximum = _named("max")
is_quantising = _named("^(de|fake)?quantize(linear)?$")
has_fixed_range = _named("softmax|sigmoid|logistic|tanh|l2norm")
"""Ops whose quantised range does not depend on the calibration data."""
is_opaque = _named("lstm|gru|rnn|while|loop|scan|^if$|tensoriterator|attention|composite")
"""Ops that hide many steps, and perhaps weights, inside."""
is_copy = _named(
    "^(identityn?|reshape|(un)?squeeze|expanddims|flatten|transpose|stopgradient|ensureshape)$"
)
"""Ops that keep every value as it is."""
