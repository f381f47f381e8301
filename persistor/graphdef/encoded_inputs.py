"""Samples for inputs of strings that a graph decodes: images, sounds, records and numbers."""

import math
from collections.abc import Iterator

import numpy as np

from persistor.graphdef.consumers import Consumers
from persistor.graphdef.known_values import Values
from persistor.graphdef.nodes import attribute, data_inputs, source_node, with_function_bodies
from persistor.graphdef.tensorflow import GraphDef, NodeDef, tf

IMAGE, AUDIO, EXAMPLE, TEXT = "image", "audio", "example", "text"

_IMAGE_OPS = frozenset({"DecodeImage", "DecodeJpeg", "DecodePng", "DecodeAndCropJpeg"})
_PARSERS = frozenset({"ParseExample", "ParseExampleV2", "ParseSingleExample"})
_SAMPLE_RATE = 16_000


def encoded_sample(graph: GraphDef, name: str, size: int) -> tuple[str, bytes]:
    """What kind of string the input takes, and one of them. An image has sides of `size`."""
    nodes = _after(graph, source_node(name))
    ops = {node.op for node in with_function_bodies(graph, nodes)}
    kind, text = TEXT, b"1" if "StringToNumber" in ops else b"text"
    if ops & _IMAGE_OPS:
        ramp = tf.reshape(tf.linspace(0.0, 255.0, size * size * 3), [size, size, 3])
        kind, text = IMAGE, tf.io.encode_jpeg(tf.cast(ramp, tf.uint8)).numpy()
    elif "DecodeWav" in ops:
        kind, text = AUDIO, _rising_tone()
    if reader := next((node for node in nodes if node.op == "DecodeCSV"), None):
        columns = attribute(reader, "select_cols").list.i or range(len(data_inputs(reader)) - 1)
        return TEXT, attribute(reader, "field_delim").s.join([b"1"] * (max(columns) + 1))
    example = tf.train.Example()
    parsers = [node for node in nodes if node.op in _PARSERS]
    for key, dtype, count in (found for node in parsers for found in _features(graph, node)):
        feature = example.features.feature[key]
        # None of these ends in a zero byte, which a .npy file would drop.
        if dtype == tf.string:
            feature.bytes_list.value[:] = [text] * count
        elif dtype == tf.int64:
            feature.int64_list.value[:] = [1] * count
        else:
            feature.float_list.value[:] = [(n % 8 + 1) / 8 for n in range(count)]
    return (EXAMPLE, example.SerializeToString(deterministic=True)) if parsers else (kind, text)


def _rising_tone() -> bytes:
    """A second of it, as a WAV file. It passes through every band of a spectrogram."""
    seconds = np.arange(_SAMPLE_RATE, dtype=np.float64) / _SAMPLE_RATE
    tone = 0.5 * np.sin(np.pi * _SAMPLE_RATE / 2 * seconds**2)
    return tf.audio.encode_wav(tone.astype(np.float32)[:, np.newaxis], _SAMPLE_RATE).numpy()


def _after(graph: GraphDef, start: str) -> list[NodeDef]:
    def takes_data(source: str, node: NodeDef) -> bool:
        return source in map(source_node, data_inputs(node))

    return list(Consumers(graph.node).reach([start], takes_data).values())


def _features(graph: GraphDef, parser: NodeDef) -> Iterator[tuple[str, tf.DType, int]]:
    """Each key with its type and a number of values that suits it."""
    sparse, dense, ragged = (
        attribute(parser, name).list.type
        for name in ("sparse_types", "Tdense", "ragged_value_types")
    )
    shapes = attribute(parser, "dense_shapes").list.shape
    sizes = [max(1, math.prod(abs(dim.size) for dim in shape.dim)) for shape in shapes]
    keys = [*attribute(parser, "sparse_keys").list.s, *attribute(parser, "dense_keys").list.s]
    values = Values(graph.node, {}, use_defaults=False)
    for edge in () if keys else data_inputs(parser)[2 : -len(dense) or None]:
        if (source := values.source(edge)).op == "Const":
            keys += tf.make_ndarray(source.attr["value"].tensor).ravel().tolist()
    counts = [*[1] * len(sparse), *sizes, *[1] * len(ragged)]
    for key, kind, count in zip(keys, [*sparse, *dense, *ragged], counts, strict=False):
        yield key.decode(errors="replace"), tf.as_dtype(kind), count
