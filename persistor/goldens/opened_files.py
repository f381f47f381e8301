"""Finds out which of the user's files a builder or custom object reads, by watching it run.

Python's audit events report what Python code opens, imports and lists. Native code raises no such
events, so the entry points of TensorFlow, h5py and a few other libraries are wrapped. A file that
the code writes before it reads it is a product of the code, and is not recorded.
"""

import contextlib
import functools
import glob
import importlib
import os
import re
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np

from persistor.files import Stamp, file_stamp
from persistor.graphdef.effects import READERS
from persistor.graphdef.tensorflow import tf
from persistor.user_code import is_library_file
from persistor.workers.tasks import RestartWorker

_SYSTEM_FOLDERS = tuple(
    map(Path, ("/proc", "/sys", "/dev", "/etc", "/usr", "/run", sys.prefix, sys.base_prefix))
)
# These modules read the folders on `sys.path`, which include the builder's own.
_PACKAGE_SCANNERS = ("importlib.metadata", "importlib_metadata", "pkg_resources", "pkgutil")
# These modules list a folder only to find a module or a checkpoint, whose files are then noted.
_OWN_LISTERS = (
    *("importlib._bootstrap", "_frozen_importlib", *_PACKAGE_SCANNERS),
    *("tensorflow.python.checkpoint", "tensorflow.python.training.saver"),
)
# A call that comes through these modules still counts as made by the user's code.
_GO_BETWEENS = (__name__, "pathlib", "tensorflow.python.autograph", "tensorflow.python.lib.io")
_FILE_OPS = {*READERS, "WriteFile", "SaveV2", "MergeV2Checkpoints"}
_MOST_STRINGS, _LONGEST_PATH = 10_000, 1024
_NOT_IN_A_PATH = re.compile("[\0\ud800-\udc7f\udd00-\udfff]")
# The parts of a command's argument that may be paths: quoted texts, and words between punctuation.
_COMMAND_PARTS = (r"""(?<=['"])[^'"]+(?=['"])""", r"""[^\s;&|<>()=,'"`]+""")


