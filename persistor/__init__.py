"""Exact, reproducible golden test fixtures from TensorFlow models."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from persistor.api import Fixture, TensorFlowPersistor, load_fixture
    from persistor.errors import PersistorError

    BASE_DIR: str

__version__ = "0.2.0"
__all__ = ["BASE_DIR", "Fixture", "PersistorError", "TensorFlowPersistor", "load_fixture"]

# Loaded on first use: pytest imports this package for its plugin in every suite.
_HOMES = {
    "Fixture": "persistor.api",
    "PersistorError": "persistor.errors",
    "TensorFlowPersistor": "persistor.api",
    "load_fixture": "persistor.api",
}


def __getattr__(name: str) -> Any:
    if name == "BASE_DIR":
        return importlib.import_module("persistor.api").default_base_dir()
    if name not in _HOMES:
        raise AttributeError(f"module 'persistor' has no attribute '{name}'")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return list(__all__)
