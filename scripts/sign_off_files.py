"""Makes the trained models, real samples, right files and spoilt files that sign_off.py measures.

Each model is a frozen graph from `x` to `y`. A spoilt file is an int8 conversion of that graph
after one mistake.
"""

import subprocess
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np
import skimage.data
import skimage.feature
import tensorflow as tf
import tf_keras
from scipy.io import wavfile
from scipy.signal import resample_poly
from sklearn.datasets import load_breast_cancer, load_digits
from tensorflow.core.framework.graph_pb2 import GraphDef as GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.python.framework import convert_to_constants

Step = Callable[[tf.Tensor], tf.Tensor]

RIGHT_FILES, SAMPLE_SETS, SAMPLES, TYPICAL = 4, 5, 20, 100
TOTAL = SAMPLE_SETS * SAMPLES + RIGHT_FILES * TYPICAL
RATE = 16_000
PHOTOGRAPHS = ("astronaut", "chelsea", "coffee", "rocket", "immunohistochemistry", "cat")
WORDS = ("yes", "no", "up", "down", "left", "right", "on", "off", "stop", "go")
VOICES = ("en-us", "en-gb", "en-gb-scotland", "en-us+f3", "en-gb+f2", "en-us+m3", "en-029")


@dataclass(frozen=True)
class Source:
    graph: GraphDef
    samples: np.ndarray
    """The goldens' samples come first. The others are the converter's representative data."""
    other_checkpoint: GraphDef | None = None

    def typical(self, number: int) -> np.ndarray:
        return self.samples[SAMPLE_SETS * SAMPLES + number * TYPICAL :][:TYPICAL]


def frozen(function: Step, shape: tuple[int | None, ...]) -> GraphDef:
    traced = tf.function(lambda x: tf.identity(function(x), "y"), autograph=False)
    concrete = traced.get_concrete_function(tf.TensorSpec(shape, name="x"))
    freeze: Callable[..., Any] = convert_to_constants.convert_variables_to_constants_v2
    graph: GraphDef = tf.compat.v1.graph_util.extract_sub_graph(
        freeze(concrete).graph.as_graph_def(), ["y"]
    )
    return graph


def imported(graph: GraphDef, start: str = "x", end: str = "y") -> Step:
    return lambda x: tf.import_graph_def(graph, {start: x}, [f"{end}:0"], name="net")[0]


def crops(random: np.random.Generator, side: int) -> np.ndarray:
    """Returns squares of several sizes from scikit-image's photographs, with values 0..255."""
    photographs, squares = [getattr(skimage.data, name)() for name in PHOTOGRAPHS], []
    for number in random.integers(len(photographs), size=TOTAL):
        photograph, size = photographs[number], random.integers(side, 280)
        top, left = (random.integers(length - size) for length in photograph.shape[:2])
        square = photograph[top : top + size, left : left + size]
        squares.append(tf.image.resize(square, (side, side), antialias=True))
    return np.stack(squares)


def speech(text: str, voice: str = VOICES[0], speed: int = 160, pitch: int = 50) -> np.ndarray:
    """Returns `text` as espeak-ng speaks it, at 16 kHz and with values -1..1."""
    with tempfile.NamedTemporaryFile(suffix=".wav") as file:
        options = ["-v", voice, "-s", str(speed), "-p", str(pitch), "-w", file.name]
        subprocess.run(["espeak-ng", *options, text], check=True)
        rate, sound = wavfile.read(file.name)
    return np.asarray(resample_poly(sound / 2**15, RATE, rate), np.float32)


def digits(_: Path, random: np.random.Generator) -> Source:
    model = keras.saving.load_model(Path(__file__).parent / "models/digits.keras")
    images = random.permutation(load_digits().images)[:TOTAL, ..., None] / 16
    return Source(frozen(model, (None, 8, 8, 1)), images.astype(np.float32))


def resnet(data: Path, random: np.random.Generator) -> Source:
    model = tf_keras.models.load_model(data / "shipped-models/pretrainedResnet.h5", compile=False)
    return Source(frozen(model, (None, 32, 32, 3)), crops(random, 32))