class OpenedFiles:
    """Records the files that one model's code reads, in any number of `watching` blocks."""

    def __init__(self, project: Path) -> None:
        self._project = project
        self._products: set[Path] = set()
        # Both dicts map a file to its stamp at the moment when the code first used the file.
        self._read: dict[Path, Stamp | None] = {}
        self._named: dict[Path, Stamp | None] = {}
        self._probed_folders: set[Path] = set()
        self._made_folders: set[Path] = set()
        self.folders: set[Path] = set()
        """The folders that the code listed."""
        self.patterns: set[Path] = set()
        """The globs that the code searched for, with `*` and `**` as their only wildcards."""
        self._process = os.getpid()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        watcher = _watcher()
        watcher.wrap_loaded_modules()
        watcher.current = self
        try:
            yield
        finally:
            watcher.current = None
            watcher.forked_reads.seek(0)
            for path in watcher.forked_reads.readall().split(b"\0"):
                self.note_read(path)
            watcher.forked_reads.truncate(0)

    def files(self) -> dict[Path, Stamp | None]:
        """Maps each file that was read to its size and time stamp then, or to None if missing."""
        files: dict[Path, Stamp | None] = {
            path: stamp
            for path, stamp in self._named.items()
            if stamp and not self._is_product(path)
        }
        for path, stamp in self._read.items():
            # If the code wrote the file after reading it, the next run will read the new content.
            files[path] = file_stamp(path) if stamp is None or path in self._products else stamp
        for index in [path for path in files if path.suffix == ".index"]:
            for shard in index.parent.glob(f"{glob.escape(index.stem)}.data-*"):
                files.setdefault(shard, file_stamp(shard))
        files = {path: stamp for path, stamp in files.items() if not path.is_dir()}
        # A folder needs no record if the code makes it, or if another record shows that it exists.
        used = (
            *files,
            *self._products,
            *self.folders,
            *self.patterns,
            *self._made_folders,
            self._project,
        )
        folders = self._probed_folders - {above for path in used for above in (path, *path.parents)}
        return files | {f: file_stamp(f) for f in folders if f.parent not in self.folders}

    def note_probed(self, value: object) -> None:
        self.note_read(value)
        paths = filter(self._is_in_project, self._users_paths(value))
        self._probed_folders.update(filter(Path.is_dir, paths))

    def note_read(self, value: object) -> None:
        for path in self._users_paths(value):
            is_new = path not in self._read and not self._is_product(path)
            # Libraries look for optional files of their own all over the machine.
            if is_new and (path.is_file() or (self._is_in_project(path) and not path.exists())):
                self._read[path] = file_stamp(path)
                if os.getpid() != self._process:
                    _watcher().forked_reads.write(bytes(path) + b"\0")
                importing = (frame for frame in _frames() if frame.f_code.co_name == "<module>")
                _watcher().importers.update(map(_module_of, importing))

    def note_written(self, value: object) -> None:
        self._products.update(self._users_paths(value))

    def note_made_folder(self, value: object) -> None:
        self._made_folders.update(self._users_paths(value))

    def note_listed(self, value: object) -> None:
        if not _is_called_by(_OWN_LISTERS):
            self.folders.update(filter(self._may_hold_data, self._users_paths(value)))

    def note_scanned(self, value: object) -> None:
        """Notes a listed folder, unless `note_pattern` has noted the glob that is listing it."""
        is_glob = any(
            _module_of(f) == "glob" or f.f_code.co_name == "_select_from" for f in _frames()
        )
        # When a recorded glob is hashed, its `**` follows no links.
        self.note_listed([p for p in self._users_paths(value) if not is_glob or p.resolve() != p])

    def note_named(self, value: object) -> None:
        """Records the strings in `value` that native code may use as paths or checkpoint prefixes.

        Native code may read or write such a file, so it counts as read only if it stays unchanged.
        """
        for text in _strings(value):
            for path in self._users_paths([text, f"{text}.index"]):
                if path not in self._named and path not in self._products and not path.is_dir():
                    self._named[path] = file_stamp(path)

    def note_pattern(self, value: object, folder: object = None) -> None:
        """Notes the globs in `value`, which are relative to `folder` or the working directory."""
        for text in _strings(value):
            for pattern in self._users_paths(Path(*_strings(folder), _with_only_stars(text))):
                start = next(path for path in (pattern, *pattern.parents) if "*" not in str(path))
                if start == pattern:
                    self.note_probed(pattern)
                elif pattern == start / "*":
                    self.note_listed(start)
                elif self._may_hold_data(start) and not _is_called_by(_OWN_LISTERS):
                    self.patterns.add(pattern / "*" if pattern.name == "**" else pattern)

    def _may_hold_data(self, folder: Path) -> bool:
        may_appear = self._is_in_project(folder) and not folder.exists()
        return (folder.is_dir() or may_appear) and folder not in self._products

    def _is_product(self, path: Path) -> bool:
        is_changed = path in self._named and self._named[path] != file_stamp(path)
        return is_changed or path in self._products

    def _users_paths(self, value: object) -> list[Path]:
        return list(filter(self._is_users, map(_absolute, _strings(value))))

    def _is_users(self, path: Path) -> bool:
        if is_library_file(f"{path}{os.sep}") or "__pycache__" in path.parts:
            return False
        if any(parent in _watcher().temporary for parent in (path, *path.parents)):
            return False
        home = Path.home()
        caches = [p for p in (path, *path.parents) if p.parent == home and p.name.startswith(".")]
        system = [folder for folder in (*_SYSTEM_FOLDERS, *caches) if path.is_relative_to(folder)]
        # A project may lie in a system folder, and a virtual environment may lie in a project.
        return all(self._is_in_project(path) and self._project.is_relative_to(f) for f in system)

    def _is_in_project(self, path: Path) -> bool:
        return path.is_relative_to(self._project)


def restart_if_reads_are_cached() -> None:
    """Asks for a new worker if a module that is still loaded has read a user's file on import.

    The next entry would use that module's data without opening the file, so its record would
    not list the file.
    """
    if (_watcher().importers - {"__main__", "__mp_main__"}) & sys.modules.keys():
        raise RestartWorker


def _absolute(text: str) -> Path:
    """Returns a path without `..`. Links are kept, unless a `..` after them depends on them."""
    path = Path(text.removeprefix("file://")).absolute()
    if last := next((above for above in (path, *path.parents) if above.name == ".."), None):
        return Path(os.path.realpath(last), path.relative_to(last))
    return path


def _with_only_stars(pattern: str) -> str:
    """Widens a glob's `?` and `[0-9]` to `*`. An escaped character, such as `[[]`, is unescaped."""
    parts = re.sub(r"\[([^!?/])\]", r"\1", pattern).split("/")
    return "/".join(p if p == "**" else re.sub(r"([*?]|\[[^\]]+\])+", "*", p) for p in parts)


