import pytest
import tensorflow as tf

from persistor.graphdef.file_reads import file_warnings
from tests.workspace import placeholder

PATH = "data/own.txt"


def through_a_table(_):
    words = tf.lookup.TextFileInitializer(PATH, tf.string, -2, tf.int64, -1)
    with tf.control_dependencies([tf.compat.v1.lookup.StaticHashTable(words, -1).initializer]):
        return tf.constant(1)


def through_a_queue(_):
    queue = tf.queue.FIFOQueue(1, tf.string)
    with tf.control_dependencies([queue.enqueue(PATH)]):
        return tf.compat.v1.WholeFileReader().read(queue)[1]


def warnings_of(read):
    with tf.Graph().as_default() as graph:
        tf.identity(read(placeholder((), "string")), "y")
        tf.io.read_file("not/needed")
    return file_warnings(graph.as_graph_def(), ["y"], ["x"])


@pytest.mark.parametrize(
    "read",
    [
        lambda _: tf.io.read_file(PATH),
        lambda x: tf.io.read_file(tf.strings.join([PATH, x])),
        lambda _: tf.function(lambda path: tf.io.read_file(path))(tf.constant(PATH)),
        lambda x: tf.cond(tf.equal(x, "a"), lambda: tf.io.read_file(PATH), lambda: x),
        lambda _: tf.data.TextLineDataset(PATH).take(1).get_single_element(),
        lambda _: tf.io.matching_files(PATH),
        lambda _: tf.raw_ops.ImmutableConst(dtype=tf.float32, shape=[1], memory_region_name=PATH),
        through_a_table,
        through_a_queue,
    ],
)
def test_a_path_that_the_graph_holds_is_named_as_it_is_spelt(read):
    [warning] = warnings_of(read)
    assert f"reads '{PATH}', outside" in warning


def test_a_path_that_is_fed_is_the_users_own():
    assert warnings_of(tf.io.read_file) == []
    assert warnings_of(tf.function(lambda path: tf.io.read_file(path))) == []
