"""A SavedModel of TensorFlow 1 or 2. Like TensorFlow Serving, we load only its graph."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from persistor.errors import ModelError, did_you_mean, listed
from persistor.graphdef.editing import legal_names, with_public_names
from persistor.graphdef.functions import inline_calls
from persistor.graphdef.graph import Graph
from persistor.graphdef.interface import PLACEHOLDERS
from persistor.graphdef.nodes import source_node
from persistor.graphdef.tensorflow import MetaGraphDef, NodeDef, SignatureDef, TensorInfo
from persistor.graphdef.variables import VARIABLES
from persistor.models.forward_pass import predictions
from persistor.models.freezing import name_anonymous_tables
from persistor.models.protocol import OpenOptions
from persistor.models.restored import RestoredModel
from persistor.models.restoring import (
    RestorePlan,
    SavedAs,
    restored_copies,
    saved_parts,
    table_fillers,
)
from persistor.models.saved_files import (
    asset_files,
    check_weight_files,
    collected,
    default_signature,
    local_initialisers,
    read_meta_graph,
    saved_model_file,
    signature_names,
)
from persistor.tensors import TensorSpec, join_name, plain_name, split_name

_INIT_SIGNATURE = "__saved_model_init_op"
_INIT_COLLECTIONS = ("saved_model_main_op", "legacy_init_op")


class SavedModel(RestoredModel):
    """A SavedModel with one chosen signature. Tensors can be named by signature key or by node."""

    def __init__(self, path: Path, options: OpenOptions) -> None:
        self._meta = meta = read_meta_graph(path, options.tags)
        self._folder = (saved_model_file(path) or path).parent
        label = path.resolve().name
        signature = _choose_signature(meta, options.signature, default_signature(path), label)
        self._signature = signature
        inputs = dict(_tensors(signature.inputs)) if signature else {}
        outputs = dict(_tensors(signature.outputs)) if signature else {}
        self._inputs = _public_names(inputs, {})
        feeds = {self._inputs[key]: tensor for key, tensor in inputs.items()}
        self._outputs = _public_names(outputs, feeds)
        fetches = {self._outputs[key]: tensor for key, tensor in outputs.items()}

        saving = (meta.saver_def.restore_op_name, meta.saver_def.save_tensor_name)
        proto = inline_calls(Graph(meta.graph_def), [source_node(name) for name in saving]).proto
        name_anonymous_tables(proto)
        own = Graph(proto)
        super().__init__(with_public_names(own, feeds, fetches), label, options)
        pairs = zip(own, self.graph, strict=False)
        self._renamed = {old.name: new.name for old, new in pairs if old.name != new.name}
        self._keep_input_names(feeds, own.nodes)
        if meta.saver_def.restore_op_name:
            check_weight_files(self._prefix)

    def own_outputs(self) -> list[str]:
        if self._signature is not None:
            return list(dict.fromkeys(self._outputs.values()))
        if names := signature_names(self._meta):
            raise ModelError(
                f"{self.label} has no default signature. Set `signature` to one of: "
                f"{listed(names, 30)}."
            )
        return predictions(self._meta, self.graph)

    def find_input(self, name: str) -> TensorSpec:
        return super().find_input(self._inputs.get(name) or self._tensor_name(name))

    def find_output(self, name: str) -> str:
        return super().find_output(self._outputs.get(name) or self._tensor_name(name))

    def restore_plan(self, stateful: Sequence[NodeDef]) -> RestorePlan:
        meta = self._meta
        restore_op = self._node_name(meta.saver_def.restore_op_name)
        init_ops = self._init_ops(stateful)
        assets = {self._node_name(n): self._asset(file) for n, file in asset_files(meta).items()}
        is_object_based = restore_op and meta.HasField("object_graph_def")
        return RestorePlan(
            self._prefix,
            restore_op,
            self._node_name(meta.saver_def.filename_tensor_name),
            init_ops,
            assets,
            copies=restored_copies(self.graph, restore_op) if is_object_based else {},
            saved_as={} if restore_op else self._saved_names(stateful),
        )

    def _init_ops(self, stateful: Sequence[NodeDef]) -> list[str]:
        """Returns the model's init op, or else the ops that `tf.saved_model.load` would run."""
        meta = self._meta
        own = [name for key in _INIT_COLLECTIONS for name in collected(meta, key)]
        if _INIT_SIGNATURE in meta.signature_def:
            own = [meta.signature_def[_INIT_SIGNATURE].outputs[_INIT_SIGNATURE].name]
        if own:
            return [self._node_name(own[0])]
        local = self._local_initialisers()
        return [
            *table_fillers(self.graph, stateful),
            *(local[n.name] for n in stateful if n.name in local),
        ]

    def _local_initialisers(self) -> dict[str, str]:
        pairs = local_initialisers(self._meta).items()
        return {self._node_name(variable): self._node_name(op) for variable, op in pairs}

    def _saved_names(self, stateful: Sequence[NodeDef]) -> dict[str, SavedAs]:
        """Returns the checkpoint's name for each variable, for a graph without a Saver (TF Hub)."""
        local = self._local_initialisers()
        names = [node.name for node in stateful if node.op in VARIABLES and node.name not in local]
        if names:
            check_weight_files(self._prefix)
        before = {new: old for old, new in self._renamed.items()}
        own_names = {name: before.get(name, name) for name in names}
        parts = saved_parts(self._meta)
        return {name: parts.get(own, SavedAs(own)) for name, own in own_names.items()}

    @property
    def _prefix(self) -> Path:
        return self._folder / "variables" / "variables"

    def _whole_call(self) -> list[str]:
        # In TensorFlow 2 a signature is a function, which runs all its updates in each call.
        return list(self._outputs.values()) if self._meta.HasField("object_graph_def") else []

    def _own_inputs(self) -> list[str]:
        return list(dict.fromkeys(self._inputs.values())) or super()._own_inputs()

    def _find(self, name: str, *, is_input: bool) -> tuple[str, int]:
        try:
            return super()._find(name, is_input=is_input)
        except ModelError as error:
            signatures = self._meta.signature_def
            for key in signature_names(self._meta):
                if name in {*signatures[key].inputs, *signatures[key].outputs}:
                    raise ModelError(
                        f"{error} '{name}' is a key of `signature: {key}`. To use that name, "
                        "select this signature."
                    ) from None
            raise

    def _node_name(self, tensor: str) -> str:
        return self._renamed.get(source_node(tensor), source_node(tensor))

    def _tensor_name(self, name: str) -> str:
        """Resolves a name such as `x:0` to the original node, even if a key took the name `x`."""
        node, index = split_name(name)
        return (
            join_name(self._renamed[node], index)
            if node in self._renamed and node != name
            else name
        )

    def _keep_input_names(self, feeds: Mapping[str, str], own: Mapping[str, NodeDef]) -> None:
        """Lets the user feed each input under its original tensor name as well as its key."""
        for public, tensor in feeds.items():
            if own[source_node(tensor)].op not in PLACEHOLDERS:
                # Its consumers now read the key's placeholder, so its name must mean that one.
                for spelling in (tensor, "{}:{}".format(*split_name(tensor))):
                    self._inputs.setdefault(spelling, public)
            elif public != tensor:
                shapes = self.graph.nodes[self._node_name(tensor)].attr["_output_shapes"].list.shape
                shapes.append(self.graph.nodes[public].attr["shape"].shape)

    def _asset(self, name: str) -> Path:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise ModelError(
                f"{self.label} refers to an asset outside its folder: '{name}'. persistor does not "
                "read such files. Export the model again with its assets."
            )
        return self._folder / "assets" / name