def _strings(value: object) -> list[str]:
    """Returns the strings in `value` that could be paths, also from lists, dicts and tensors."""
    if isinstance(value, tf.Tensor):
        is_text = value.dtype == tf.string and not tf.is_symbolic_tensor(value)
        return _strings(value.numpy()) if is_text else []
    if isinstance(value, np.ndarray):
        return _strings(value.ravel()[:_MOST_STRINGS].tolist()) if value.dtype.kind in "OSU" else []
    if isinstance(value, dict):
        return _strings(list(value.values()))
    if isinstance(value, list | tuple):
        has_numbers = bool(value) and isinstance(value[0], float)
        return [] if has_numbers else [s for item in value[:_MOST_STRINGS] for s in _strings(item)]
    if not isinstance(value, str | bytes | os.PathLike):
        return []
    text = os.fsdecode(value)
    return [text] if 0 < len(text) < _LONGEST_PATH and not _NOT_IN_A_PATH.search(text) else []


Arguments = Sequence[Any]
Note = Callable[[OpenedFiles, Arguments], None]


def _reads(files: OpenedFiles, arguments: Arguments) -> None:
    files.note_read(arguments[:1])


def _names(files: OpenedFiles, arguments: Arguments) -> None:
    files.note_named(arguments)


def _names_first(files: OpenedFiles, arguments: Arguments) -> None:
    files.note_named(arguments[:1])


def _lists(files: OpenedFiles, arguments: Arguments) -> None:
    files.note_scanned(arguments[0] or ".")


def _runs_op(files: OpenedFiles, arguments: Arguments) -> None:
    if arguments[1] in _FILE_OPS:
        files.note_named(arguments[3:])
        files.note_pattern(list(filter(glob.has_magic, _strings(arguments[3:4]))))


def _matches(files: OpenedFiles, arguments: Arguments) -> None:
    files.note_pattern(arguments)


def _opens_hdf5(files: OpenedFiles, arguments: Arguments) -> None:
    modes = set(_strings(arguments[2:]))
    if modes.isdisjoint(("w", "w-", "x")):
        files.note_read(arguments[1:2])
    if not modes.isdisjoint(("w", "w-", "x", "a", "r+")):  # HDF5 then always touches the file.
        files.note_written(arguments[1:2])


def _probes(files: OpenedFiles, arguments: Arguments) -> None:
    """Notes a path whose existence the user's code tests, since the model may depend on that."""
    callers = (frame for frame in _frames() if not _module_of(frame).startswith(_GO_BETWEENS))
    if _is_users_frame(next(callers)):
        files.note_probed(arguments[:1])


def _starts_program(files: OpenedFiles, command: object, folder: object = None) -> None:
    """Notes the files that a command names, also in a shell script, as seen from `folder`."""
    texts = _strings(command)
    texts += [part for text in texts for form in _COMMAND_PARTS for part in re.findall(form, text)]
    base = Path(*_strings(folder))
    for text in map(os.path.expanduser, texts):
        with contextlib.suppress(OSError):  # A whole script may be too long for a path.
            files.note_named(base / text)
            is_glob = glob.has_magic(text) and text.strip("*")
            if is_glob and (matches := glob.glob(text, root_dir=base)):  # noqa: PTH207
                files.note_named([base / match for match in matches])
                files.note_pattern(text, base)


_FILE_IO = "tensorflow.python.lib.io._pywrap_file_io"
# What to note before each function runs, by its module and its name in that module.
_WRAPPED: dict[str, dict[str, Note]] = {
    "os.path": dict.fromkeys(("exists", "lexists", "isfile", "isdir", "getsize"), _probes),
    "pathlib": {
        **dict.fromkeys(("Path.exists", "Path.is_file", "Path.is_dir"), _probes),
        "Path.glob": lambda files, arguments: files.note_pattern(arguments[1], arguments[0]),
        "Path.rglob": lambda files, given: files.note_pattern(f"**/{given[1]}", given[0]),
    },
    "glob": {"iglob": lambda files, arguments: files.note_pattern(arguments[0], arguments[1:])},
    "multiprocessing.reduction": {"ForkingPickler.dumps": _names_first},
    _FILE_IO: {
        "BufferedInputStream": _reads,
        "CopyFile": _names,
        "FileExists": _probes,
        "GetChildren": _lists,
        "GetMatchingFiles": _matches,
        "IsDirectory": _probes,
        "WritableFile": lambda files, arguments: files.note_written(arguments[:1]),
    },
    "tensorflow.python.training.py_checkpoint_reader": {"CheckpointReader.__init__": _names},
    # A path reaches an op in one of four ways: eagerly, as the argument of a tf.function, as a
    # constant in a graph, or fed to a Session.
    "tensorflow.python.pywrap_tfe": {
        "TFE_Py_FastPathExecute": _runs_op,
        "TFE_Py_Execute": lambda files, arguments: files.note_named(arguments[3]),
    },
    "tensorflow.python.framework.tensor_util": {"make_tensor_proto": _names_first},
    "tensorflow.python.client.pywrap_tf_session": {"TF_SessionRun_wrapper": _names},
    "tensorflow.python.lib.io._pywrap_record_io": {"RecordIterator": _reads},
    "tensorflow.lite.python.interpreter": {"Interpreter.__init__": _names},
    "ai_edge_litert.interpreter": {"Interpreter.__init__": _names},
    "h5py": {"File.__init__": _opens_hdf5},
    "cv2": {"imread": _reads},
    "onnxruntime": {"InferenceSession.__init__": _names},
    "safetensors": {"safe_open": _reads},
}


