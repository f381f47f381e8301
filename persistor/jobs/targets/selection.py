"""Which targets a command runs, and on which of their entries' cases."""

import fnmatch
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from persistor.errors import MissingExtraError, UsageError, did_you_mean, listed
from persistor.files import refuse_missing, shown
from persistor.manifest.spec import FileRef, FixtureSpec, TargetSpec
from persistor.results import ResultKey
from persistor.targets.engines.opening import refuse_missing_extra


@dataclass(frozen=True)
class TargetChoice:
    patterns: Sequence[str] = ()
    """Globs of targets' names."""
    model: Path | None = None
    """A file for this run: a target of its own, or in place of the chosen one's."""
    skips_all: bool = False

    @property
    def is_alone(self) -> bool:
        """Whether the entries' own models are left out."""
        return bool(self.patterns or self.model)


@dataclass(frozen=True)
class Trial:
    """A target, with the recipes of its entry."""

    target: TargetSpec
    recipes: Sequence[FixtureSpec]

    @property
    def key(self) -> ResultKey:
        return ResultKey(self.recipes[0].entry, target=self.target.name)

    @property
    def keys(self) -> list[ResultKey]:
        """Of its results: one for each case, and then the entry's."""
        cases = (self.key._replace(name=recipe.name) for recipe in self.recipes if recipe.case)
        return [*cases, self.key]


def choose_trials(recipes: Sequence[FixtureSpec], choice: TargetChoice) -> list[Trial]:
    """Raises a UsageError for a choice that finds nothing, and for a missing extra."""
    if choice.skips_all:
        if choice.is_alone:
            raise UsageError("--no-targets does not go with --target or --model. Leave one out.")
        return []
    entries: dict[str, list[FixtureSpec]] = defaultdict(list)
    for recipe in recipes:
        entries[recipe.entry].append(recipe)
    trials = [Trial(target, cases) for cases in entries.values() for target in cases[0].targets]
    if choice.patterns:
        trials = _matching(trials, choice.patterns)
    if choice.model:
        if len(entries) != 1:
            raise UsageError(f"--model is for one entry. Name it; there are {listed(entries)}.")
        trials = [_with_file(choice.model, trials if choice.patterns else [], recipes)]
    for trial in trials:
        _refuse_missing_extra(trial.target)
    return trials


def keys_in_order(recipes: Sequence[FixtureSpec], trials: Sequence[Trial]) -> list[ResultKey]:
    """Of the recipes' results and the targets', with each entry's together."""
    by_entry: dict[str, list[ResultKey]] = defaultdict(list)
    for recipe in recipes:
        by_entry[recipe.entry].append(ResultKey(recipe.name))
    for trial in trials:
        by_entry[trial.key.name] += trial.keys
    return [key for keys in by_entry.values() for key in keys]


def _matching(trials: Sequence[Trial], patterns: Sequence[str]) -> list[Trial]:
    names, chosen = dict.fromkeys(trial.target.name for trial in trials), []
    for pattern in patterns:
        if not (found := [pattern] if pattern in names else fnmatch.filter(names, pattern)):
            known = f"The targets: {listed(names)}." if names else "List some under `targets`."
            raise UsageError(
                f"'{pattern}' matches no target.{did_you_mean(pattern, names)} {known}"
            )
        chosen += found
    return [trial for trial in trials if trial.target.name in chosen]


def _with_file(path: Path, chosen: Sequence[Trial], recipes: Sequence[FixtureSpec]) -> Trial:
    if not Path(f"{path}.index").exists():  # A checkpoint goes by its prefix.
        refuse_missing(path, UsageError)
    if len(chosen) > 1:
        names = listed(trial.target.name for trial in chosen)
        raise UsageError(f"--model takes the place of one target's file, and there are {names}.")
    file = FileRef(path.absolute(), shown(path))
    target = replace(chosen[0].target, model=file) if chosen else TargetSpec(file.label, file)
    return Trial(target, recipes)


def _refuse_missing_extra(target: TargetSpec) -> None:
    try:
        refuse_missing_extra(target)
    except MissingExtraError as error:
        if not target.place():
            raise
        raise MissingExtraError(
            f"{target.place()}: target '{target.name}': {error} Or pass --no-targets."
        ) from error
