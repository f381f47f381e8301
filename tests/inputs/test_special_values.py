import numpy as np
import pytest

from persistor.errors import PersistorError
from persistor.inputs.making import make_input
from persistor.manifest.input_rules import read_input_rule
from persistor.manifest.nodes import parse_document
from persistor.tensors import DTYPES, TensorSpec


def drawn(keys, dtype="float32", shape=(5, 8)):
    rule = read_input_rule(parse_document(f"{{random: uniform, {keys}}}", "input", key="x"))
    return make_input(rule, TensorSpec("x", DTYPES[dtype], shape), 0, "entry")


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_a_quarter_becomes_special_and_the_rest_stays(dtype):
    plain, mixed, limits = (
        drawn("low: 0.5", dtype),
        drawn("low: 0.5, special: true", dtype),
        np.finfo(dtype),
    )
    special = mixed[mixed != plain]
    assert (mixed.dtype, special.size, np.isnan(special).any()) == (dtype, 10, True)
    assert set(special[~np.isnan(special)]) == {
        np.inf,
        -np.inf,
        0,
        limits.min,
        limits.max,
        limits.tiny,
    }
    assert set(np.signbit(special[special == 0])) == {True, False}


def test_listed_values_keep_every_digit():
    values = drawn("special: [min, 9007199254740993]", "int64")
    assert set(values.ravel().tolist()) == {0, 1, -(2**63), 2**53 + 1}
    assert np.isneginf(drawn("special: [-.inf, NaN]")).sum() == 5


@pytest.mark.parametrize(
    ("special", "dtype", "shape", "words"),
    [
        ("[nan]", "int32", (8,), "int32, which has no value 'nan'"),
        ("[300]", "uint8", (8,), "does not fit"),
        ("[nann]", "float32", (8,), "Did you mean 'nan'"),
        ("true", "float32", (3,), "too few for 8"),
    ],
)
def test_what_cannot_be_mixed_in_is_refused(special, dtype, shape, words):
    with pytest.raises(PersistorError, match=words):
        drawn(f"special: {special}", dtype, shape)
