"""The earlier calls, until their users have moved to `Manifest` and `FixtureSpec`."""

from dataclasses import replace

from persistor.manifest.entries import SuiteEntry
from persistor.manifest.input_rules import _read_preprocess, read_input_rule
from persistor.manifest.loading import FailedEntry, Manifest, read_manifest
from persistor.manifest.spec import FileRef, FixtureSpec


def as_recipes(manifest):
    def one(member):
        if isinstance(member, SuiteEntry):
            return FixtureSpec(member.name, member, manifest=member.manifest, line=member.line)
        if not isinstance(member, FailedEntry):
            return member
        file = FileRef(None, member.place.rpartition(":")[0])
        spec = FixtureSpec(member.name, file, manifest=file, line=member.line)
        return replace(spec, fault=str(member.error), targets=member.targets)

    return list(map(one, manifest.members))


def load_manifest(path):
    return as_recipes(read_manifest(path))


def cases_of(entry):
    return [entry]


def entries_by_case(recipes):
    return {recipe.name: recipe.entry for recipe in recipes if recipe.case}


def select(recipes, patterns, others=()):
    failed = [r.name for r in recipes if r.fault]
    patterns = [next((n for n in failed if p.startswith(f"{n}/")), p) for p in patterns]
    return list(Manifest(recipes).select(patterns, others).members)


def describe_recipe(recipe):
    return recipe.describe()


def describe_steps(steps):
    return steps.describe()


def plain_value(node):
    return node.value()


def old_read_preprocess(node, what):
    return _read_preprocess(replace(node, key_node=replace(node, content="preprocess")))


def read_input(node, name, base):
    return read_input_rule(replace(node, key_node=replace(node, content=name)))
