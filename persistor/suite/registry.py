"""What TensorFlow's registry says of each op, from a snapshot, so that listing does not load it.

`python -m scripts.snapshot_ops` writes the snapshot.
"""

import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

from persistor.suite.expressions import Attribute, Attributes

SNAPSHOT = Path(__file__).with_name("registry.json")
_DATA_ATTRIBUTES = ("T", "element_dtype", "dtype", "value_dtype", "Tvalues")


@dataclass(frozen=True)
class Port:
    """An input or output. `type` is a dtype or an attribute; `count` is an attribute or empty."""

    name: str
    type: str
    count: str = ""

    def length(self, attributes: Attributes) -> int:
        """What the `count` attribute says, or 1 without one."""
        length = attributes[self.count] if self.count else 1
        assert isinstance(length, int), f"{self.count} is {length!r}"
        return length


@dataclass(frozen=True)
class Signature:
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    attributes: Mapping[str, str]
    """The kind of each, such as `int` or `list(type)`."""
    defaults: Mapping[str, Attribute]
    kernels: Mapping[str, list[str]]
    """For each type attribute, the dtypes that have a CPU kernel and that a fixture can hold."""
    removed_in: int | None
    """The GraphDef version from which TensorFlow refuses the op."""

    @functools.cached_property
    def data_attribute(self) -> str | None:
        """The type attribute that a case's dtype sets."""
        first_input = self.inputs[0] if self.inputs else Port("", "")
        if first_input.name == "shape" and self.outputs[0].type in self.kernels:
            return self.outputs[0].type  # For random ops, T is the dtype of that shape.
        candidates = [*_DATA_ATTRIBUTES, first_input.type]
        return next((name for name in candidates if self.kernels.get(name)), None)


class _Entry(TypedDict, total=False):
    inputs: str
    outputs: str
    attributes: dict[str, str]
    defaults: Attributes
    kernels: dict[str, str]
    removed_in: int


@functools.cache
def _snapshot() -> dict[str, _Entry]:
    return json.loads(SNAPSHOT.read_bytes())


@functools.cache
def signature(op: str) -> Signature:
    entry = _snapshot()[op]
    return Signature(
        inputs=tuple(Port(*port.split(":")) for port in entry.get("inputs", "").split()),
        outputs=tuple(Port(*port.split(":")) for port in entry.get("outputs", "").split()),
        attributes=entry.get("attributes", {}),
        defaults=entry.get("defaults", {}),
        kernels={name: dtypes.split() for name, dtypes in entry.get("kernels", {}).items()},
        removed_in=entry.get("removed_in"),
    )
