"""Finds a runtime by the name that a user gives, or by the format of a model file."""

import ast
import importlib.util
import os
import pkgutil
import re
import shlex
import shutil
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, cast

from persistor.errors import ModelError, UsageError, describe, did_you_mean, listed, missing_extra
from persistor.files import check_exists, check_has_content, shown
from persistor.processes import Command
from persistor.runtimes.protocol import SignatureError, StartError
from persistor.runtimes.redaction import PREFIX, Redactor, digest, runtime_name
from persistor.urls import public_text
from persistor.user_code import forget_user_code, load_object

if TYPE_CHECKING:
    from persistor.runtimes.interface import Backend
    from persistor.runtimes.programs import Program


@dataclass(frozen=True)
class _BuiltIn:
    """What is known about a built-in runtime before its module is imported."""

    extra: str = ""
    modules: tuple[str, ...] = ()
    """The Python modules that must be installed to run a model file on this runtime."""
    converter: tuple[str, ...] = ()
    """The additional Python modules that must be installed to convert a graph for this runtime."""
    endings: tuple[str, ...] = ()
    start: bytes = b""
    """A regular expression that matches the first bytes of this runtime's model files."""
    is_program: bool = False
    """Whether `--fetch` must install the runtime. If so, the runtime's module defines `PROGRAM`."""


TENSORFLOW = "tensorflow"
# Each name is also a module of this package, which defines `BACKEND`.
_BUILT_IN = {
    TENSORFLOW: _BuiltIn(),
    "xla": _BuiltIn(),
    "onnxruntime": _BuiltIn(
        "onnx", ("onnxruntime",), ("onnx", "tf2onnx"), (".onnx", ".ort"), rb"....ORTM"
    ),
    "openvino": _BuiltIn("openvino", ("openvino",), endings=(".xml",), start=rb"<\?xml"),
    "litert": _BuiltIn("litert", ("ai_edge_litert",), endings=(".tflite",), start=rb"....TFL3"),
    "opencv": _BuiltIn("opencv", ("cv2",)),
    "tfjs": _BuiltIn(endings=(".json",), is_program=True),
    "dl4j": _BuiltIn(is_program=True),
}
_UNSUPPORTED_ENDINGS = (
    *(".pt", ".pth", ".pt2", ".pte", ".safetensors", ".gguf", ".mlmodel", ".mlpackage"),
    *(".caffemodel", ".engine", ".plan", ".mnn", ".pkl"),
)
_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*\"""", re.DOTALL)
_SHELL_SYNTAX = re.compile(r"^\s*\w+=|&&|(?<!\S)(?:\d?[<>]+|\|+|&)|;(?!\S)")
_ENTRY_POINTS = "persistor.runtimes"
_COMMAND_IN_LIST = re.compile(rf"(?:^|,)\s*(?={PREFIX})")


@dataclass(frozen=True)
class RuntimeSpec:
    """Tells a worker how to load a runtime. Creating a spec runs none of the runtime's code."""

    name: str
    """The runtime's name in reports. It contains no secret and no absolute path."""
    attribute: str = ""
    """The importer's function or class in `file`. For an entry point, its `module:name`."""
    file: Path | None = None
    command: Command | None = field(default=None, repr=False)
    is_target: bool = False

    @property
    def is_built_in(self) -> bool:
        return self.name in _BUILT_IN


def find_runtimes(arguments: Iterable[str]) -> list[RuntimeSpec]:
    """Finds the runtimes that `--runtime` names. One argument may list several, with commas."""
    specs = {text: find_runtime(text) for text in _split(arguments)}
    counts = Counter(spec.name for spec in specs.values())
    # Two runtimes may differ only in a part that their names leave out.
    return [
        replace(spec, name=f"{spec.name} {digest(text)}") if counts[spec.name] > 1 else spec
        for text, spec in specs.items()
    ]


def fetch_runtimes(arguments: Iterable[str]) -> None:
    """Installs `tfjs` and `dl4j` into the cache, if the `--runtime` arguments list them."""
    for name in _split(arguments):
        if name in _BUILT_IN and _BUILT_IN[name].is_program:
            shipped_program(name).require(fetch=True)


def shipped_program(name: str) -> "Program":
    return cast("Program", pkgutil.resolve_name(f"{__package__}.{name}:PROGRAM"))


