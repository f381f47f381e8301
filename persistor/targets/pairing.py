"""Pairs a golden's tensors with a target's, by names and shapes. It never sees a value."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from persistor.errors import did_you_mean
from persistor.targets.ports import MisfitError, Port, PortIndex, ports_text

Seeker = TypeVar("Seeker")
Offer = TypeVar("Offer")


@dataclass(frozen=True)
class Naming:
    """What is known of the target's name for each of the golden's tensors."""

    given: Mapping[str, str]
    """By the target's `names`."""
    places: Mapping[str, str]
    """The line of each of those."""
    spellings: Mapping[str, str]
    """The entry's own, such as a signature's key, where the golden has another."""

    def own_name(self, golden: str) -> str:
        return self.given.get(golden, golden)


@dataclass(frozen=True)
class Pairing:
    pairs: Mapping[str, Port]
    """By the golden's names."""
    by_shape: Collection[str] = ()
    undecided: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """Each tensor that needs a partner and has none, with the several that fit it, or none."""


def pairing_phrases(golden: str, pairing: Pairing, naming: Naming) -> list[str]:
    """How a tensor came by its partner, unless that simply has its name."""
    partner = f"paired with '{pairing.pairs[golden].name}'"
    if golden in pairing.by_shape:
        return [f"{partner}, the only one that fits"]
    return [partner] if naming.own_name(golden) != golden else []


def pair_by_name(
    goldens: Iterable[str], ports: Sequence[Port], naming: Naming, role: str
) -> dict[str, Port]:
    """By `names` first, and then by an equal name, among the ports that `names` leaves."""
    goldens, index, pairs = list(goldens), PortIndex(ports), {}
    for golden in filter(naming.given.__contains__, goldens):
        if (port := index.find(name := naming.given[golden])) is None:
            hint = did_you_mean(name, (port.name for port in ports))
            raise MisfitError(
                f"the target has no {role} '{name}'.{hint} Its {role}s: {ports_text(ports)}.",
                naming.places[golden],
            )
        pairs[golden] = port
    taken = set(pairs.values())
    for golden in (golden for golden in goldens if golden not in naming.given):
        found = index.find(golden) or index.find(naming.spellings.get(golden, golden))
        if found and found not in taken:
            pairs[golden] = found
    return pairs


def pair_by_shape(
    seekers: Sequence[Seeker], offers: Sequence[Offer], cost: Callable[[Seeker, Offer], int | None]
) -> tuple[dict[Seeker, Offer], dict[Seeker, list[Offer]]]:
    """The pairs that are forced, and what fits each seeker that is left.

    `cost` says how much adapting a pair needs, or None if it does not fit. Cheap pairs go first.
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

    for most in sorted(set(costs.values())):
        while forced := _forced(fitting(most)):
            pairs |= forced
    return pairs, fitting(max(costs.values(), default=0))


def _forced(fitting: Mapping[Seeker, Sequence[Offer]]) -> dict[Seeker, Offer]:
    only = {seeker: offers[0] for seeker, offers in fitting.items() if len(offers) == 1}
    claims = Counter(only.values())
    return {seeker: offer for seeker, offer in only.items() if claims[offer] == 1}