class _Watcher:
    """Reports file accesses to `current`. There is one watcher, since audit hooks are permanent."""

    def __init__(self) -> None:
        self.current: OpenedFiles | None = None
        self.temporary: set[Path] = set()
        """The temporary files and folders that watched code made, also for earlier entries."""
        self.importers: set[str] = set()
        """The modules that read one of the user's files as they were imported."""
        self.forked_reads = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        """A forked process, such as a worker of a `Pool`, appends the paths that it reads here."""
        self._thread = threading.local()
        self._unwrapped = set(_WRAPPED)
        sys.addaudithook(self._audit)

    def wrap_loaded_modules(self) -> None:
        for module in self._unwrapped & sys.modules.keys():
            self._wrap_module(module)

    def _audit(self, event: str, arguments: Arguments) -> None:
        if self.current is None:
            return
        if event == "import" and arguments[0] in self._unwrapped:
            self._wrap_module(arguments[0])
        elif event in ("tempfile.mkstemp", "tempfile.mkdtemp"):
            self.temporary.update(map(Path, _strings(arguments)))
        elif event in _AUDITED:
            self._note(_AUDITED[event], arguments)

    def _wrap_module(self, name: str) -> None:
        self._unwrapped.discard(name)
        # The user's own import reports a missing module. Some versions lack a function.
        with contextlib.suppress(ImportError, AttributeError):
            module = importlib.import_module(name)
            for path, note in _WRAPPED[name].items():
                *classes, function = path.split(".")
                owner = functools.reduce(getattr, classes, module)
                setattr(owner, function, self._wrapped(getattr(owner, function), note))

    def _wrapped(self, function: Callable[..., object], note: Note) -> Callable[..., object]:
        @functools.wraps(function, updated=())
        def wrapper(*arguments: object, **options: object) -> object:
            self._note(note, (*arguments, *options.values()))
            return function(*arguments, **options)

        vars(wrapper)["autograph_info__"] = None  # This stops AutoGraph from converting it.
        return wrapper

    def _note(self, note: Note, arguments: Arguments) -> None:
        # Noting a file causes events of its own.
        if self.current is not None and not getattr(self._thread, "is_noting", False):
            self._thread.is_noting = True
            try:
                with contextlib.suppress(OSError):  # For example, a string is too long for a path.
                    note(self.current, arguments)
            finally:
                self._thread.is_noting = False


@functools.cache
def _watcher() -> _Watcher:
    return _Watcher()


def _opens(files: OpenedFiles, arguments: Arguments) -> None:
    path, mode, flags = arguments
    if flags & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL):
        files.note_written(path)
    elif mode is None:  # This is `os.open`, whose path may be relative to another folder.
        files.note_named(path)
    elif not _is_called_by(_PACKAGE_SCANNERS):
        files.note_read(path)


def _executes(files: OpenedFiles, arguments: Arguments) -> None:
    """Notes an imported module's source file, since Python may open only its cached bytecode."""
    source = getattr(arguments[0], "co_filename", "")
    # A library may pass `compile` a bare file name, which is not relative to our folder.
    if source.endswith(".py") and Path(source).is_absolute():
        files.note_read(source)


_AUDITED: dict[str, Note] = {
    "open": _opens,
    "exec": _executes,
    "os.listdir": _lists,
    "os.scandir": _lists,
    "os.mkdir": lambda files, arguments: files.note_made_folder(arguments[0]),
    "os.rename": lambda files, arguments: files.note_written(arguments[1]),
    "sqlite3.connect": _names,
    "subprocess.Popen": lambda files, arguments: _starts_program(files, *arguments[1:3]),
    "os.system": lambda files, arguments: _starts_program(files, arguments[0]),
}


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame:
        yield frame
        frame = frame.f_back


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_users_frame(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    return not (file.startswith("<") or is_library_file(file))


def _is_called_by(modules: Iterable[str]) -> bool:
    """Returns whether one of `modules` is on the call stack, called from the user's own code."""
    for frame in _frames():
        if _module_of(frame).startswith(tuple(modules)):
            return True
        if _is_users_frame(frame):
            return False
    return False