def _choose_signature(
    meta: MetaGraphDef, wanted: str | None, default: str, label: str
) -> SignatureDef | None:
    """Returns the signature `wanted`, or else the only one, or else `default`; None if absent."""
    names = signature_names(meta)
    if not names and meta.HasField("object_graph_def"):
        raise ModelError(
            f"{label} was saved without a signature, so its graph computes nothing. Save it with "
            "`signatures=`, or load it and return one of its functions from a builder function."
        )
    if wanted is not None and wanted not in names:
        raise ModelError(
            f"{label} has no signature '{wanted}'.{did_you_mean(wanted, names)} "
            f"Its signatures: {listed(names, 30)}."
        )
    chosen = wanted or (names[0] if len(names) == 1 else default)
    return meta.signature_def[chosen] if chosen in names else None


def _tensors(infos: Mapping[str, TensorInfo]) -> Iterator[tuple[str, str]]:
    """Yields each signature key and its tensor's name. A sparse or ragged tensor yields several."""
    for key, info in sorted(infos.items()):
        if info.HasField("coo_sparse"):
            for part in ("indices", "values", "dense_shape"):
                yield f"{key}/{part}", plain_name(getattr(info.coo_sparse, f"{part}_tensor_name"))
        elif info.HasField("composite_tensor"):
            parts = enumerate(info.composite_tensor.components)
            yield from _tensors({f"{key}/part_{number}": part for number, part in parts})
        else:
            yield key, plain_name(info.name)


def _public_names(tensors: Mapping[str, str], feeds: Mapping[str, str]) -> dict[str, str]:
    """Maps each signature key in `tensors` to a legal node name that is not in `feeds`."""
    names = legal_names((key.removesuffix(":0") for key in tensors), feeds)
    public = dict(zip(tensors, names, strict=True))
    if feeds:
        return {key: key if feeds.get(key) == tensors[key] else public[key] for key in public}
    first = {tensor: public[key] for key, tensor in reversed(list(tensors.items()))}
    return {key: first[tensor] for key, tensor in tensors.items()}
