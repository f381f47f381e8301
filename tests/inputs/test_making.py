import numpy as np
import pytest

from persistor.errors import InputError
from persistor.inputs.fitting import fit
from persistor.inputs.making import make_input
from persistor.manifest.input_rules import read_input_rule
from persistor.manifest.nodes import parse_document
from persistor.manifest.spec import FileInput, FileRef, RandomInput, ValueInput
from persistor.tensors import DTYPES, TensorSpec
from tests.workspace import run_python


def spec(dtype="float32", shape=None, name="x"):
    return TensorSpec(name, DTYPES[dtype], shape)


def made(source, target, seed=0, entry="e"):
    return make_input(source, target, seed, entry)


@pytest.mark.parametrize(
    ("value", "dtype"),
    [(0.1, "float32"), (0.1, "bfloat16"), (3.0, "uint8"), (1, "bool"), (255, "uint8"),
     (np.nan, "float16"), (1 + 0j, "float32"), (2**63 - 1, "uint64"), (True, "float32")],
)  # fmt: skip
def test_a_cast_that_keeps_the_value_is_made(value, dtype):
    fitted = fit(value, spec(dtype))
    assert fitted.dtype == DTYPES[dtype]
    np.testing.assert_allclose(fitted.astype(complex), complex(value), rtol=2**-8)


@pytest.mark.parametrize(
    ("value", "dtype"),
    [(0.5, "int32"), (256, "uint8"), (-1, "uint8"), (-1, "uint64"), (2, "bool"), (np.nan, "int64"),
     (1e39, "float32"), (70_000, "float16"), (1j, "float32"), (2.0**63, "int64"),
     (np.uint64(2**63), "int64"), ("1", "int32"), (1, "string")],
)  # fmt: skip
def test_a_cast_that_changes_the_value_is_refused(value, dtype):
    with pytest.raises(InputError, match=f"input 'x' takes dtype {dtype}"):
        fit(value, spec(dtype))


def test_a_wrong_shape_gives_both_shapes():
    with pytest.raises(
        InputError, match=r"takes shape \[\?, 4\], and was given \[4\]. Add the batch"
    ):
        fit(np.zeros(4), spec(shape=(None, 4)))


def test_random_values_depend_on_the_seed_and_both_names_alone():
    def draw(seed=0, entry="e", name="x"):
        return made(RandomInput(), spec(shape=(4,), name=name), seed, entry).tobytes()

    assert draw() == draw()
    assert len({draw(), draw(seed=1), draw(entry="f"), draw(name="y")}) == 4


@pytest.mark.parametrize(
    ("source", "dtype", "low", "high"),
    [
        (RandomInput(), "float32", 0, 1),
        (RandomInput(), "uint8", 0, 255),
        (RandomInput(), "int64", 0, 1),
        (RandomInput(), "bool", 0, 1),
        (RandomInput(low=-2, high=6), "float64", -2, 6),
        (RandomInput("integers", low=3, high=10), "int32", 3, 9),
        (RandomInput("integers", high=10), "float32", 0, 9),
    ],
)
def test_random_values_fill_their_range(source, dtype, low, high):
    values = made(source, spec(dtype, (None, 20_000)))
    assert (values.dtype, values.shape) == (DTYPES[dtype], (1, 20_000))
    np.testing.assert_allclose([float(values.min()), float(values.max())], [low, high], atol=0.01)


def test_normal_values_have_their_mean_and_spread():
    values = made(RandomInput("normal", (50_000,), mean=5, std=2), spec())
    np.testing.assert_allclose([values.mean(), values.std()], [5, 2], atol=0.05)


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        (RandomInput(), spec(shape=(None, None, 3)), "dimension 1 of input 'x'"),
        (RandomInput(), spec(), "unknown rank"),
        (RandomInput(), spec("string", (1,)), "takes text"),
        (RandomInput(shape=(10**6, 10**6)), spec(), "the limit is 2,147,483,647"),
        (RandomInput("integers", (1,), high=300), spec("uint8"), "from 0 to 256"),
        (ValueInput([[1], [1, 2]]), spec(), "not a regular array"),
        (ValueInput("abc"), spec(), "was given the text 'abc'"),
    ],
)
def test_what_cannot_be_made_is_explained(source, target, message):
    with pytest.raises(InputError, match=message):
        made(source, target)


