"""Picks the layers whose outputs are recorded beside the predictions."""

from collections.abc import Collection, Sequence

from persistor.errors import ModelError, did_you_mean
from persistor.graphdef.tensorflow import tf
from persistor.models.keras.tracing import Trace, is_storable
from persistor.models.keras.types import (
    Nested,
)
from persistor.tensors import matching


def select_intermediates(
    traced: Trace, fed: Collection[str], outputs: Sequence[str], globs: Sequence[str]
) -> tuple[list[str], dict[str, str]]:
    """The outputs of the layers on the way to `outputs` that match, and those left out."""
    if not globs:
        return [], {}
    tensors, calls = traced.tensors, traced.calls
    ops = traced.ops_behind(outputs)
    # A layer that does nothing in inference hands on its input, so ops alone cannot place it.
    last = max(calls[n].finished if n in calls else float("inf") for n in outputs)
    used = {
        id(call)
        for name, call in calls.items()
        if call.finished <= last and _ops_of(tensors[name]) & ops
    }
    known = [name for name, call in calls.items() if id(call) in used]
    chosen: set[str] = set()
    for glob in globs:
        found = matching(glob, known) or [n for n in known if n == traced.find(glob)]
        if not found and glob != "*":
            raise ModelError(
                f"intermediates: '{glob}' matches no layer that the outputs are computed from."
                f"{did_you_mean(glob, known)} Name any other layer under `outputs`."
            )
        chosen.update(found)
    left_out = {}
    for name in (name for name in known if name in chosen):
        if not is_storable(tensors[name]):
            left_out[name] = "not a dense tensor"
        elif tensors[name].op not in ops and not set(traced.inputs_of([name])) <= set(fed):
            left_out[name] = "needs an input that the outputs do not"
    return [name for name in known if name in chosen and name not in left_out], left_out


def _ops_of(value: Nested) -> set[tf.Operation]:
    parts = tf.nest.flatten(value, expand_composites=True)
    return {part.op for part in parts if tf.is_symbolic_tensor(part)}
