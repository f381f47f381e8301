"""Builds what fixture.json says about how a golden was made. Needs no TensorFlow."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from persistor.fixtures.record import Provenance, current_environment
from persistor.goldens.sources import Sources
from persistor.manifest.spec import FixtureSpec, Preprocess
from persistor.manifest.transitional import describe_recipe, describe_steps


@dataclass(frozen=True)
class Origin:
    """A recipe, with what its words turned out to mean."""

    recipe: FixtureSpec
    sources: Sources
    output_names: Mapping[str, str] = field(default_factory=dict)
    preprocessing: Mapping[str, Preprocess] = field(default_factory=dict)


@dataclass(frozen=True)
class Findings:
    """What was noticed while the values were computed."""

    fingerprints: Mapping[str, str] = field(default_factory=dict)
    repairs: Sequence[str] = ()
    notes: Sequence[str] = ()
    warnings: Sequence[str] = ()
    weaknesses: Sequence[str] = ()
    left_out: Mapping[str, str] = field(default_factory=dict)


def make_provenance(
    settings: Mapping[str, bool | int], findings: Findings, origin: Origin | None = None
) -> Provenance:
    """`settings` are TensorFlow's, if it took part. A golden from Python has no `origin`."""
    names, steps = (origin.output_names, origin.preprocessing) if origin else ({}, {})
    return Provenance(
        recipe=describe_recipe(origin.recipe) if origin else None,
        sources=origin.sources.digests if origin else {},
        preprocessing={name: describe_steps(steps[name]) for name in sorted(steps)},
        output_names={spelling: name for spelling, name in names.items() if spelling != name},
        fingerprints=dict(findings.fingerprints),
        environment=current_environment(settings),
        repairs=tuple(findings.repairs),
        notes=tuple(findings.notes),
        warnings=tuple(findings.warnings),
        weaknesses=tuple(findings.weaknesses),
        left_out=dict(findings.left_out),
    )
