"""Pairs a golden's tensors with a target's ports, by name, shape and dtype.

A *port* is an input or an output of the target. Values never decide a pairing, because a wrong
output could otherwise be passed over in favour of one that happens to match.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import TypeVar

import numpy as np

from persistor.errors import did_you_mean, listed
from persistor.results import Cause
from persistor.runtimes.interface import Port
from persistor.targets.causes import AdaptationKind, OtherOrder
from persistor.targets.plan import TargetError, TargetPlan
from persistor.tensors import STRING, Shape, find_name, is_float, plain_name

# A file that was converted from a SavedModel and has no signatures puts this before each key.
_SIGNATURE_PREFIX = "serving_default_"
_MOST_COLOURS = 4

Seeker = TypeVar("Seeker")
Offer = TypeVar("Offer")
Sizes = tuple[int, ...]


@dataclass(frozen=True)
class Pairing:
    pairs: Mapping[str, Port]
    """The target's input or output for each golden tensor, by the golden tensor's name."""
    by_shape: Collection[str] = ()
    """The golden tensors that were paired by shape, and not by name."""
    undecided: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """Maps each unpaired tensor to the names of its possible partners: several, or none."""

    def steps(self, name: str, plan: TargetPlan) -> list[Cause]:
        """Returns a note on how the tensor `name` was paired, or [] if both names are equal."""
        if name in self.by_shape:
            return [AdaptationKind.PAIRED_BY_SHAPE.of(self.pairs[name].name)]
        is_renamed = plan.target_name(name) != name
        return [AdaptationKind.PAIRED_BY_NAMES.of(self.pairs[name].name)] if is_renamed else []

    def other_order(self, names: Sequence[str], role: str) -> list[Cause]:
        """Returns a note if the ports' indices do not follow `names`, the source's own order."""
        found = [
            (name, position, index)
            for position, name in enumerate(names)
            if name in self.pairs and (index := self.pairs[name].index) is not None
        ]
        indices = [index for _, _, index in found]
        return [] if indices == sorted(indices) else [OtherOrder(role, tuple(found))]


def port_finder(ports: Sequence[Port]) -> Callable[[str], Port | None]:
    """Returns a function that finds one of `ports` by its name or, failing that, by an alias."""
    aliased = {plain_name(alias): port for port in ports for alias in port.aliases}
    plain = {plain_name(port.name): port for port in ports}
    keys = {name.removeprefix(_SIGNATURE_PREFIX): port for name, port in plain.items()}
    known = keys | aliased | plain | {port.name: port for port in ports}
    return lambda name: None if (found := find_name(name, known)) is None else known[found]


def pair_by_name(
    tensors: Collection[str], ports: Sequence[Port], plan: TargetPlan, role: str
) -> dict[str, Port]:
    """Pairs `tensors` with `ports`: first by the target's key `names`, then by equal names."""
    find, pairs = port_finder(ports), {}
    for tensor in (tensor for tensor in tensors if tensor in plan.names):
        if (port := find(name := plan.names[tensor])) is None:
            hint = did_you_mean(name, (port.name for port in ports))
            raise TargetError(
                f"the target has no {role} '{name}'.{hint} Use one of the target's {role}s: "
                f"{listed(map(str, ports))}.",
                plan.name_places[tensor],
            )
        pairs[tensor] = port
    taken = set(pairs.values())
    for tensor in (tensor for tensor in tensors if tensor not in plan.names):
        port = find(tensor) or find(plan.entry_names.get(tensor, tensor))
        if port and port not in taken:
            pairs[tensor] = port
    return pairs


def without_misfits(
    named: Mapping[str, Port],
    ports: Sequence[Port],
    cost: Callable[[str, Port], int | None],
    plan: TargetPlan,
) -> dict[str, Port]:
    """Drops each pair of equal names whose shapes cannot fit, if another of `ports` fits.

    An export that numbers its tensors from 0, and not from 1, shifts all their names. It then has a
    port that no name claims. Without such a port the names were exchanged, which must fail.
    """
    misfits = {n: p for n, p in named.items() if n not in plan.names and cost(n, p) is None}
    unclaimed = [port for port in ports if port not in named.values()]
    others = [*unclaimed, *misfits.values()] if unclaimed else []
    dropped = [name for name in misfits if any(cost(name, port) is not None for port in others)]
    return {name: port for name, port in named.items() if name not in dropped}


def pair_by_shape(
    seekers: Sequence[Seeker], offers: Sequence[Offer], cost: Callable[[Seeker, Offer], int | None]
) -> tuple[dict[Seeker, Offer], dict[Seeker, list[Offer]]]:
    """Returns (the unambiguous pairs, the offers that fit each seeker that is still unpaired).

    `cost` rates how much a pair must be adapted, with None for no fit. Cheap pairs win.
    """
    costs = {
        (seeker, offer): found
        for seeker in seekers
        for offer in offers
        if (found := cost(seeker, offer)) is not None
    }
    pairs: dict[Seeker, Offer] = {}

    def fitting(most: int) -> dict[Seeker, list[Offer]]:
        free = [offer for offer in offers if offer not in pairs.values()]
        return {
            seeker: [offer for offer in free if costs.get((seeker, offer), most + 1) <= most]
            for seeker in seekers
            if seeker not in pairs
        }

    def forced(most: int) -> dict[Seeker, Offer]:
        only = {seeker: found[0] for seeker, found in fitting(most).items() if len(found) == 1}
        claims = Counter(only.values())
        return {seeker: offer for seeker, offer in only.items() if claims[offer] == 1}

    for most in sorted(set(costs.values())):
        while new := forced(most):
            pairs |= new
    return pairs, fitting(max(costs.values(), default=0))


