"""Files in the layout of Keras 1.2.2, written by hand and checked against NumPy."""

import json

import h5py
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from persistor.errors import ModelError
from persistor.models.causes import KerasEvent, KerasRemark
from tests.keras_runs import assert_close, opened, predict, run_and_replay, sample


def layer(kind, name, shape=None, **settings):
    if shape:
        settings |= {"batch_input_shape": [None, *shape], "input_dtype": "float32"}
    return {"class_name": kind, "config": {"name": name, **settings}}


def dense(name, units, shape=None, **settings):
    return layer("Dense", name, shape, output_dim=units, activation="linear", **settings)


def sequential(*layers):
    return {"class_name": "Sequential", "config": list(layers)}


def arrays(*shapes):
    return [sample(*shape, seed=seed) / 2 for seed, shape in enumerate(shapes, 1)]


@pytest.fixture
def keras1(tmp_path):
    def write(config, weights, theano=False, version="1.2.2", **options):
        with h5py.File(tmp_path / "old.h5", "w") as file:
            file.attrs.update(keras_version=version, model_config=json.dumps(config))
            root = file.create_group("model_weights")
            root.attrs["layer_names"] = [name.encode() for name in weights]
            if version >= "2":
                root.attrs.update(keras_version=version, backend="theano")
            for name, values in weights.items():
                names = [f"{name}_{i}{'' if theano else ':0'}" for i in range(len(values))]
                group = root.create_group(name)
                group.attrs["weight_names"] = [name.encode() for name in names]
                group.update(zip(names, values, strict=True))
        return opened(tmp_path / "old.h5", **options)

    return write


def gate(x):
    return np.clip(0.2 * x + 0.5, 0, 1)


def lstm(steps, weights):
    h = c = np.zeros((len(steps), len(weights[2])))
    for x in steps.swapaxes(0, 1):
        i, g, f, o = (x @ weights[k] + h @ weights[k + 1] + weights[k + 2] for k in (0, 3, 6, 9))
        c = gate(f) * c + gate(i) * np.tanh(g)
        h = gate(o) * np.tanh(c)
    return h


RECURRENT = {"output_dim": 3, "activation": "tanh", "inner_activation": "hard_sigmoid"}
GATE_SHAPES = [(2, 3), (3, 3), (3,)]
STEPS = sample(2, 4, 2)


def test_a_bidirectional_lstm_joins_its_gates_in_the_new_order(keras1):
    inner = layer("LSTM", "lstm", **RECURRENT)
    both = layer("Bidirectional", "both", (4, 2), layer=inner, merge_mode="concat")
    weights = arrays(*GATE_SHAPES * 8)
    model = keras1(sequential(both), {"both": weights})
    assert model.find_input("bidirectional_input_1").shape == (None, 4, 2)
    expected = np.hstack([lstm(STEPS, weights[:12]), lstm(STEPS[:, ::-1], weights[12:])])
    assert_close(predict(model, STEPS), expected)


@pytest.mark.parametrize("mode", ["cpu", "gpu"])
def test_a_gru_resets_before_it_multiplies(keras1, mode):
    wz, uz, bz, wr, ur, br, wh, uh, bh = weights = arrays(*GATE_SHAPES * 3)
    h = np.zeros((2, 3))
    for x in STEPS.swapaxes(0, 1):
        z, r = gate(x @ wz + h @ uz + bz), gate(x @ wr + h @ ur + br)
        h = z * h + (1 - z) * np.tanh(x @ wh + (r * h) @ uh + bh)
    if mode == "gpu":
        weights = [np.hstack(weights[part::3]) for part in range(3)]
    config = sequential(layer("GRU", "gru", (4, 2), consume_less=mode, **RECURRENT))
    assert_close(predict(keras1(config, {"gru": weights}), STEPS), h)


def windows(images, size, margins, stride, filler=0):
    padded = np.pad(images, [(0, 0), *margins, (0, 0)], constant_values=filler)
    return sliding_window_view(padded, size, (1, 2))[:, ::stride, ::stride]


IMAGES = sample(1, 6, 6, 2)


