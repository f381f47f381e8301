"""Other shapes for the same values: the channels moved, axes of size 1, and a fixed batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum

import numpy as np

from persistor.tensors import Shape, is_float, shape_text

CHANNELS_FIRST, CHANNELS_LAST = "channels_first", "channels_last"

Sizes = tuple[int, ...]


class Move(Enum):
    """Where the golden's channels go in the target: from which axis, and to which."""

    NONE = (0, 0)
    FIRST = (-1, 1)
    LAST = (1, -1)

    def of(self, shape: Sizes) -> Sizes:
        return self.apply(np.broadcast_to(0, shape)).shape

    def apply(self, values: np.ndarray) -> np.ndarray:
        return values if self is Move.NONE else np.moveaxis(values, *self.value)

    def undo(self, values: np.ndarray) -> np.ndarray:
        return values if self is Move.NONE else np.moveaxis(values, *reversed(self.value))

    @property
    def word(self) -> str:
        return f"channels-{self.name.lower()}"


@dataclass(frozen=True)
class Form:
    """How a golden's tensor stands to the target's."""

    move: Move = Move.NONE
    batch: int | None = None
    """The target's fixed batch, where the golden has another."""
    reshaped: Sizes | None = None
    """The target's shape, where that has other axes of size 1."""

    def phrases(self) -> list[str]:
        moved = [] if self.move is Move.NONE else [self.move.word]
        return moved + ([] if self.reshaped is None else [f"shaped {shape_text(self.reshaped)}"])


def moves_for(
    values: np.ndarray, move: Move, has_images: bool, is_certain: bool = False
) -> list[Move]:
    """What to try for a tensor of a target that makes this move, the likeliest first.

    Beside images, or as integers, three axes are a batch of masks, which has no channels.
    """
    if values.ndim < 3 or move is Move.NONE:
        return [Move.NONE]
    has_channels = values.ndim > 3 or (is_float(values.dtype) and not has_images)
    return [move, Move.NONE] if has_channels or is_certain else [Move.NONE, move]


def input_form(shape: Sizes, wanted: Shape | None, moves: Sequence[Move]) -> Form | None:
    if wanted is None:
        return Form(moves[0])
    for move in moves:
        if _fits(move.of(shape), wanted):
            return Form(move)
    batch = wanted[0] if wanted else None
    is_a_batch = bool(shape) and shape[0] > 0 and (len(shape) > 1 or batch == 1)
    for move in moves if batch and is_a_batch else ():
        if _fits(move.of(shape)[1:], wanted[1:]) and len(shape) == len(wanted):
            return Form(move, batch)
    fixed = tuple(size for size in wanted if size is not None)
    if len(fixed) == len(wanted) and _squeezed(shape) == _squeezed(fixed):
        return Form(reshaped=fixed)
    if len(fixed) == len(wanted) and is_a_batch and _squeezed(shape[1:]) == _squeezed(fixed):
        return Form(batch=1, reshaped=fixed)
    return None


def output_form(shape: Sizes, given: Sizes, moves: Sequence[Move]) -> Form | None:
    for move in moves:
        if move.of(shape) == given:
            return Form(move)
    return Form(reshaped=given) if _squeezed(shape) == _squeezed(given) else None


def _fits(shape: Sizes, wanted: Shape) -> bool:
    sizes = zip(shape, wanted, strict=False)
    return len(shape) == len(wanted) and all(want in (None, size) for size, want in sizes)


def _squeezed(shape: Sizes) -> Sizes:
    return tuple(size for size in shape if size != 1)