def find_runtime(text: str) -> RuntimeSpec:
    """Finds one runtime without running its code. Raises UsageError if it is not available."""
    if text.startswith(PREFIX):
        return RuntimeSpec(runtime_name(text), command=parse_command(text))
    if text in _BUILT_IN:
        _check_installed(text, converts=True)
        return RuntimeSpec(text)
    file, _, attribute = text.rpartition(":")
    if file.endswith(".py"):
        path = Path(file).expanduser().absolute()
        _check_file_defines(path, attribute)
        return RuntimeSpec(runtime_name(text), attribute, path)
    from importlib import metadata  # It is slow to import, and only this case needs it.

    installed = {point.name: point for point in metadata.entry_points(group=_ENTRY_POINTS)}
    if text in installed:
        return RuntimeSpec(text, f"{installed[text].module}:{installed[text].attr or ''}")
    known = [*sorted(_BUILT_IN), *sorted(installed)]
    hint = did_you_mean({"onnx": "onnxruntime", "tflite": "litert"}.get(text, text), known)
    raise UsageError(
        f"there is no runtime '{runtime_name(text)}'.{hint} The runtimes are {listed(known, 20)}; "
        "pass one of your own as file.py:function or 'cmd:COMMAND'."
    )


def target_spec(
    runtime: str | tuple[Path, str] | None, path: Path | None, directory: Path | None = None
) -> RuntimeSpec:
    """Finds the runtime of a target. Raises UsageError if it is not available.

    `runtime` is a name, a `cmd:` line that runs in `directory`, or a Python file with the name of
    a function. If it is None, the model file at `path` decides.
    """
    if isinstance(runtime, tuple):
        file, attribute = runtime
        return RuntimeSpec(f"{file.name}:{attribute}", attribute, file, is_target=True)
    name = runtime or (runtime_for_file(path) if path else TENSORFLOW)
    if name.startswith(PREFIX):
        command = parse_command(name, directory)
        return RuntimeSpec(runtime_name(name), command=command, is_target=True)
    _check_installed(name, converts=False)
    return RuntimeSpec(name, is_target=True)


def runtime_for_file(path: Path) -> str:
    """Chooses a built-in runtime by a file's first bytes, or else by the ending of its name."""
    start = b""
    if path.is_file():
        with path.open("rb") as file:
            start = file.read(8)
    known = _BUILT_IN.items()
    by_start = (name for name, r in known if r.start and re.match(r.start, start, re.DOTALL))
    by_ending = (name for name, r in known if path.suffix.lower() in r.endings)
    return next(by_start, None) or next(by_ending, TENSORFLOW)


def check_model_file(path: Path, runtime: object, signature: str | None) -> None:
    """Checks a target's model file without loading it. Raises ModelError if it cannot be used.

    `runtime` is the value of the target's key `runtime`, or None if that key is not set.
    """
    name = runtime or runtime_for_file(path)
    if name == TENSORFLOW and path.with_name(f"{path.name}.index").exists():
        return  # The path is the prefix of a checkpoint.
    check_exists(path, ModelError)
    if runtime is None and path.suffix.lower() in _UNSUPPORTED_ENDINGS:
        raise ModelError(
            f"no built-in runtime can run {path.name}. Give the target a `runtime` key in the "
            f"manifest, with your own runtime as its value: file.py:function or '{PREFIX}COMMAND'."
        )
    if path.is_file():
        check_has_content(path, ModelError)
    if runtime is None and path.suffix == ".bin" and path.with_suffix(".xml").exists():
        xml = shown(path.with_suffix(".xml"))
        raise ModelError(f"{path.name} holds only weights. Use {xml} as the target's model.")
    if signature and name not in (TENSORFLOW, "litert"):
        raise SignatureError(f"{path.name} has no signatures. Remove the target's `signature` key.")


