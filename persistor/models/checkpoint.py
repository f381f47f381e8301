"""A tf.train.Saver checkpoint, which is also what an Estimator's folder holds."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PureWindowsPath

from persistor.errors import ModelError
from persistor.graphdef.functions import inline_calls
from persistor.graphdef.nodes import source_node
from persistor.graphdef.tensorflow import NodeDef
from persistor.models.checkpoint_files import recorded_latest, refuse_incomplete_weights
from persistor.models.forward_pass import predictions
from persistor.models.freezing.restoring import Restoration, vocabularies
from persistor.models.freezing.session import table_fillers
from persistor.models.meta_files import local_initialisers, read_meta_graph, saver_of
from persistor.models.protocol import Computed, OpenOptions
from persistor.models.restored import RestoredModel
from persistor.tensors import Arrays


class Checkpoint(RestoredModel):
    built_to_train = True

    def __init__(self, prefix: Path, options: OpenOptions, warnings: tuple[str, ...] = ()) -> None:
        self._meta = read_meta_graph(prefix)
        refuse_incomplete_weights(prefix)
        super().__init__(inline_calls(self._meta.graph_def), prefix.name, options)
        self._prefix = prefix
        self._warnings = warnings

    def own_outputs(self) -> list[str]:
        return predictions(self._meta, self.graph)

    def run(
        self, inputs: Arrays, outputs: Sequence[str], intermediates: Sequence[str] = ()
    ) -> Computed:
        computed = super().run(inputs, outputs, intermediates)
        return replace(computed, warnings=(*self._warnings, *computed.warnings))

    def restoration(self, holders: Sequence[NodeDef]) -> Restoration:
        saver = saver_of(self._meta)
        if holders and not saver.restore_op_name:
            raise ModelError(
                f"the graph of {self.label} was exported without a Saver, so nothing restores its "
                "variables. Use the .meta file that `Saver.save` writes."
            )
        # The graph's own init op would also start its input pipelines.
        fillers = table_fillers(self.graph, holders)
        names = {node.name for node in holders}
        local = local_initialisers(self._meta).items()
        return Restoration(
            self._prefix,
            source_node(saver.restore_op_name),
            source_node(saver.filename_tensor_name),
            [*fillers, *(source_node(op) for name, op in local if source_node(name) in names)],
            vocabularies(self.graph, fillers, self._prefix.parent),
        )


def open_checkpoint(path: Path, prefix: Path, options: OpenOptions) -> Checkpoint:
    """`prefix` is the checkpoint that the user's `path` stands for."""
    recorded = PureWindowsPath((path.is_dir() and recorded_latest(path)) or prefix.name).name
    warning = f"the latest checkpoint, {recorded}, is not in the folder, so {prefix.name} was used."
    return Checkpoint(prefix, options, () if recorded == prefix.name else (warning,))