class ChannelMove(Enum):
    """Moves the channels from their axis in the golden to their axis in the target."""

    NONE = (0, 0)
    FIRST = (-1, 1)
    LAST = (1, -1)

    def of(self, shape: Sizes) -> Sizes:
        return self.apply(np.broadcast_to(0, shape)).shape

    def apply(self, values: np.ndarray) -> np.ndarray:
        return values if self is ChannelMove.NONE else np.moveaxis(values, *self.value)

    def undo(self, values: np.ndarray) -> np.ndarray:
        return values if self is ChannelMove.NONE else np.moveaxis(values, *self.value[::-1])

    def candidates(
        self, values: np.ndarray, has_images: bool, is_named: bool
    ) -> list["ChannelMove"]:
        """Returns the channel moves to try for `values`, the most likely first.

        A 3-D tensor is taken as a batch of masks without channels if it has integers or the model
        takes images. `is_named` turns that guess off, for a tensor listed under the key `layout`.
        """
        if values.ndim < 3 or self is ChannelMove.NONE:
            return [ChannelMove.NONE]
        has_channels = is_named or values.ndim > 3 or (is_float(values.dtype) and not has_images)
        return [self, ChannelMove.NONE] if has_channels else [ChannelMove.NONE, self]


def other_layout(values: np.ndarray) -> ChannelMove:
    """Returns the move to the layout that `values` are not in. The other move jumbles the axes."""
    first, second, last = values.shape[1], values.shape[2], values.shape[-1]
    is_square = values.ndim > 3 and first != second == last
    is_first = is_square or (first != second and first <= _MOST_COLOURS and first < last)
    return ChannelMove.LAST if is_first else ChannelMove.FIRST


@dataclass(frozen=True)
class ShapeFit:
    """How to convert a golden tensor's shape to the shape that the target uses."""

    move: ChannelMove = ChannelMove.NONE
    batch: int | None = None
    """The target's fixed batch size, if it differs from the golden's batch size."""
    reshaped: Sizes | None = None
    """The target's shape, if it differs from the golden's only by axes of size 1."""

    def steps(self) -> list[Cause]:
        if self.reshaped is not None:
            return [AdaptationKind.RESHAPED.of(*self.reshaped)]
        kind = (
            AdaptationKind.CHANNELS_FIRST
            if self.move is ChannelMove.FIRST
            else AdaptationKind.CHANNELS_LAST
        )
        return [] if self.move is ChannelMove.NONE else [kind.of()]


def fit_input(shape: Sizes, wanted: Shape | None, moves: Sequence[ChannelMove]) -> ShapeFit | None:
    if wanted is None:
        return ShapeFit(moves[0])
    for move in moves:
        if _fits(move.of(shape), wanted):
            return ShapeFit(move)
    batch = wanted[0] if wanted else None
    is_a_batch = bool(shape) and shape[0] > 0 and (len(shape) > 1 or batch == 1)
    for move in moves if batch and is_a_batch else ():
        if _fits(move.of(shape)[1:], wanted[1:]):
            return ShapeFit(move, batch)
    fixed = tuple(size for size in wanted if size is not None)
    if len(fixed) == len(wanted) and _squeezed(shape) == _squeezed(fixed):
        return ShapeFit(reshaped=fixed)
    if len(fixed) == len(wanted) and is_a_batch and _squeezed(shape[1:]) == _squeezed(fixed):
        return ShapeFit(batch=1, reshaped=fixed)
    return None


def fit_output(
    shape: Sizes, given: Sizes, moves: Iterable[ChannelMove] = (ChannelMove.NONE,)
) -> ShapeFit | None:
    for move in moves:
        if move.of(shape) == given:
            return ShapeFit(move)
    return ShapeFit(reshaped=given) if _squeezed(shape) == _squeezed(given) else None


def _fits(shape: Sizes, wanted: Shape) -> bool:
    sizes = zip(shape, wanted, strict=False)
    return len(shape) == len(wanted) and all(want in (None, size) for size, want in sizes)


def _squeezed(shape: Sizes) -> Sizes:
    return tuple(size for size in shape if size != 1)


def dtype_family(dtype: np.dtype) -> str:
    return "float" if is_float(dtype) else "integer" if dtype.kind in "iu" else dtype.kind


def pairing_cost(golden: np.dtype, port: Port, fit: ShapeFit | None) -> int | None:
    """Returns 1 if the shape must change, plus 2 if the kind of dtype must. None if impossible."""
    if fit is None or (port.dtype is not None and (golden == STRING) != (port.dtype == STRING)):
        return None
    family = dtype_family(golden)
    is_like = port.dtype is None or dtype_family(port.dtype) == family
    is_dequantised = port.quantisation is not None and family == "float"
    return (0 if is_like or is_dequantised else 2) + (fit != ShapeFit())
