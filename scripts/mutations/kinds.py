"""All mutants, grouped by the kind under which the report counts them."""

from persistor.suite.catalogue import op_names

from . import (
    arithmetic,
    chains,
    generic,
    movement,
    reductions,
    reported,
    reported_by_class,
    structures,
    windows,
)
from .mutant import Mutant


def specific_mutants() -> list[Mutant]:
    modules = (arithmetic, reductions, movement, windows, structures, chains)
    return [mutant for module in modules for mutant in module.MUTANTS]


def mutants_by_kind() -> dict[str, list[Mutant]]:
    made = {
        kind: [mutant for op in op_names() for mutant in make(op)]
        for kind, make in generic.KINDS.items()
    }
    later = {f"reported, {kind}": mutants for kind, mutants in reported_by_class.KINDS.items()}
    return {"reported": reported.MUTANTS, **later, "specific": specific_mutants(), **made}
