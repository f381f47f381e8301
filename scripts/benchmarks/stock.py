"""The baselines, and the seeded models they share: plain TensorFlow, with no persistor in it."""

import pickle
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

v1 = tf.compat.v1
IMAGES = (1, 32, 32, 3)


def session_on(graph_def: Any = None) -> Any:
    config = v1.ConfigProto(intra_op_parallelism_threads=1, inter_op_parallelism_threads=1)
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = v1.OptimizerOptions.L0
    with tf.Graph().as_default() as graph:
        if graph_def is not None:
            tf.import_graph_def(graph_def, name="")
    return v1.Session(graph=graph, config=config)


def read_graph(path: str | Path) -> Any:
    return v1.GraphDef.FromString(Path(path).read_bytes())


def convolutions(seed: int, as_variables: bool) -> tuple[Any, Any]:
    random = np.random.default_rng(seed)
    x = y = v1.placeholder(tf.float32, IMAGES, "x")
    for _ in range(4):
        kernel = random.normal(0, 0.15, (3, 3, y.shape[-1], 8)).astype(np.float32)
        y = tf.nn.conv2d(y, v1.Variable(kernel) if as_variables else kernel, 1, "SAME")
        y = tf.tanh(y + 0.1)
    return x, tf.reduce_mean(y, 1, name="y")


def make_graphs(count: str) -> None:
    for seed in range(int(count)):
        with tf.Graph().as_default() as graph:
            convolutions(seed, as_variables=False)
        Path(f"graph{seed}.pb").write_bytes(graph.as_graph_def().SerializeToString())


def make_mixed() -> None:
    """120 frozen graphs, 30 SavedModels, 20 checkpoints and 30 Keras models."""
    import keras

    make_graphs("120")
    for seed in range(50):
        with tf.Graph().as_default(), v1.Session() as session:
            x, y = convolutions(seed, as_variables=True)
            session.run(v1.global_variables_initializer())
            if seed < 30:
                v1.saved_model.simple_save(session, f"saved{seed}", {"x": x}, {"y": y})
            else:
                v1.train.Saver().save(session, f"checkpoint{seed}/model")
    for seed in range(30):
        keras.utils.set_random_seed(seed)
        layers = [keras.layers.Conv2D(8, 3, activation="tanh") for _ in range(4)]
        head = [keras.layers.Flatten(), keras.layers.Dense(10, name="y")]
        keras.Sequential([keras.Input(IMAGES[1:], name="x"), *layers, *head]).save(f"k{seed}.keras")


def make_tiles(rows: str) -> None:
    with tf.Graph().as_default() as graph:
        tf.tile(v1.placeholder(tf.float32, [1, 1000], "x"), [int(rows), 1], name="y")
    Path(f"tiles{rows}.pb").write_bytes(graph.as_graph_def().SerializeToString())


def make_chain(path: str, ops: str, middle: str) -> None:
    """Additions in a row, each of its own constant. The one in the `middle` is given."""
    count = int(ops) // 2
    with tf.Graph().as_default() as graph:
        y = v1.placeholder(tf.float32, [1, 4], "x")
        for number in range(count):
            y = tf.add(y, float(middle) if number == count // 2 else 0.001, f"sum{number}")
    Path(path).write_bytes(graph.as_graph_def().SerializeToString())


def make_fan(outputs: str) -> None:
    with tf.Graph().as_default() as graph:
        x = v1.placeholder(tf.float32, [1, 4], "x")
        for number in range(int(outputs)):
            tf.sin(x, f"y{number}")
    Path("fan.pb").write_bytes(graph.as_graph_def().SerializeToString())


def make_mobilenet() -> None:
    import keras

    keras.utils.set_random_seed(0)
    frozen = freeze(keras.applications.MobileNetV2(weights=None), (1, 224, 224, 3))
    Path("mobilenet.pb").write_bytes(frozen.graph.as_graph_def().SerializeToString())


def freeze(model: Any, shape: tuple[int, ...]) -> Any:
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    function = tf.function(lambda x: model(x, training=False), autograph=False)
    return convert_variables_to_constants_v2(function.get_concrete_function(tf.TensorSpec(shape)))  # type: ignore[no-untyped-call]


def one_off_script(graph: str) -> None:
    x = np.random.rand(*IMAGES)
    with session_on(read_graph(graph)) as session:
        y = session.run("y:0", {"x:0": x})
    for name, values in (("x", x), ("y", y)):
        np.savetxt(f"{graph}.{name}.csv", values.ravel(), "%10.8f")


def mixed_limit() -> None:
    """Opens, freezes and runs each model, and runs a Keras model in Keras too. Stores nothing."""
    import keras

    x = np.random.rand(*IMAGES).astype(np.float32)
    for path in sorted(Path().iterdir()):
        output = "y:0"
        if path.suffix == ".pb":
            graph = read_graph(path)
        elif path.suffix == ".keras":
            model = keras.saving.load_model(path, compile=False)
            model(x, training=False)
            graph, output = freeze(model, IMAGES).graph.as_graph_def(), "Identity:0"
        elif path.name.startswith(("saved", "checkpoint")):
            with session_on() as loaded:
                if path.name.startswith("saved"):
                    v1.saved_model.load(loaded, ["serve"], str(path))
                else:
                    v1.train.import_meta_graph(f"{path}/model.meta").restore(
                        loaded, f"{path}/model"
                    )
                graph = v1.graph_util.convert_variables_to_constants(
                    loaded, loaded.graph_def, ["y"]
                )
        else:
            continue
        with session_on(graph) as session:
            session.run(output, {"x:0": x})


def replay(root: str) -> None:
    """Compares the predictions alone, and gives up on a graph at its first error."""
    passed = 0
    for graph in sorted(Path(root).rglob("frozen_model.pb")):
        try:
            with session_on(read_graph(graph)) as session:
                feeds = stored(session, graph.parent, "placeholder")
                goldens = stored(session, graph.parent, "prediction")
                pairs = zip(session.run(list(goldens), feeds), goldens.values(), strict=True)
                passed += all(np.allclose(a, b, 1e-4, 1e-5, equal_nan=True) for a, b in pairs)
        except (ValueError, TypeError, tf.errors.OpError):
            continue
    print(passed)


def stored(session: Any, folder: Path, role: str) -> dict[Any, np.ndarray]:
    arrays = {}
    for path in folder.rglob(f"*.{role}.csv"):
        name = path.relative_to(folder).as_posix().removesuffix(f".{role}.csv")
        node, _, index = name.rpartition(".")
        tensor = session.graph.get_tensor_by_name(
            f"{node}:{index}" if index.isdigit() and node else f"{name}:0"
        )
        words = path.read_text().replace("True", "1").replace("False", "0").split()
        shape = [int(size) for size in path.with_suffix(".shape").read_text().split()]
        arrays[tensor] = np.array(words, float).reshape(() if shape == [0] and words else shape)
    return arrays


def session_a_tensor(*names: str) -> None:
    graph, x = read_graph("mobilenet.pb"), np.random.rand(1, 224, 224, 3)
    imported = session_on(graph)
    started = time.perf_counter()
    for name in names:
        with v1.Session(graph=imported.graph, config=imported._config) as session:
            session.run(name, {"x:0": x})
    print(time.perf_counter() - started)


def run_graphs(file: str) -> None:
    for data, inputs, outputs in pickle.loads(Path(file).read_bytes()):
        with session_on(v1.GraphDef.FromString(data)) as session:
            fetches = [name if ":" in name else f"{name}:0" for name in outputs]
            session.run(fetches, {f"{name}:0": values for name, values in inputs.items()})


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
