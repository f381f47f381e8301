"""What a mutant is, and short ways to write its kernel."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from persistor.graphdef.tensorflow import NodeDef
from persistor.suite.wiring import Attribute

from .call import Call

Kernel = Callable[[Call], ArrayLike]
"""Gives a node's output, or a list of them. Each is then cast to the dtype that it should have."""
Edit = Callable[[NodeDef], object]
Condition = Callable[[Call], object]
Formula = Callable[..., ArrayLike]

# Every importer has these. A failure only in float16 could be due to the mutant's rounding.
COMMON_DTYPES = ("float32", "int32", "bool", "string", "complex64")


@dataclass(frozen=True)
class Mutant:
    """A wrong `op`. Cases with state or dataflow loops need an `edit` of the node, not a kernel."""

    op: str
    mistake: str
    kernel: Kernel | None = None
    edit: Edit | None = None
    dtypes: Sequence[str] = COMMON_DTYPES
    """The dtypes of the cases that are tried; empty for all."""
    in_chains: bool = False
    """Whether it is tried on every chain that contains the op, instead of the op's own cases."""

    @property
    def name(self) -> str:
        return f"{self.op}: {self.mistake}"


def wrong(ops: str, mistake: str, kernel: Kernel, dtypes: str = "") -> list[Mutant]:
    return [
        Mutant(op, mistake, kernel, dtypes=dtypes.split() or COMMON_DTYPES) for op in ops.split()
    ]


def edited(ops: str, mistake: str, edit: Edit) -> list[Mutant]:
    return [Mutant(op, mistake, edit=edit, dtypes=(), in_chains=True) for op in ops.split()]


def fused(first: str, second: str, mistake: str, kernel: Formula) -> list[Mutant]:
    """A mutant of two nodes: an op in `second` that reads an op in `first`. `kernel` gets both."""

    def run(call: Call) -> ArrayLike:
        source = next((s for s in call.sources if s and s.op in first.split()), None)
        return kernel(source, call) if source else call.run()

    return [Mutant(op, f"after {first}, {mistake}", run, in_chains=True) for op in second.split()]


def formula(function: Formula) -> Kernel:
    return lambda call: function(*call.operands)


def result(function: Formula) -> Kernel:
    """`function` takes the right output, then the operands."""
    return lambda call: function(call.run(), *call.operands)


def output(index: int, function: Callable[[np.ndarray], np.ndarray]) -> Kernel:
    """Changes one of several outputs."""
    return lambda call: [function(o) if n == index else o for n, o in enumerate(call.outputs())]


def operand(index: int, function: Formula) -> Kernel:
    return lambda call: call.having(index, function(call[index])).run()


def attribute(name: str, function: Callable[..., Attribute]) -> Kernel:
    return lambda call: call.run(**{name: function(call[name])})


def forced(op: str = "", /, **attributes: Attribute) -> Kernel:
    """Runs another op, or sets attributes whatever the node says."""
    return lambda call: call.run(op, **attributes)


def when(condition: Condition, kernel: Kernel) -> Kernel:
    return lambda call: kernel(call) if condition(call) else call.run()


def on_operands(call: Call, function: Callable[[np.ndarray], np.ndarray]) -> Call:
    return replace(call, operands=[function(given) for given in call.operands])


def through(narrow: str, wide: str = "") -> Kernel:
    """Rounds tensors of dtype `wide` (by default the first operand's) to the dtype `narrow`."""

    def run(call: Call) -> list[np.ndarray]:
        dtype = wide or call[0].dtype

        def narrowed(array: np.ndarray) -> np.ndarray:
            is_wide = isinstance(array, np.ndarray) and array.dtype == dtype
            return array.astype(narrow).astype(dtype) if is_wide else array

        return [narrowed(array) for array in on_operands(call, narrowed).outputs()]

    return run


def half_away(x: np.ndarray) -> np.ndarray:
    return np.asarray(np.sign(x) * np.floor(np.abs(np.float64(x)) + 0.5))
