"""The part of a golden that a target is fed and held to."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from persistor.fixtures.layout import Role
from persistor.fixtures.stored import open_stored
from persistor.targets.engines.protocol import Engine
from persistor.targets.plan import Plan
from persistor.targets.ports import PortIndex
from persistor.tensors import Arrays


@dataclass(frozen=True)
class Golden:
    inputs: Arrays
    intermediates: Arrays
    """Those that the target's inputs are named for: a model is often converted from its middle."""
    outputs: Arrays


def read_golden(folder: Path, plan: Plan, engine: Engine) -> Golden:
    """Neither the graph nor the other intermediates are read."""
    inputs, intermediates = {}, {}
    outputs: dict[str, np.ndarray] = {}
    with open_stored(folder) as stored:
        for tensor in (tensor for tensor in stored.tensors() if tensor.is_recorded):
            name = tensor.names[0]
            if tensor.role is Role.INPUT:
                inputs[name] = tensor.read()
            elif name in plan.tolerances:
                outputs[name] = outputs[name] if name in outputs else tensor.read()
            elif tensor.role is Role.INTERMEDIATE and _is_fed(name, plan, engine):
                intermediates[name] = tensor.read()
    return Golden(inputs, {n: v for n, v in intermediates.items() if n not in inputs}, outputs)


def _is_fed(name: str, plan: Plan, engine: Engine) -> bool:
    own_name = plan.naming.own_name(name)
    if engine.inputs is None:
        return own_name in plan.order.inputs
    return name not in plan.left_out and PortIndex(engine.inputs).find(own_name) is not None