def test_a_word_is_read_as_the_dtype_calls_for():
    assert made(ValueInput("no"), spec("bool")).item() is False
    assert made(ValueInput(["no", "é"]), spec("string")).tolist() == [b"no", "é".encode()]


def test_arrays_come_from_npy_and_npz_files(tmp_path):
    def read(file, key=None):
        return made(FileInput(FileRef(tmp_path / file, file), key), spec()).tolist()

    np.save(tmp_path / "a.npy", np.asfortranarray(np.array([[1, 2], [3, 4]], ">f8")))
    np.savez(tmp_path / "b.npz", x=[1], mask=[2])
    np.save(tmp_path / "pickled.npy", np.array([{}], object))
    (tmp_path / "short.npy").write_bytes((tmp_path / "a.npy").read_bytes()[:-8])
    assert (read("a.npy"), read("b.npz"), read("b.npz", "mask")) == ([[1, 2], [3, 4]], [1], [2])
    for file, key, message in [
        ("b.npz", "masks", "Did you mean 'mask'"),
        ("pickled.npy", None, "pickled objects, which are never loaded"),
        ("short.npy", None, "truncated or damaged"),
    ]:
        with pytest.raises(InputError, match=message):
            read(file, key)


def test_a_saved_feed_dict_gives_its_arrays_by_tensor_name_and_as_bfloat16(tmp_path):
    feeds = {"x:0": np.array([1.5, -2], DTYPES["bfloat16"]), "y:0": np.zeros(2)}
    np.savez(tmp_path / "feeds.npz", **feeds)
    source = FileInput(FileRef(tmp_path / "feeds.npz", "feeds.npz"))
    assert made(source, spec("bfloat16")).tolist() == [1.5, -2]


def test_a_range_that_overflows_is_refused_and_not_drawn_as_infinities():
    with pytest.raises(InputError, match="overflows float32"):
        made(RandomInput(low=-3e38, high=3e38), spec(shape=(4,)))


def typed(text, dtype):
    source = read_input_rule(parse_document(f"value: {text}", "input", key="x"))
    return made(source, spec(dtype)).tolist()


@pytest.mark.parametrize(
    ("text", "dtype", "expected"),
    [
        ("[9007199254740993, 1.0]", "int64", [2**53 + 1, 1]),
        ("[[-9007199254740993], [1e0]]", "int64", [[-(2**53) - 1], [1]]),
        ("['9007199254740993', true]", "int64", [2**53 + 1, 1]),
        ("9007199254740993.0", "int64", 2**53 + 1),
        ("9.007199254740993e15", "int64", 2**53 + 1),
        ("1.23456789e18", "int64", 123456789 * 10**10),
        ("1000000000000000001.0", "int64", 10**18 + 1),
        ("[9223372036854775807, 2.0]", "int64", [2**63 - 1, 2]),
        ("[18446744073709551615.0, 9007199254740993, 0.0]", "uint64", [2**64 - 1, 2**53 + 1, 0]),
        ("[100000000000000000000000, 1]", "float64", [1e23, 1]),
    ],
)
def test_a_large_number_keeps_every_digit(text, dtype, expected):
    assert typed(text, dtype) == expected


@pytest.mark.parametrize(
    ("text", "dtype"),
    [("9007199254740993.5", "int64"), ("[-9223372036854775809, 1.0]", "int64"), ("256", "uint8"),
     ("[-1, 18446744073709551615]", "uint64"), ("'1e999999999'", "int64"), (".nan", "int32")],
)  # fmt: skip
def test_a_number_that_is_no_integer_of_the_dtype_is_refused(text, dtype):
    with pytest.raises(InputError, match=f"takes dtype {dtype}, and the value .* does not fit"):
        typed(text, dtype)


def test_a_list_from_python_keeps_every_digit():
    assert fit([[2**53 + 1, np.float32(1)]], spec("int64")).tolist() == [[2**53 + 1, 1]]


def test_importing_the_inputs_loads_no_tensorflow():
    done = run_python("import sys, persistor.inputs.making; print('tensorflow' in sys.modules)")
    assert done.stdout.split() == ["False"], done.stderr
