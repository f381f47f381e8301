import functools
import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from persistor.embeddings import get_tensor_output
from persistor.errors import InputError, ModelError
from tests.projector import pictures, points

v1 = tf.compat.v1
X, Y, WEIGHTS = points(11, 4), np.arange(11), points(4, 3, seed=1)
HIDDEN = np.tanh(X @ WEIGHTS)


def graph(shape=(None, 4), finish=lambda hidden: hidden):
    with tf.Graph().as_default() as built:
        x = v1.placeholder(tf.float32, shape, "x")
        tf.identity(finish(tf.tanh(x @ tf.constant(WEIGHTS, name="weights"))), "hidden")
    return built


def echo(shape, dtype=tf.float32):
    with tf.Graph().as_default() as built:
        tf.identity(v1.placeholder(dtype, shape, "x"), "hidden")
    return built


def collect(model, data, name="hidden", **options):
    return get_tensor_output(model, data, name, **{"batch_size": 4, "progress": False, **options})


def assert_close(actual, expected):
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)


def dataset(*parts):
    return tf.data.Dataset.from_tensor_slices(parts if len(parts) > 1 else parts[0])


def refilled_buffer():
    buffer = np.empty(4, np.float32)
    for row in X:
        buffer[:] = row
        yield buffer


def queue_input_fn():
    row, label = v1.train.slice_input_producer([X, Y], num_epochs=1, shuffle=False)
    return tuple(v1.train.batch([row, label], 3, allow_smaller_final_batch=True))


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 3

    def __getitem__(self, index):
        return X[index * 5 : index * 5 + 5], Y[index * 5 : index * 5 + 5]


FORMS = {
    "array": lambda: X,
    "float64": lambda: X.astype(np.float64),
    "tensor": lambda: tf.constant(X),
    "nested list": X.tolist,
    "mapping": lambda: {"x:0": X, "hidden": HIDDEN, "weights": Y},
    "mapping by shape": lambda: {"pixels": X, "label": Y},
    "features and labels": lambda: (X, Y),
    "list of batches": lambda: [X[:7], X[7:7], X[7:]],
    "batches as lists": lambda: iter([[X[:7], Y[:7]], [X[7:], Y[7:]]]),
    "batches of samples": lambda: iter([list(X[:2]), list(X[2:])]),
    "samples": refilled_buffer,
    "data set": lambda: dataset(X, Y).batch(3),
    "unbatched data set": lambda: dataset(X, Y),
    "dict features": lambda: dataset({"x": X, "id": Y}, Y).batch(5),
    "keras loader": Batches,
    "input_fn": lambda: lambda params, mode: dataset({"f": X}, Y).batch(params["batch_size"]),
    "input_fn with a batch size": lambda: lambda batch_size: dataset(X).batch(batch_size),
    "input_fn of constants": lambda: lambda: (tf.constant(X), None),
    "input_fn of eager tensors": lambda: functools.partial(lambda x: {"x": x}, tf.constant(X)),
    "one-shot input_fn": lambda: (
        lambda: v1.data.make_one_shot_iterator(dataset(X, Y).batch(3)).get_next()
    ),
    "initialisable input_fn": lambda: (
        lambda: v1.data.make_initializable_iterator(dataset(X, Y).batch(3)).get_next()
    ),
    "queue input_fn": lambda: queue_input_fn,
}


@pytest.mark.parametrize("batch", [None, 3])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_data_gives_each_row_in_order(form, batch):
    assert_close(collect(graph((batch, 4)), FORMS[form]()), HIDDEN)


def test_batch_size_built_into_the_graph_is_filled_up():
    model = graph(finish=lambda hidden: tf.reshape(hidden, (4, 3)))
    assert_close(collect(model, X), HIDDEN)


def test_limit_ends_a_data_set_that_repeats():
    assert_close(collect(graph(), dataset(X).batch(3).repeat(), limit=13), HIDDEN[np.r_[:11, :2]])
    with pytest.raises(InputError, match="repeats for ever"):
        collect(graph(), dataset(X).repeat())


def test_batches_are_drawn_only_as_they_are_needed():
    drawn = itertools.count()
    with pytest.raises(InputError, match="each sample has shape"):
        collect(graph(), (X if next(drawn) < 2 else X.T for _ in range(99)))
    assert next(drawn) == 3
    collect(graph(), (X for _ in drawn), limit=22)
    assert next(drawn) == 6


def test_progress_counts_the_samples(capsys):
    get_tensor_output(graph(), X, "hidden")
    assert "11/11" in capsys.readouterr().err


def test_grey_images_get_their_channel_and_rows_are_flat():
    images = pictures(5, 3, 3)
    for data in (images, dataset(images), dataset(images).batch(2)):
        assert_close(collect(echo((None, 3, 3, 1)), data), images.reshape(5, 9))


