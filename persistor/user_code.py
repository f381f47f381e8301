"""Loads what a user names as `file.py:name`: builders, custom objects and runtimes."""

import contextlib
import hashlib
import sys
import traceback
import types
from pathlib import Path
from typing import Any

from persistor.errors import ModelError, describe, did_you_mean
from persistor.files import refuse_missing, shown

_PREFIX = "persistor_user_"
# The folder of each loaded file, with the modules that were there before it.
_folders: dict[Path, set[str]] = {}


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


def forget_user_code() -> bool:
    """Unloads the users' files and their imports from beside them. Gives whether there were any.

    Otherwise the next entry would get a used generator, or another folder's `helpers.py`.
    """
    had_any = bool(_folders)
    while _folders:
        folder, earlier = _folders.popitem()
        added = set(sys.modules) - earlier
        own = {name for name in added if "." not in name and _comes_from(name, folder)}
        for name in added:
            if name.partition(".")[0] in own:
                del sys.modules[name]
        with contextlib.suppress(ValueError):
            sys.path.remove(str(folder))
    return had_any


def _comes_from(name: str, folder: Path) -> bool:
    spec = getattr(sys.modules[name], "__spec__", None)
    places = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
    return name.startswith(_PREFIX) or any(
        place in (str(folder / name), str(folder / f"{name}.py")) for place in places
    )


def _load_module(file: Path) -> types.ModuleType:
    refuse_missing(file, ModelError)
    file = file.resolve()
    source = file.read_bytes()
    # Keyed by content, since a warm worker may outlive an edit of the file.
    key = _PREFIX + hashlib.sha256(bytes(file) + source).hexdigest()[:16]
    if key not in sys.modules:
        if file.parent not in _folders:
            _folders[file.parent] = set(sys.modules)
            sys.path.append(str(file.parent))  # So that it can import the files beside it.
        module = sys.modules[key] = types.ModuleType(key)
        module.__file__ = str(file)
        try:
            exec(compile(source, str(file), "exec"), vars(module))
        except (Exception, SystemExit) as error:
            del sys.modules[key]
            raise ModelError(user_fault(file, error)) from error
    return sys.modules[key]