def load_runtime(spec: RuntimeSpec) -> "Backend":
    """Imports a runtime's code. Raises StartError if a user's importer does not load."""
    # These modules load NumPy, which a command that only checks its arguments does not need.
    from persistor.runtimes.cmd import CommandBackend
    from persistor.runtimes.function import as_backend

    if spec.command:
        return CommandBackend(spec.command)
    if spec.is_built_in:
        return cast("Backend", pkgutil.resolve_name(f"{__package__}.{spec.name}:BACKEND"))
    if spec.is_target:
        forget_user_code()  # An earlier entry may have imported another file of the same name.
    try:
        file, attribute = spec.file, spec.attribute
        importer = load_object(file, attribute) if file else pkgutil.resolve_name(attribute)
    except (Exception, SystemExit) as error:
        reason = public_text(describe(error))
        raise StartError(f"runtime '{spec.name}' does not load: {reason}") from error
    return as_backend(importer, spec.name, spec.file)


def parse_command(text: str, directory: Path | None = None) -> Command:
    """Splits `cmd:COMMAND` as a shell would. Raises UsageError if the command cannot start."""
    line, directory = text.removeprefix(PREFIX), (directory or Path()).absolute()
    redactor = Redactor()
    safe_line = redactor.line(line)
    subject = f"runtime '{PREFIX}{safe_line}'"
    try:
        words = shlex.split(line)
    except ValueError as error:
        raise UsageError(f"{subject}: {str(error).lower()}. Check its quotes.") from error
    if not words:
        raise UsageError(f"{subject} names no command. Add one, as in 'cmd:node importer.js'.")
    if found := _SHELL_SYNTAX.search(_QUOTED.sub("-", line)):
        raise UsageError(
            f"{subject} has `{found[0].strip()}`, but no shell runs it. "
            f"Write it as: {PREFIX}sh -c {shlex.quote(safe_line.strip())}"
        )
    program, *arguments = (
        str(Path.home() / word[2:]) if word.startswith("~/") else word for word in words
    )
    is_path = os.sep in program or "/" in program
    if not (executable := shutil.which(directory / program if is_path else program)):
        problem = _why_not_found(directory / program, is_path)
        raise UsageError(f"{subject}: {redactor.word(words[0])} {problem}.")
    executable = str(Path(executable).absolute())
    replacements = sorted(redactor.replacements.items(), key=lambda pair: -len(pair[0]))
    return Command((executable, *arguments), directory, tuple(replacements))


def _why_not_found(file: Path, is_path: bool) -> str:
    if not file.is_file():
        return "does not exist" if is_path else "is not on the PATH. Install it, or give its path"
    if os.access(file, os.X_OK):
        return f"is not on the PATH. Write ./{file.name}"
    return "is not executable. Put its interpreter first, as in 'cmd:node importer.js'"


def _split(arguments: Iterable[str]) -> list[str]:
    """Splits `--runtime` values into runtimes at commas, but not inside a file name or command."""
    names = []
    for argument in arguments:
        others, *command = _COMMAND_IN_LIST.split(argument, maxsplit=1)
        file, _, attribute = others.rpartition(":")
        if "," not in attribute and Path(file).is_file():
            names.append(others)
        elif others or not command:
            names += [part.strip() for part in others.split(",")]
        names += command
    return list(dict.fromkeys(names))


def _check_installed(name: str, *, converts: bool) -> None:
    runtime = _BUILT_IN[name]
    if runtime.is_program:
        shipped_program(name).require()
    for module in (*runtime.modules, *(runtime.converter if converts else ())):
        if importlib.util.find_spec(module) is None:
            raise missing_extra(module, runtime.extra)


def _check_file_defines(file: Path, name: str) -> None:
    check_exists(file, UsageError)
    try:
        tree = ast.parse(file.read_bytes())
    except SyntaxError as error:
        raise UsageError(f"{shown(file)}:{error.lineno or 1}: {error.msg}.") from error
    except (OSError, ValueError) as error:
        raise UsageError(f"{shown(file)} cannot be read: {describe(error)}") from error
    names = set(filter(None, map(_identifier, ast.walk(tree))))
    # A file that uses one of these three can define names that its source does not show.
    if name not in names and names.isdisjoint({"*", "globals", "__getattr__"}):
        top = filter(None, map(_identifier, tree.body))
        hint = did_you_mean(name, names) or f" Its functions and classes: {listed(top)}."
        raise UsageError(f"{shown(file)} defines no '{name}'.{hint}")


def _identifier(node: ast.AST) -> str | None:
    return next(filter(None, (getattr(node, key, None) for key in ("asname", "name", "id"))), None)