def emotions(data: Path, random: np.random.Generator) -> Source:
    files = ("shipped-models/mini_xception_later_epoch.hdf5", "trained-models/mini_xception.hdf5")
    later, earlier = (
        frozen(tf_keras.models.load_model(data / file, compile=False), (None, 64, 64, 1))
        for file in files
    )
    # There are 100 faces, so the converter sees them mirrored, at several levels of contrast.
    faces = tf.image.resize(skimage.data.lfw_subset()[:100, ..., None], (64, 64), "bicubic")
    faces = random.permutation(np.clip(faces, 0, 1) * 2 - 1)
    mirrored = faces[random.integers(100, size=TOTAL - 100), :, ::-1]
    mirrored *= random.uniform(0.8, 1, (len(mirrored), 1, 1, 1))
    return Source(later, np.concatenate([faces, mirrored]), earlier)


def upscaler(data: Path, random: np.random.Generator) -> Source:
    graph = GraphDef.FromString((data / "trained-models/FSRCNN_x2.pb").read_bytes())
    brightness = tf.image.rgb_to_grayscale(crops(random, 32) / 255).numpy()
    network = imported(graph, "IteratorGetNext", "NHWC_output")
    return Source(frozen(network, (None, 32, 32, 1)), brightness)


def keywords(data: Path, random: np.random.Generator) -> Source:
    graph = GraphDef.FromString((data / "shipped-models/DS_CNN_S.pb").read_bytes())
    features = []
    for _ in range(TOTAL):
        word = speech(
            random.choice(WORDS), random.choice(VOICES), *random.integers((110, 25), (190, 75))
        )
        clip = np.pad(word, (int(random.integers(5000)), RATE))[:RATE] * random.uniform(0.1, 0.8)
        clip = (clip + random.normal(0, random.uniform(0.001, 0.01), RATE)).astype(np.float32)
        spectrogram = tf.raw_ops.AudioSpectrogram(
            input=clip[:, None], window_size=640, stride=320, magnitude_squared=True
        )
        mfcc = tf.raw_ops.Mfcc(spectrogram=spectrogram, sample_rate=RATE, dct_coefficient_count=10)
        features.append(mfcc[0, ..., None])
    network = imported(graph, "Reshape_1", "labels_softmax")
    return Source(frozen(network, (None, 49, 10, 1)), np.stack(features))


def _mtcnn(data: Path, part: str, end: str) -> Step:
    """Returns one of the face detector's networks, cut out of the condition that it runs under."""
    graph = GraphDef.FromString((data / "shipped-models/mtcnn.pb").read_bytes())
    switched = {node.name: node.input[0] for node in graph.node if node.op == "Switch"}
    for node in graph.node:
        edges = [edge for edge in node.input if not edge.startswith("^")]
        node.input[:] = [switched.get(edge.partition(":")[0], edge) for edge in edges]
        if node.name == f"{part}/cond/CropAndResize":
            node.CopyFrom(NodeDef(name="x", op="Placeholder", attr={"dtype": node.attr["T"]}))
        node.input[:] = [
            "x" if edge == f"{part}/cond/CropAndResize" else edge for edge in node.input
        ]
    end = f"{part}/cond/{end}"
    return imported(tf.compat.v1.graph_util.extract_sub_graph(graph, [end]), "x", end)


def _face_crops(random: np.random.Generator, side: int, count: int) -> np.ndarray:
    """Returns parts of the first `count` LFW pictures, from -1 to 1. The first 100 are faces."""
    pictures = np.repeat(skimage.data.lfw_subset()[:count, ..., None], 3, -1)
    corners = random.uniform(0, 0.1, (TOTAL, 4)) * (1, 1, -1, -1) + (0, 0, 1, 1)
    chosen = random.integers(count, size=TOTAL)
    parts = tf.image.crop_and_resize(pictures, corners, chosen, (side, side)).numpy()
    return np.asarray(parts * 2 - 1, np.float32)


def faces(data: Path, random: np.random.Generator) -> Source:
    graph = frozen(_mtcnn(data, "rnet", "prob1"), (None, 24, 24, 3))
    return Source(graph, _face_crops(random, 24, 200))


