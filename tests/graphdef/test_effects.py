"""The ops that need trust are only ever refused here: no test runs or imports one."""

import re

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.framework.op_def_pb2 import OpList
from tensorflow.python.client import pywrap_tf_session

from persistor.errors import ModelError
from persistor.graphdef.effects import (
    RANDOM_PREFIXES,
    READERS,
    UNTRUSTED_PREFIXES,
    check_side_effects,
    file_reads,
    is_random,
    side_effect,
    unrepeatable_ops,
)
from persistor.graphdef.graph import Graph
from persistor.reports.sentences import sentence
from tests.repairing import graph_from
from tests.workspace import placeholder

REGISTRY = {
    op.name: op
    for op in OpList.FromString(
        pywrap_tf_session.TF_GetBuffer(pywrap_tf_session.TF_GetAllOpList())
    ).op
}
# Removed, or not in every supported TensorFlow.
MAY_BE_ABSENT = {
    *("TryRpc", "CalibrationStatisticsSaver", "GlobalShuffleDataset", "DumpTensor"),
    *("StoreMinibatchStatisticsInFdo", "ListSnapshotChunksDataset"),
    *("SerializeTRTResource", "InitializeTRTResource", "TRTEngineOp"),
}
# Stateful ops that need no guard of their own, by the reason.
HARMLESS = {
    "keep their state in the Session's memory": (
        "Anonymous|Assign|Barrier|BoostedTrees|IsBoostedTrees|.*Accumulator$|ConsumeMutexLock|Mutex"
        "|Delete|Destroy|Dummy|.*HashTable|InitializeTable(V2|FromDataset)|LookupTable"
        "|(Ordered)?Map(Clear|Incomplete|Peek|Size|Stage|Unstage)|.*Queue(V2)?$|Queue|Resource"
        "|.*SparseTo?TensorsMap|TakeManySparse|Stack|Stage|Unstage|TensorArray|TemporaryVariable"
        "|_?Var|_?ReadVariable|DisableCopyOnRead|GetSession|_ScopedAllocator|_ParallelConcat"
        "|(Experimental)?(Set)?StatsAggregator|(Experimental)?ThreadPool|MakeIterator"
        "|(Experimental|MultiDevice|OneShot|Serialize|Deserialize)?Iterator"
    ),
    "are data sets over tensors or other data sets": (
        "(Experimental)?GroupByReducerDataset|DatasetToSingleElement"
        "|(Generator|List|Range|Reduce|SparseTensorSlice|Tensor|TensorSlice)Dataset"
    ),
    "call functions, whose ops are judged in turn": "Case|_?If|_?While|RiscWhile|StatefulPart",
    "compute, check or print": (
        "Assert|CheckNumerics|CudnnRNN|DeepCopy|DeviceIndex|GuaranteeConst|Print|SyncDevice"
        "|StatelessRandomGetAlg|_(Device)?(Arg|Retval)|CustomAggregator"
    ),
    "write through a writer whose creation needs trust": (
        "(Close|Flush)?SummaryWriter|Write.*Summary|ImportEvent"
    ),
    "only hold the place of a ReaderRead": "Reader(Num|Reset|Restore|Serialize)|.*Reader(V2)?$",
    "need an accelerator, a compiler or a cluster that the Session does not have": (
        ".*TPU|_?Xla|_?Nccl|Collective|AllToAll|CrossReplicaSum|(In|Out)feed|_?(Host)?(Send|Recv)$"
        "|ComputeDedupData|ConvertToCooTensor|GetMinibatch|GlobalIterId|UpdateTaskId"
        "|WorkerHeartbeat|CreateTRTResourceHandle|GetCalibrationDataOp"
    ),
    "belong to TensorFlow's own tests": (
        "DevicePlacementOp|DtypeWithDefaultOp|GraphDefVersion|RequiresOlderGraphVersion|TestAttr"
        "|IsResourceHandleRefCounting|IsTensorFloat32Enabled|MakeWeakResourceHandle|Sleep|Stub"
    ),
}


def node(op):
    return tf.compat.v1.NodeDef(name="n", op=op)


def is_guarded(op):
    return bool(side_effect(node(op))) or is_random(node(op)) or op in READERS


def test_every_listed_op_is_registered():
    prefixes = [*RANDOM_PREFIXES, *(p for group in UNTRUSTED_PREFIXES.values() for p in group)]
    absent = {prefix for prefix in prefixes if not any(op.startswith(prefix) for op in REGISTRY)}
    assert absent | (READERS.keys() - REGISTRY.keys()) <= MAY_BE_ABSENT
    for op in READERS.keys() & REGISTRY.keys():
        declared = {part.name for part in (*REGISTRY[op].input_arg, *REGISTRY[op].attr)}
        assert set(READERS[op]) <= declared, op


