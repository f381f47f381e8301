"""Loads the Python code that a user names as `file.py:name`, and unloads it again.

Such code is a builder, a custom Keras object or a runtime. One worker process runs many entries,
so each entry's modules must be gone before the next entry starts.
"""

import hashlib
import importlib.machinery
import os
import sys
import sysconfig
import traceback
import types
from pathlib import Path
from typing import Any

from persistor.errors import ModelError, describe, did_you_mean
from persistor.files import check_exists, shown

_MODULE_PREFIX = "persistor_user_"
_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}
_LIBRARY_FOLDERS = tuple(
    f"{spelling(folder)}{os.sep}"
    for folder in (Path(__file__).parent, sysconfig.get_path("stdlib"))
    for spelling in (os.fspath, os.path.realpath)
)
# The names in `sys.modules`, and `sys.path`, from before the first file was loaded.
_before_loading: list[tuple[set[str], list[str]]] = []
_LOADER: Any = importlib.machinery.SourceFileLoader
_path_stats = _LOADER.path_stats


def load_object(file: Path, name: str) -> Any:
    """Imports the Python `file`, unless it is loaded already, and returns its attribute `name`."""
    module = _load_module(file)
    if not hasattr(module, name):
        public = [known for known in vars(module) if not known.startswith("_")]
        raise ModelError(f"{shown(file)} defines no '{name}'.{did_you_mean(name, public)}")
    return getattr(module, name)


def user_fault(file: Path, error: BaseException) -> str:
    """Formats an exception from a user's Python file as `file.py:LINE: message`."""
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if frame.filename == str(file.resolve())]
    return f"{shown(file)}{f':{lines[-1]}' if lines else ''}: {describe(error)}"


def is_library_file(path: str) -> bool:
    """Whether a file belongs to Python, to an installed package or to persistor."""
    return path.startswith(_LIBRARY_FOLDERS) or not _PACKAGE_FOLDERS.isdisjoint(Path(path).parts)


def forget_user_code() -> bool:
    """Unloads the user's files, and the user's modules that they imported.

    Otherwise the next entry could get a used random generator, another folder's `helpers.py`, or
    data that a module read earlier. Returns whether any file was loaded.
    """
    if not _before_loading:
        return False
    earlier, search_path = _before_loading.pop()
    packages: dict[str, list[str]] = {}
    for name in set(sys.modules) - earlier:
        packages.setdefault(name.partition(".")[0], []).append(name)
    for package, names in packages.items():
        if package not in earlier and _can_unload(package, names):
            for name in names:
                del sys.modules[name]
    sys.path[:] = search_path
    _LOADER.path_stats = _path_stats
    return True


def _can_unload(package: str, modules: list[str]) -> bool:
    if package.startswith(_MODULE_PREFIX):
        return True
    specs = (getattr(sys.modules[name], "__spec__", None) for name in modules)
    files = [spec.origin for spec in specs if spec and spec.has_location and spec.origin]
    # Python cannot load a compiled extension a second time.
    compiled = tuple(importlib.machinery.EXTENSION_SUFFIXES)
    return bool(files) and not any(is_library_file(f) or f.endswith(compiled) for f in files)


def _library_path_stats(loader: object, path: str) -> object:
    """Makes `import` compile a user's module from its source, by hiding the file's time stamp.

    Python trusts cached bytecode even after an edit, if the size and the second are the same.
    """
    if not is_library_file(path):
        raise OSError
    return _path_stats(loader, path)


def _load_module(file: Path) -> types.ModuleType:
    check_exists(file, ModelError)
    file = file.resolve()
    source = file.read_bytes()
    # The name depends on the content, because the file may be edited while a worker lives.
    key = _MODULE_PREFIX + hashlib.sha256(bytes(file) + source).hexdigest()[:16]
    if key not in sys.modules:
        if not _before_loading:
            _before_loading.append((set(sys.modules), list(sys.path)))
            _LOADER.path_stats = _library_path_stats
        if str(file.parent) not in sys.path:
            sys.path.append(str(file.parent))  # The file may import the modules beside it.
        module = sys.modules[key] = types.ModuleType(key)
        module.__file__ = str(file)
        try:
            exec(compile(source, str(file), "exec"), vars(module))
        except (Exception, SystemExit) as error:
            del sys.modules[key]
            raise ModelError(user_fault(file, error)) from error
    return sys.modules[key]