@pytest.mark.parametrize("shape", [(), None])
def test_switch_is_fed_and_never_guessed(shape):
    model = graph(finish=lambda hidden: hidden * v1.placeholder(tf.float32, shape, "keep_prob"))
    assert_close(collect(model, X, feed={"keep_prob:0": 0.5}), HIDDEN / 2)
    assert_close(collect(model, {"x": X, "keep_prob": 0.5}), HIDDEN / 2)
    with pytest.raises(InputError, match="--feed keep_prob=1.0"):
        collect(model, X)


def test_keras_layer_runs_in_inference_mode_on_the_right_input():
    left, right = keras.Input((4,), name="left"), keras.Input((4,), name="right")
    dense = keras.layers.Dense(3, "tanh", use_bias=False, name="hidden")
    hidden = dense(keras.layers.Dropout(0.5)(right))
    model = keras.Model([left, right], keras.layers.Concatenate(name="both")([left, hidden]))
    dense.set_weights([WEIGHTS])
    for data in ((-X, X), [-X, X], {"right": X, "left": -X}, dataset((-X, X), Y).batch(3)):
        assert_close(collect(model, data), HIDDEN)
    assert_close(collect(model, [-X, X], "both"), np.hstack([-X, HIDDEN]))


def two_inputs():
    with tf.Graph().as_default() as built:
        tf.subtract(*(v1.placeholder(tf.float32, (None, 4), name) for name in "za"), "hidden")
    return built


@pytest.mark.parametrize(
    ("model", "data", "message"),
    [
        (graph, (X[:5], X[5:10]), "only its first array is run"),
        (two_inputs, (X, -X), "in that order, and would also fit in another"),
        (two_inputs, {"z": X, "labels": -X}, "no 'a', so 'labels' is fed to it"),
        (
            lambda: graph(finish=lambda h: tf.transpose(tf.tile(h, (1, 2)))[:4]),
            X[:8],
            "is not the batch",
        ),
    ],
)
def test_rows_that_may_not_be_what_was_meant_are_pointed_out(model, data, message):
    with pytest.warns(UserWarning, match=message):
        collect(model(), data)


def test_estimator_folder_gives_the_layer_that_tensorflow_1_recorded(test_data):
    folder = test_data / "tf1-models" / "estimator"
    with np.load(folder / "expected.npz") as recorded:
        x, labels, hidden = recorded["x"], recorded["labels"], recorded["hidden"]
    for data in (x, lambda: dataset({"x": x}, labels).batch(16)):
        assert_close(collect(folder, data, "hidden/Tanh:0", batch_size=16), hidden)


def test_a_runs_warning_reaches_the_user_once(tmp_path):
    (gain := tmp_path / "gain.txt").write_text("1")
    with tf.Graph().as_default() as built:
        x = v1.placeholder(tf.float32, (None, 4)) * tf.strings.to_number(tf.io.read_file(str(gain)))
        tf.tanh(x @ WEIGHTS, "hidden")
    with pytest.warns(UserWarning, match="ReadFile") as warned:
        assert_close(collect(built, X), HIDDEN)
    assert sum("ReadFile" in str(warning.message) for warning in warned) == 1


def test_folder_of_images_is_read_in_order_without_its_litter(tmp_path):
    for level, name in enumerate(["cats/a.PNG", "cats/b.bmp", "dogs/old/a.png"]):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (5 + level, 9), level * 51).save(tmp_path / name)
    for name in ("cats/._a.png", "cats/Thumbs.db", "notes.txt"):
        (tmp_path / name).write_text("litter")
    (tmp_path / "dogs" / "loop").symlink_to(tmp_path)
    expected = np.repeat([[0], [0.2], [0.4]], 4, axis=1)
    assert_close(collect(echo((2, 2, 2, 1)), tmp_path, preprocess="hub"), expected)
    steps = {"range": (0, 1), "size": 2, "channels": "grey"}
    assert_close(collect(echo(None), tmp_path, preprocess=steps), expected)
    with pytest.warns(UserWarning, match="pixels as 0..255"):
        assert_close(collect(echo((None, 2, 2, 1)), tmp_path), expected * 255)


@pytest.mark.parametrize(
    ("model", "data", "name", "message"),
    [
        (graph, X, "hiden", "Did you mean 'hidden'"),
        (graph, X, "weights", "does not depend on the data"),
        (lambda: graph(finish=tf.transpose), X, "hidden", "no row for each sample"),
        (lambda: echo((None, None)), [X, X[:, :2]], "hidden", "2 for sample 11"),
        (graph, X[:0], "hidden", "empty"),
        (graph, iter([]), "hidden", "empty"),
        (graph, {"train": X, "test": X}, "hidden", "not clear which array"),
        (graph, (X[:7], X[7:]), "hidden", "Give batches as a list"),
        (graph, lambda features: features, "hidden", "missing a required argument: 'features'"),
        (graph, lambda: next(iter(dataset(X).batch(3))), "hidden", "return the tf.data.Dataset"),
        (graph, X, None, "name as text"),
        (graph, 5, "hidden", "not a data set"),
    ],
)
def test_what_cannot_give_rows_is_explained(model, data, name, message):
    with pytest.raises((InputError, ModelError), match=message):
        collect(model(), data, name)
