"""Says why a golden moved."""

from collections.abc import Mapping

from persistor.errors import listed
from persistor.fixtures.environment import environment_changes
from persistor.fixtures.record import Provenance
from persistor.goldens.staleness import recipe_changes, source_changes

MODEL_KEYS = ("model", "signature", "tags", "weights", "custom_objects", "seed")


def touched_outputs(then: Mapping[str, str], now: Mapping[str, str]) -> str:
    """Which outputs a changed model computes in another way, by their fingerprints."""
    shared = [name for name in now if name in then]
    touched = [name for name in shared if then[name] != now[name]]
    if not touched:
        return "it touches no output" if shared else ""
    spared = [name for name in shared if name not in touched]
    return f"it touches {listed(touched)}" + (f", and not {listed(spared)}" if spared else "")


def model_file_changes(then: Provenance, now: Provenance) -> list[str]:
    return source_changes({**then.sources, "inputs": {}}, {**now.sources, "inputs": {}})


def model_change(then: Provenance, now: Provenance) -> str:
    """Empty where the model's files are the same."""
    changes = model_file_changes(then, now)
    if then.recipe and now.recipe and not changes:
        recipes = ({key: r.get(key) for key in MODEL_KEYS} for r in (then.recipe, now.recipe))
        changes = recipe_changes(*recipes)
    touched = touched_outputs(then.fingerprints, now.fingerprints)
    return "; ".join(filter(None, [*changes, touched])) if changes else ""


def cause_of_drift(then: Provenance, now: Provenance) -> str:
    """All that differs between how a golden was made and how its values were computed now."""
    causes = [model_change(then, now), *environment_changes(then.environment, now.environment)]
    if not causes[0] and any(
        then.fingerprints.get(name, digest) != digest for name, digest in now.fingerprints.items()
    ):
        touched = touched_outputs(then.fingerprints, now.fingerprints)
        causes.append(f"the graph differs although no model file is known to; {touched}")
    return "; ".join(filter(None, causes))