@pytest.mark.parametrize(
    ("theano", "ordering", "border", "stride", "margins"),
    [
        (False, "tf", "valid", 1, [(0, 0), (0, 0)]),
        (False, "th", "same", 2, [(0, 1), (0, 0)]),
        (True, "th", "valid", 1, [(0, 0), (0, 0)]),
        (True, "tf", "same", 2, [(1, 1), (1, 0)]),
        (True, "th", "full", 1, [(2, 2), (1, 1)]),
    ],
)
def test_a_convolution_follows_its_backend_and_ordering(
    keras1, theano, ordering, border, stride, margins
):
    kernel, bias = arrays((3, 2, 2, 4), (4,))
    applied = kernel[::-1, ::-1] if theano else kernel
    expected = np.einsum("nhwcij,ijco->nhwo", windows(IMAGES, (3, 2), margins, stride), applied)
    images, expected = IMAGES, expected + bias
    if ordering == "th":
        images, expected = images.transpose(0, 3, 1, 2), expected.transpose(0, 3, 1, 2)
        kernel = kernel.transpose(3, 2, 0, 1)
    settings = {"nb_filter": 4, "nb_row": 3, "nb_col": 2, "subsample": [stride, stride]}
    settings |= {"border_mode": border, "dim_ordering": ordering}
    convolution = layer("Convolution2D", "conv", images.shape[1:], **settings)
    config = sequential(convolution, layer("Flatten", "flat"))
    model = keras1(config, {"conv": [kernel, bias], "flat": []}, theano)
    assert_close(predict(model, images), expected.reshape(1, -1))


@pytest.mark.parametrize("generation", ["1.0", "1.2", "2.1"])
def test_a_1d_kernel_from_theano_is_flipped(keras1, generation):
    kernel, bias = arrays((3, 2, 5), (5,))
    expected = np.einsum("ntck,kco->nto", sliding_window_view(STEPS, 3, 1), kernel[::-1]) + bias
    if generation == "2.1":
        shape = [None, 4, 2]
        config = layer("Conv1D", "conv", filters=5, kernel_size=[3], batch_input_shape=shape)
    else:
        config = layer("Convolution1D", "conv", (4, 2), nb_filter=5, filter_length=3)
        kernel = kernel[:, None].transpose((3, 2, 0, 1) if generation == "1.0" else (0, 1, 2, 3))
    model = keras1(sequential(config), {"conv": [kernel, bias]}, True, generation)
    assert_close(predict(model, STEPS), expected)


@pytest.mark.parametrize(("kind", "reduce"), [("Max", np.nanmax), ("Average", np.nanmean)])
def test_theano_pads_a_pooling_window_in_front(keras1, kind, reduce):
    settings = {"pool_size": [3, 2], "strides": [2, 2], "border_mode": "same", "dim_ordering": "tf"}
    config = sequential(layer(f"{kind}Pooling2D", "pool", (6, 6, 2), **settings), dense("mix", 1))
    kernel, bias = arrays((2, 1), (1,))
    model = keras1(config, {"pool": [], "mix": [kernel, bias]}, theano=True)
    pooled = reduce(windows(IMAGES, (3, 2), [(1, 1), (1, 0)], 2, np.nan), axis=(4, 5))
    assert_close(predict(model, IMAGES), pooled @ kernel + bias)


def test_padding_takes_the_ordering_of_the_other_layers(keras1):
    padding = layer("ZeroPadding2D", "pad", (2, 6, 6), padding=[1, 0, 0, 2])
    pool = layer("GlobalAveragePooling2D", "mean", dim_ordering="th")
    images = IMAGES.transpose(0, 3, 1, 2)
    model = keras1(sequential(padding, pool), {"pad": [], "mean": []})
    assert_close(predict(model, images), images.sum((2, 3)) / (7 * 8))


X = sample(3, 4)


def cosine(a, b):
    lengths = np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1)
    return ((a * b).sum(1) / lengths)[:, None, None]


@pytest.mark.parametrize(
    ("mode", "merge"),
    [
        ("sum", np.add),
        ("mul", np.multiply),
        ("max", np.maximum),
        ("ave", lambda a, b: (a + b) / 2),
        ("concat", lambda a, b: np.hstack([a, b])),
        ("dot", lambda a, b: (a * b).sum(1, keepdims=True)),
        ("cos", cosine),
    ],
)
def test_a_sequential_may_start_by_merging_others(keras1, mode, merge):
    branches = [sequential(dense(name, 2, (4,))) for name in "ab"]
    config = sequential(layer("Merge", "merge", mode=mode, dot_axes=[1, 1], layers=branches))
    w, b, v, c = arrays((4, 2), (2,), (4, 2), (2,))
    model = keras1(config, {"a": [w, b], "b": [v, c]})
    assert_close(predict(model, X, -X), merge(X @ w + b, -X @ v + c))


