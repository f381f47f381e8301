"""A manifest's recipes, with one for each case of an entry or a `suite`."""

from pathlib import Path

from persistor.manifest.cases import cases_of
from persistor.manifest.loading import load_manifest
from persistor.manifest.recipe import Recipe, SuiteSelection


def load_recipes(manifest: Path) -> list[Recipe]:
    recipes = [case for entry in load_manifest(manifest) for case in cases_of(entry)]
    if not any(isinstance(recipe.model, SuiteSelection) for recipe in recipes):
        return recipes
    from persistor.suite.recipes import with_suites_expanded  # The catalogue is slow to import.

    return with_suites_expanded(recipes)
