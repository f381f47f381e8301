"""The ops that some importer claims and the suite does not test, each with its reason."""

_OPS_BY_REASON = {
    "Today's TensorFlow cannot run it, so there is no golden. Its later version is tested.": (
        "PlaceholderV2 RandomCrop RandomPoisson TensorArrayConcat TensorArrayConcatV2 "
        "TensorArrayGather TensorArrayGatherV2 TensorArrayRead TensorArrayReadV2 "
        "TensorArrayScatter TensorArrayScatterV2 TensorArraySize TensorArraySizeV2 "
        "TensorArraySplit TensorArraySplitV2 TopK"
    ),
    "A name from before TensorFlow 1.0. The op of the same name without Batch is tested.": (
        "BatchMatrixBandPart BatchMatrixDeterminant BatchMatrixSetDiag"
    ),
    "It has no CPU kernel of its own.": "AccumulateNV2 CudnnRNN",
    "It holds or changes a variable, and a frozen graph has none.": (
        "AssignAdd AssignAddVariableOp AssignSub AssignSubVariableOp AssignVariableOp "
        "IsVariableInitialized ReadVariableOp ResourceGather ScatterAdd ScatterDiv ScatterMax "
        "ScatterMin ScatterMul ScatterNdAdd ScatterNdSub ScatterNdUpdate ScatterSub ScatterUpdate "
        "VarHandleOp VarIsInitializedOp Variable VariableV2"
    ),
    "It belongs to an input pipeline, which importers replace with a placeholder.": (
        "FIFOQueue FIFOQueueV2 Iterator IteratorGetNext IteratorV2 OneShotIterator QueueDequeue "
        "QueueDequeueMany QueueDequeueManyV2 QueueDequeueUpTo QueueDequeueUpToV2 QueueDequeueV2"
    ),
    "It is for checkpoints or logs, which a fixture does not hold.": (
        "MergeV2Checkpoints Print RestoreV2 SaveV2 ShardedFilename"
    ),
    "TensorFlow's runtime, Grappler or XLA makes it. A model's author does not.": (
        "Copy CopyHost HostConst XlaConvV2 XlaDotV2 XlaDynamicUpdateSlice XlaSharding "
        "_FusedConv2D _FusedMatMul"
    ),
    "Its values are not specified: they follow an approximation or the decoder's library.": (
        "ApproxTopK DecodeJpeg"
    ),
    "It draws random crops for training.": (
        "SampleDistortedBoundingBox SampleDistortedBoundingBoxV2"
    ),
    "It packs a ragged tensor into a variant, which a fixture cannot hold.": (
        "RaggedTensorFromVariant RaggedTensorToVariant"
    ),
}

LEFT_OUT = {op: reason for reason, ops in _OPS_BY_REASON.items() for op in ops.split()}
