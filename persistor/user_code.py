"""Loads what a user names as `file.py:name`: builders, custom objects and runtimes."""

import hashlib
import sys
import traceback
import types
from pathlib import Path
from typing import Any

from persistor.errors import ModelError, describe, did_you_mean
from persistor.files import refuse_missing, shown


def load_object(file: Path, name: str) -> Any:
    module = _load_module(file)
    if not hasattr(module, name):
        public = [known for known in vars(module) if not known.startswith("_")]
        raise ModelError(f"{shown(file)} defines no '{name}'.{did_you_mean(name, public)}")
    return getattr(module, name)


def user_fault(file: Path, error: BaseException) -> str:
    """An exception from a user's file, with the last line of that file that it passed."""
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if frame.filename == str(file.resolve())]
    return f"{shown(file)}{f':{lines[-1]}' if lines else ''}: {describe(error)}"


def _load_module(file: Path) -> types.ModuleType:
    refuse_missing(file, ModelError)
    file = file.resolve()
    source = file.read_bytes()
    # Keyed by content, since a warm worker may outlive an edit of the file.
    key = "persistor_user_" + hashlib.sha256(bytes(file) + source).hexdigest()[:16]
    if key not in sys.modules:
        module = sys.modules[key] = types.ModuleType(key)
        module.__file__ = str(file)
        if str(file.parent) not in sys.path:
            sys.path.append(str(file.parent))  # So that it can import the files beside it.
        try:
            exec(compile(source, str(file), "exec"), vars(module))
        except (Exception, SystemExit) as error:
            del sys.modules[key]
            raise ModelError(user_fault(file, error)) from error
    return sys.modules[key]
