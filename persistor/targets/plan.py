"""A target's keys, put in terms of the tensors that its entry's goldens hold."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from persistor.compare.tolerance import NO_OVERRIDE, Tolerance, ToleranceOverride
from persistor.errors import did_you_mean, listed
from persistor.fixtures.layout import Role
from persistor.fixtures.record import Record
from persistor.manifest.spec import FixtureSpec, TargetSpec
from persistor.targets.engines.protocol import Order
from persistor.targets.pairing import Naming
from persistor.targets.ports import MisfitError
from persistor.tensors import find_name, plain_name

Value = TypeVar("Value")


@dataclass(frozen=True)
class Plan:
    order: Order
    naming: Naming
    tolerances: Mapping[str, Tolerance]
    """For each of the golden's tensors that is compared."""
    overrides: Mapping[str, ToleranceOverride]
    """What the target's `outputs` says for each of those."""
    left_out: Sequence[str]
    """The golden's outputs that the target's `outputs` does not list."""
    strong: Collection[str]
    """Those that get a warning if they could hardly fail."""
    layouts: Mapping[str, str]
    """For the tensors that `layout` names one by one."""

    @property
    def target(self) -> TargetSpec:
        return self.order.target

    def tolerance_for(self, name: str) -> Tolerance:
        return self.tolerances[name]

    def layout_of(self, name: str) -> str | None:
        layout = self.target.layout
        return layout if isinstance(layout, str) else self.layouts.get(name)


def make_plan(
    recipe: FixtureSpec, target: TargetSpec, records: Sequence[Record], override: ToleranceOverride
) -> Plan:
    """`override` is the command line's."""
    spellings = records[0].provenance.output_names
    inputs, predictions, intermediates = (_names(records, role) for role in Role)
    everything = [*inputs, *predictions, *intermediates]

    def resolved(key: str, given: Mapping[str, Value], known: Sequence[str]) -> dict[str, Value]:
        return {_find(s, spellings, known, target.place(key, s)): v for s, v in given.items()}

    own = resolved("outputs", target.outputs or {}, [*predictions, *intermediates])
    compared = own or dict.fromkeys(predictions, NO_OVERRIDE)
    places = {spelling: target.place("names", spelling) for spelling in target.names}
    naming = Naming(
        resolved("names", target.names, everything),
        resolved("names", places, everything),
        {name: spelling for spelling, name in spellings.items()},
    )

    def tolerance(name: str) -> Tolerance:
        held = recipe.tolerance_for(name, spellings)
        # An output that is random on purpose is so in the target too.
        held = target.tolerance.over(held) if held.reads_values else held
        return override.over(compared[name].over(held)).respelt(spellings)

    dtypes = {tensor.name: tensor.dtype for tensor in records[0].tensors}
    fed_inside = [
        n for n in naming.given if n in intermediates and n not in (*compared, *predictions)
    ]
    order = Order(
        target,
        recipe,
        [naming.own_name(name) for name in (*inputs, *fed_inside)],
        {naming.own_name(name): dtypes[name] for name in compared},
    )
    layouts = target.layout if isinstance(target.layout, Mapping) else {}
    return Plan(
        order,
        naming,
        {name: tolerance(name) for name in compared},
        compared,
        [name for name in predictions if name not in compared],
        recipe.held_to_be_strong(dict.fromkeys(predictions, np.empty(0)), spellings).keys(),
        resolved("layout", layouts, everything),
    )


def _names(records: Iterable[Record], role: Role) -> list[str]:
    return list(dict.fromkeys(name for record in records for name in record.names(role)))


def _find(spelling: str, spellings: Mapping[str, str], known: Sequence[str], place: str) -> str:
    plain = plain_name(spelling)
    if found := find_name(spellings.get(plain, spelling), known) or find_name(spelling, known):
        return found
    raise MisfitError(
        f"the golden has no '{spelling}' for this key.{did_you_mean(spelling, known)} "
        f"It has {listed(dict.fromkeys(known))}. The golden's name comes before the colon.",
        place,
    )
