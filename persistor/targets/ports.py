"""A target's inputs and outputs, as its file declares them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from persistor.errors import ModelError, listed
from persistor.tensors import Shape, dtype_name, find_name, plain_name, shape_text

# A file that was converted from a SavedModel, and has no signatures, spells their keys with this.
_SIGNATURE_PREFIX = "serving_default_"


class MisfitError(ModelError):
    """A target cannot be held against any of its entry's goldens."""

    def __init__(self, message: str, place: str = "") -> None:
        super().__init__(message)
        if place:
            self.place = place


@dataclass(frozen=True)
class Quantisation:
    """The integer q stands for `(q - zero_point) * scale`."""

    scale: float
    zero_point: int

    def __str__(self) -> str:
        return f"scale {self.scale:.6g}, zero point {self.zero_point}"


@dataclass(frozen=True)
class Port:
    """What is None is not declared."""

    name: str
    dtype: np.dtype | None = None
    shape: Shape | None = None
    aliases: tuple[str, ...] = ()
    """Its other names, such as the tensor's where `name` is a signature's key."""
    quantisation: Quantisation | None = None
    is_optional: bool = False

    def __str__(self) -> str:
        dtype = "" if self.dtype is None else f"{dtype_name(self.dtype)} "
        return f"'{self.name}' ({dtype}{shape_text(self.shape)})"


def port_of(name: str, values: np.ndarray) -> Port:
    return Port(name, values.dtype, values.shape)


def ports_text(ports: Iterable[Port]) -> str:
    return listed(map(str, ports))


class PortIndex:
    """Finds ports by any spelling. A port's own name comes before another's alias."""

    def __init__(self, ports: Sequence[Port]) -> None:
        aliased = {plain_name(alias): port for port in ports for alias in port.aliases}
        plain = {plain_name(port.name): port for port in ports}
        keys = {name.removeprefix(_SIGNATURE_PREFIX): port for name, port in plain.items()}
        self._known = keys | aliased | plain | {port.name: port for port in ports}

    def find(self, name: str) -> Port | None:
        found = find_name(name, self._known)
        return None if found is None else self._known[found]