def test_every_stateful_op_is_guarded_or_known_to_be_harmless():
    harmless = re.compile("|".join(HARMLESS.values()))
    stateful = [name for name, op in REGISTRY.items() if op.is_stateful]
    assert len(stateful) > 400
    assert sorted(op for op in stateful if not is_guarded(op) and not harmless.match(op)) == []


def test_every_op_that_takes_a_path_or_an_address_is_guarded():
    def unguarded(word, guard):
        return sorted(
            name
            for name, op in REGISTRY.items()
            for part in (*op.input_arg, *op.attr)
            if part.type in (tf.string.as_datatype_enum, "string", "list(string)")
            and re.search(word, part.name)
            and not guard(name)
        )

    assert unguarded("address|url", lambda op: side_effect(node(op))) == []
    assert unguarded("file|path|dir$", lambda op: side_effect(node(op)) or op in READERS) == []


@pytest.mark.parametrize(
    ("op", "effect"),
    [
        ("CalibrationStatisticsSaver", "writes files"),
        ("SerializeTRTResource", "writes files"),
        ("DatasetFromGraph", "runs a graph"),
        ("TRTEngineOp", "runs a graph"),
        *((op, "opens connections") for op in ("Rpc", "RpcClient", "RpcServer", "RemoteCall")),
        *((op, "opens connections") for op in ("DataServiceDatasetV4", "RegisterDatasetV2")),
    ],
)
def test_an_op_that_reaches_outside_is_refused_in_a_graph_and_in_a_function(op, effect):
    plain = tf.compat.v1.GraphDef(node=[node(op)])
    calling = tf.compat.v1.GraphDef(node=[node("f")])
    calling.library.function.add(signature={"name": "f"}, node_def=[node(op)])
    for graph in (plain, calling):
        with pytest.raises(ModelError, match=f"{op} op, which {effect}.*trust"):
            check_side_effects(Graph(graph), ["n"])


def test_every_op_with_a_seed_is_random_unless_it_is_given_its_seed():
    seeded = [
        name
        for name, op in REGISTRY.items()
        if any(re.fullmatch("seed2|seed_generator", p.name) for p in (*op.input_arg, *op.attr))
    ]
    assert {"ShuffleDatasetV3", "SamplingDataset"} <= set(seeded)
    # A generator is judged at its data set, cuDNN has no CPU kernel, a snapshot needs trust, and
    # ComputeAccidentalHits ignores its seeds.
    others = [op for op in seeded if not is_random(node(op))]
    assert [
        op
        for op in others
        if not re.match("Anonymous|CudnnRNN|SnapshotDataset|ComputeAccidentalHits", op)
    ] == []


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
    return list(map(sentence, file_reads(Graph(graph.as_graph_def()), ["y"], ["x"])))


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
def test_a_path_that_the_graph_holds_is_named_as_it_is_written(read):
    [warning] = warnings_of(read)
    assert f"reads '{PATH}', outside" in warning


def test_a_path_that_is_fed_is_the_users_own():
    assert warnings_of(tf.io.read_file) == []
    assert warnings_of(tf.function(lambda path: tf.io.read_file(path))) == []


HALF = np.float16([1, 2])


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: tf.raw_ops.Empty(shape=[2], dtype=tf.float32, name="n"), "uninitialised memory"),
        (lambda: tf.raw_ops.RandomUniform(shape=[2], dtype=tf.float16, name="n"), "has no seed"),
        (
            lambda: tf.raw_ops.RandomUniform(shape=[2], dtype="float", seed=1, name="n"),
            "whose seed",
        ),
        (lambda: tf.math.top_k([1.0, 2.0], sorted=False, name="n")[0], "in any order"),
    ],
)
def test_reason_names_the_node(build, words):
    [reason] = map(sentence, unrepeatable_ops(Graph(graph_from(build)), ["out"]))
    assert reason.startswith("The outputs depend on 'n' (")
    assert words in reason
    assert unrepeatable_ops(Graph(graph_from(build)), ["out"], fed=["out"]) == ()


@pytest.mark.parametrize(
    "build",
    [
        lambda: tf.raw_ops.Empty(shape=[2], dtype=tf.float32, init=True),
        lambda: tf.math.top_k([1.0, 2.0])[0],
        lambda: tf.exp(HALF),
        lambda: [tf.random.uniform([2]), tf.exp(1.0)][1],
    ],
)
def test_repeatable_outputs_have_no_unrepeatable_op(build):
    assert unrepeatable_ops(Graph(graph_from(build)), ["out"]) == ()