def landmarks(data: Path, random: np.random.Generator) -> Source:
    """The PReLUs are written as sums here. The converter gives the inputs of a Select the range of
    its result, which spoils this model: it clips away most negative values."""
    graph = frozen(_mtcnn(data, "onet", "Flatten_2/flatten/Reshape"), (None, 48, 48, 3))
    nodes = {node.name: node for node in graph.node}
    for select in [node for node in graph.node if node.op == "Select"]:
        x, product = select.input[1], nodes[select.input[2]]
        steps = {"up": ("Relu", x), "flipped": ("Neg", x), "down": ("Relu", f"{x}_flipped")}
        for name, (op, read) in steps.items():
            graph.node.add(name=f"{x}_{name}", op=op, input=[read], attr={"T": select.attr["T"]})
        product.input[:] = [f"{x}_down" if edge == x else edge for edge in product.input]
        select.op, select.input[:] = "Sub", [f"{x}_up", product.name]
    graph = tf.compat.v1.graph_util.extract_sub_graph(graph, ["y"])
    return Source(graph, _face_crops(random, 48, 100))


def _trained(layers: list[keras.Layer], loss: str, x: np.ndarray, y: np.ndarray) -> Source:
    """Trains on the converter's data. The other checkpoint is from half way through."""
    model, graphs = keras.Sequential([keras.Input(x.shape[1:]), *layers]), []
    model.compile(keras.optimizers.Adam(0.003), loss)
    for _ in range(2):
        model.fit(x[SAMPLE_SETS * SAMPLES :], y[SAMPLE_SETS * SAMPLES :], epochs=15, verbose=0)
        graphs.append(frozen(model, (None, *x.shape[1:])))
    return Source(graphs[1], x[:TOTAL].astype(np.float32), graphs[0])


def _convolutions(*widths: int, strides: int = 1) -> list[keras.Layer]:
    return [keras.layers.Conv2D(n, 3, strides, "same", activation="relu") for n in widths]


def denoiser(_: Path, random: np.random.Generator) -> Source:
    clean = random.permutation(load_digits().images)[..., None] / 16
    layers = [*_convolutions(16, 16, 16), keras.layers.Conv2D(1, 3, padding="same")]
    return _trained(layers, "mse", clean + random.normal(0, 0.2, clean.shape), clean)


def edges(_: Path, random: np.random.Generator) -> Source:
    pictures = crops(random, 32) / 255
    masks = np.stack([skimage.feature.canny(picture.mean(-1)) for picture in pictures])
    layers = [*_convolutions(8, 16, 16), keras.layers.Conv2D(1, 1, activation="sigmoid")]
    return _trained(layers, "binary_crossentropy", pictures, masks[..., None].astype("f"))


def rotations(_: Path, random: np.random.Generator) -> Source:
    turns = random.integers(4, size=TOTAL)
    pictures = np.stack(list(map(np.rot90, _face_crops(random, 24, 200), turns)))
    end = [keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(4, "softmax")]
    layers = [*_convolutions(16, 32, 32, strides=2), *end]
    return _trained(layers, "sparse_categorical_crossentropy", pictures, turns)


def tumours(_: Path, random: np.random.Generator) -> Source:
    features, labels = load_breast_cancer(return_X_y=True)
    order, standard = (
        random.permutation(len(labels)),
        (features - features.mean(0)) / features.std(0),
    )
    layers = [*(keras.layers.Dense(n, "relu") for n in (32, 16)), keras.layers.Dense(1, "sigmoid")]
    return _trained(layers, "binary_crossentropy", standard[order], labels[order])


MODELS = {
    model.__name__: model
    for group in (
        (digits, resnet, emotions, upscaler, keywords),
        (faces, landmarks, denoiser, edges, rotations, tumours),
    )
    for model in group
}


def with_op(graph: GraphDef, ops: dict[str, str]) -> GraphDef:
    """Returns a copy of `graph` in which each op type in `ops` is replaced."""
    copy = GraphDef.FromString(graph.SerializeToString())
    for node in copy.node:
        node.op = ops.get(node.op, node.op)
    return copy


