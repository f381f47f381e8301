"""Rules for the package's layout that import-linter and mypy do not check."""

import ast
import graphlib
import importlib
import pkgutil
from collections import defaultdict

import persistor
from persistor.reports import sentences
from persistor.results import Cause
from tests.workspace import ROOT

MODULES = {
    ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        file.read_text(encoding="utf-8")
    )
    for file in (ROOT / "persistor").rglob("*.py")
}


def nodes(module, kind):
    return [node for node in ast.walk(MODULES[module]) if isinstance(node, kind)]


def test_no_two_classes_share_a_name():
    homes = defaultdict(list)
    for module in MODULES:
        for node in nodes(module, ast.ClassDef):
            homes[node.name.lstrip("_")].append(module)
    assert {name: modules for name, modules in homes.items() if len(modules) > 1} == {}


def test_no_module_imports_itself_through_others():
    def imported(module):
        for node in nodes(module, ast.ImportFrom):
            for alias in node.names:
                name = f"{node.module}.{alias.name}"
                yield name if name in MODULES else node.module

    # The top package only hands out the public names, when they are first used.
    imports = {module: set(imported(module)) & MODULES.keys() - {"persistor"} for module in MODULES}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(MODULES)


def test_every_cause_has_a_sentence():
    for module in pkgutil.walk_packages(persistor.__path__, "persistor."):
        if module.name not in ("persistor.__main__", "persistor.workers.preload"):
            importlib.import_module(module.name)

    def leaves(kind):
        return [leaf for child in kind.__subclasses__() for leaf in leaves(child) or [child]]

    own = [kind for kind in leaves(Cause) if kind.__module__.startswith("persistor.")]
    fallback = sentences._sentence.dispatch(Cause)
    assert len(own) > 50
    assert [kind for kind in own if sentences._sentence.dispatch(kind) is fallback] == []
