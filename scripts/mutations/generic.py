"""Mistakes that apply in the same way to many ops."""

import itertools
from collections.abc import Callable, Iterator

import numpy as np

from persistor.suite.wiring import Attribute, signature

from .call import Call, Outputs
from .mutant import Mutant, forced, on_operands, through
from .trials import trials_of

_AXES = (
    *("axis", "reduction_indices", "dimension", "dim", "split_dim", "concat_dim"),
    *("seq_dim", "batch_dim", "squeeze_dims"),
)
_NARROWER = {"int64": "int32", "float64": "float32", "float32": "float16"}


def _ignored_attributes(op: str) -> Iterator[Mutant]:
    for name, default in signature(op).defaults.items():
        if "type" not in signature(op).attributes[name]:
            yield _ignoring(op, name, default)


def _ignoring(op: str, name: str, default: Attribute) -> Mutant:
    kernel = forced(**{name: default})
    return Mutant(op, f"{name} is ignored", kernel, lambda n: n.attr.pop(name, None), dtypes=())


def _swapped_operands(op: str) -> Iterator[Mutant]:
    inputs = signature(op).inputs
    for first, second in itertools.pairwise(inputs):
        if first.type == second.type and not (first.count or second.count) and _runs_eagerly(op):
            yield _swapping(op, first.name, second.name)


def _swapping(op: str, first: str, second: str) -> Mutant:
    def kernel(call: Call) -> Outputs:
        one, other = map(call.ports().index, (first, second))
        return call.having(one, call[other]).having(other, call[one]).outputs()

    return Mutant(op, f"{first} and {second} are swapped", kernel, dtypes=())


def _shifted_axes(op: str) -> Iterator[Mutant]:
    names = [*(port.name for port in signature(op).inputs), *signature(op).attributes]
    for name in (name for name in names if name in _AXES):
        yield _shifting(op, name, "is off by one", lambda axis: np.where(axis > 0, axis - 1, axis))
        yield _shifting(op, name, "is off by one if negative", lambda axis: axis - (axis < 0))


def _shifting(
    op: str, name: str, mistake: str, shift: Callable[[np.ndarray], np.ndarray]
) -> Mutant:
    def kernel(call: Call) -> Outputs:
        if name in call.ports():
            index = call.ports().index(name)
            return call.having(index, shift(call[index])).outputs()
        return call.run(**{name: shift(np.array(call[name], int)).tolist()})

    return Mutant(op, f"{name} {mistake}", kernel, dtypes=())


def _dropped_nan(op: str) -> Iterator[Mutant]:
    def zeroed(array: np.ndarray) -> np.ndarray:
        is_float = isinstance(array, np.ndarray) and array.dtype == np.float32
        return np.where(np.isnan(array), np.float32(0), array) if is_float else array

    if _reads(op, "float32"):
        yield Mutant(op, "NaN is read as 0", lambda call: on_operands(call, zeroed).outputs())


def _narrowed(op: str) -> Iterator[Mutant]:
    for wide, narrow in _NARROWER.items():
        if _reads(op, wide):
            yield Mutant(op, f"{wide} is held as {narrow}", through(narrow, wide), dtypes=(wide,))


def _reads(op: str, dtype: str) -> bool:
    """Whether the op takes data of this dtype, in a case that a kernel can be tried on."""
    return any(
        node.op == op and any(wire.dtype == dtype for wire in node.inputs)
        for trial in trials_of(op)
        if trial.case.dtype == dtype
        for node in trial.case.wiring.nodes
    ) and _runs_eagerly(op)


def _runs_eagerly(op: str) -> bool:
    return any(trial.runs_eagerly for trial in trials_of(op))


KINDS = {
    "attribute ignored": _ignored_attributes,
    "operands swapped": _swapped_operands,
    "axis off by one": _shifted_axes,
    "NaN dropped": _dropped_nan,
    "narrower type": _narrowed,
}
"""Each makes the mutants of one op."""