def with_coarse_kernel(graph: GraphDef, bits: int) -> GraphDef:
    """Returns a copy of `graph` in which the middle one of the kernels is rounded to `bits`."""
    copy = with_op(graph, {})
    constants = [node.attr["value"].tensor for node in copy.node if node.op == "Const"]
    kernels = [c for c in constants if sum(d.size > 1 for d in c.tensor_shape.dim) > 1]
    kernel = tf.make_ndarray(tensor := kernels[len(kernels) // 2])
    step = np.abs(kernel).max() / (2 ** (bits - 1) - 1)
    tensor.CopyFrom(tf.make_tensor_proto(np.round(kernel / step) * step))
    return copy


def mistakes(source: Source) -> Iterator[tuple[str, Step]]:
    """Yields the model with each mistake that applies to it. Some may change nothing."""
    graph, right = source.graph, imported(source.graph)
    outputs = evaluate(right, source.typical(0))
    yield "3_bit_layer", imported(with_coarse_kernel(graph, 3))
    yield "4_bit_layer", imported(with_coarse_kernel(graph, 4))
    yield "times_1.1", lambda x: right(x) * 1.1
    yield "times_2", lambda x: right(x) * 2
    yield "constant", lambda x: right(x) * 1e-6 + outputs.mean(0)
    yield "wrong_range", lambda x: right(x * 2 - 1 if source.samples.max() < 1.5 else x / 255)
    yield "max_pooling", imported(with_op(graph, {"AvgPool": "MaxPool", "Mean": "Max"}))
    yield "relu6", imported(with_op(graph, {"Relu": "Relu6"}))
    if source.samples.shape[-1] == 3:
        yield "bgr", lambda x: right(x[:, :, :, ::-1])
    if source.other_checkpoint:
        yield "other_checkpoint", imported(source.other_checkpoint)
    if any(node.op == "Softmax" for node in graph.node):
        order, commonest = np.arange(outputs.shape[1]), np.argsort(outputs.mean(0))[-2:]
        order[commonest] = commonest[::-1]
        yield "classes_swapped", lambda x: tf.gather(right(x), order, axis=1)
        yield "no_softmax", imported(with_op(graph, {"Softmax": "Identity"}))
        yield "sigmoid", imported(with_op(graph, {"Softmax": "Sigmoid"}))
        yield "two_softmaxes", lambda x: tf.nn.softmax(right(x))


def evaluate(model: Step, samples: np.ndarray) -> np.ndarray:
    return np.asarray(tf.function(model, autograph=False)(tf.constant(samples)))


def convert(model: Step, typical: np.ndarray, file: Path) -> None:
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(tf.float32, (1, *typical.shape[1:]), "x")
        y = tf.identity(model(x), "y")
    converter = tf.compat.v1.lite.TFLiteConverter(graph.as_graph_def(), [x], [y])
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: ([row[None]] for row in typical.astype(np.float32))
    converter.inference_input_type = converter.inference_output_type = tf.int8
    file.write_bytes(converter.convert())


def make(name: str, data: Path, folder: Path) -> None:
    """Writes right_N.tflite, spoilt_KIND.tflite, samples_N.npy and, last of all, source.pb."""
    folder.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(0)
    keras.utils.set_random_seed(0)
    source = MODELS[name](data, random)
    right, typical = imported(source.graph), source.typical(0)
    for number in range(SAMPLE_SETS):
        np.save(folder / f"samples_{number}.npy", source.samples[number * SAMPLES :][:SAMPLES])
    for number in range(RIGHT_FILES):
        convert(right, source.typical(number), folder / f"right_{number}.tflite")
    noise = random.uniform(typical.min(), typical.max(), typical.shape)
    for kind, wrong in {"noise": noise, "halved": typical / 2, "fourfold": typical * 4}.items():
        convert(right, wrong, folder / f"spoilt_calibrated_on_{kind}.tflite")
    outputs = evaluate(right, typical)
    for kind, model in mistakes(source):
        # A ReLU6 whose input stays below 6, for example, is the same model and no mistake.
        if not np.allclose(evaluate(model, typical), outputs, atol=1e-4):
            convert(model, typical, folder / f"spoilt_{kind}.tflite")
    (folder / "source.pb").write_bytes(source.graph.SerializeToString())
