"""Makes a model's arguments, ragged and sparse ones included, from a fixture's dense arrays."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from persistor.graphdef.naming import legal_names
from persistor.graphdef.tensorflow import tf
from persistor.models.keras.signature import Slot


class Feeds:
    """The placeholders of one trace.

    A sparse input is fed as the dense array that it stands for. A ragged `x` is fed padded, and
    `x_row_lengths` says where each row ends.
    """

    def __init__(self, slots: Sequence[Slot], left_out: Collection[str]) -> None:
        self.slots = slots
        names = legal_names(slot.name for slot in slots)
        self._names = {id(slot): name for slot, name in zip(slots, names, strict=True)}
        named = dict(zip(names, slots, strict=True))
        ragged = [name for name, slot in named.items() if slot.ragged is not None]
        self.row_lengths = legal_names((f"{name}_row_lengths" for name in ragged), names)
        self._lengths_of = dict(zip(ragged, self.row_lengths, strict=True))
        self.optional = [name for name, slot in named.items() if slot.is_optional]
        specs = [tf.TensorSpec(slot.shape, slot.dtype, name) for name, slot in named.items()]
        for name, lengths in self._lengths_of.items():
            specs.append(tf.TensorSpec(named[name].shape[:1], tf.int64, lengths))
        self.specs = {str(spec.name): spec for spec in specs if spec.name not in left_out}

    def name_of(self, slot: Slot) -> str:
        return self._names[id(slot)]

    def argument(
        self, slot: Slot, placeholders: Mapping[str, tf.Tensor]
    ) -> tf.Tensor | tf.SparseTensor | tf.RaggedTensor | None:
        name = self.name_of(slot)
        if name not in placeholders:
            return None
        dense = placeholders[name]
        if slot.ragged is not None:
            return _ragged(dense, placeholders.get(self._lengths_of[name]), slot.ragged)
        return tf.sparse.from_dense(dense) if slot.is_sparse else dense


def _ragged(padded: tf.Tensor, lengths: tf.Tensor | None, spec: Any) -> tf.RaggedTensor:
    # TensorFlow's stubs lack `from_tensor`, and the attributes of a RaggedTensorSpec.
    from_tensor = tf.RaggedTensor.from_tensor  # type: ignore[attr-defined]
    dtype = spec.row_splits_dtype
    if lengths is not None:
        lengths = tf.cast(lengths, dtype)
    rows = from_tensor(padded, lengths, row_splits_dtype=dtype)
    if spec.ragged_rank <= 1:
        return rows
    rank = spec.ragged_rank - 1
    inner = from_tensor(rows.values, ragged_rank=rank, row_splits_dtype=dtype)
    return rows.with_values(inner)