def test_a_functional_model_with_a_shared_nested_model(keras1):
    def node(config, *calls, name=None):
        return {**config, "name": name or config["config"]["name"], "inbound_nodes": list(calls)}

    norm = layer("BatchNormalization", "norm", (4,), mode=0, axis=-1, epsilon=0.01)
    tower = sequential(norm, layer("Dropout", "drop", p=0.5), dense("mix", 2))
    layers = [
        node(layer("InputLayer", "a", (4,))),
        node(layer("InputLayer", "b", (4,))),
        node(tower, [["a", 0, 0]], [["b", 0, 0]], name="tower"),
        node(layer("Merge", "both", mode="concat"), [["tower", 1, 0], ["tower", 2, 0]]),
    ]
    ends = {"input_layers": [["a", 0, 0], ["b", 0, 0]], "output_layers": [["both", 0, 0]]}
    config = {"class_name": "Model", "config": {"name": "net", "layers": layers, **ends}}
    # A nested model stores its trainable weights first.
    scale, offset, kernel, bias, mean, spread = arrays((4,), (4,), (4, 2), (2,), (4,), (4,))
    stored = [scale, offset, kernel, bias, mean, spread**2]
    model = keras1(config, {"a": [], "b": [], "tower": stored, "both": []})

    def by_hand(x):
        return ((x - mean) / np.sqrt(spread**2 + 0.01) * scale + offset) @ kernel + bias

    run = run_and_replay(model, {"a": X, "b": -X}, ["both", "tower/mix:1"])
    assert_close(run.predictions["both"], np.hstack([by_hand(X), by_hand(-X)]))
    assert_close(run.predictions["tower/mix:1"], by_hand(-X))
    assert run.notes[0] == KerasRemark(KerasEvent.TRANSLATED_FROM_KERAS_1)


def highway(x, kernel, gate_kernel, bias, gate_bias):
    carried = 1 / (1 + np.exp(-(x @ gate_kernel + gate_bias)))
    return carried * (x @ kernel + bias) + (1 - carried) * x


@pytest.mark.parametrize(
    ("kind", "settings", "shapes", "by_hand"),
    [
        ("PReLU", {}, [(4,)], lambda x, slope: np.where(x > 0, x, slope * x)),
        ("ParametricSoftplus", {}, [(4,), (4,)], lambda x, a, b: a * np.log1p(np.exp(b * x))),
        ("Highway", {}, [(4, 4), (4, 4), (4,), (4,)], highway),
        ("MaxoutDense", {}, [(3, 4, 2), (3, 2)], lambda x, w, b: (np.dot(x, w) + b).max(1)),
        ("LeakyReLU", {"alpha": 0.1}, [], lambda x: np.maximum(x, 0.1 * x)),
        (
            "BatchNormalization",
            {"mode": 2, "axis": -1, "epsilon": 0.01},
            [(4,)] * 4,
            lambda x, a, b, *_: a * (x - x.mean(0)) / np.sqrt(x.var(0) + 0.01) + b,
        ),
    ],
)
def test_other_layers(keras1, kind, settings, shapes, by_hand):
    weights = arrays(*shapes)
    model = keras1(sequential(layer(kind, "only", (4,), **settings)), {"only": weights})
    run = run_and_replay(model, {f"{kind.lower()}_input_1": X})
    assert_close(run.predictions["only"], by_hand(X, *weights))
    assert any(one.event is KerasEvent.USES_BATCH_STATISTICS for one in run.warnings) == (
        "mode" in settings
    )


def test_an_architecture_in_json_takes_a_weights_file(keras1, tmp_path):
    kernel, bias = arrays((2, 3), (3,))
    keras1(sequential(dense("dense_7", 3, (2,))), {"dense_7": [kernel, bias]})
    each_step = layer("TimeDistributed", "steps", (4, 2), layer=dense("dense_1", 3))
    (tmp_path / "old.json").write_text(json.dumps(sequential(each_step)))
    model = opened(tmp_path / "old.json", weights=tmp_path / "old.h5")
    assert_close(predict(model, STEPS), STEPS @ kernel + bias)
    with pytest.raises(ModelError, match="architecture without weights"):
        opened(tmp_path / "old.json")


@pytest.mark.parametrize(
    ("config", "shapes", "message"),
    [
        (dense("only", 2, (4,)), [(4, 3), (3,)], r"'only' needs \[\(4, 2\), \(2,\)\]"),
        (dense("only", 2, (4,)), [], "'only' needs 2 arrays, not 0"),
        (layer("Attention", "only", (4,)), [(4,)], "custom_objects: {Attention: "),
        (
            layer("Lambda", "only", (4,), function=["c\x01", None, None], function_type="lambda"),
            [],
            "bytecode of another Python version",
        ),
    ],
)
def test_what_cannot_be_translated_is_named(keras1, config, shapes, message):
    with pytest.raises(ModelError, match=message):
        keras1(sequential(config), {"only": arrays(*shapes)}, trust=True)
