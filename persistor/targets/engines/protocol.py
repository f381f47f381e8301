"""What an opened target offers."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from persistor.manifest.spec import FixtureSpec, TargetSpec
from persistor.targets.ports import Port
from persistor.tensors import Arrays


@dataclass(frozen=True)
class Order:
    """A target to open, and the tensors that will be looked for, with `names` applied."""

    target: TargetSpec
    recipe: FixtureSpec
    inputs: Sequence[str]
    outputs: Mapping[str, str]
    """The name of the golden's dtype for each."""


class Engine(ABC):
    inputs: Sequence[Port] | None = None
    """None where it takes whatever it is given."""
    outputs: Sequence[Port] = ()
    """Those that it declares. It may give others."""
    warnings: tuple[str, ...] = ()
    repairs: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    @abstractmethod
    def run(self, feeds: Arrays) -> Arrays:
        """Arrays by the ports' names. No run depends on an earlier one, or changes its arrays."""

    def close(self) -> None:  # noqa: B027 (most engines hold nothing but memory)
        """Frees what it holds."""
