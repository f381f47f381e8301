"""Finds a runtime by the name that a user gives, or by the format of a model file."""

import importlib.util
import os
import pkgutil
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, cast

from persistor.errors import UsageError, describe, did_you_mean, listed, missing_extra
from persistor.runtimes import StartError
from persistor.runtimes.model_files import TENSORFLOW, runtime_for_file
from persistor.runtimes.redaction import PREFIX, SHORTEST_SECRET, digest, runtime_name
from persistor.runtimes.spec import RuntimeSpec, check_defines, parse_command
from persistor.urls import SECRETS, public_text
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
    is_program: bool = False
    """Whether `--fetch` must install the runtime. If so, the runtime's module defines `PROGRAM`."""


# Each name is also a module of this package, which defines `BACKEND`.
_BUILT_IN = {
    TENSORFLOW: _BuiltIn(),
    "xla": _BuiltIn(),
    "onnxruntime": _BuiltIn("onnx", ("onnxruntime",), ("onnx", "tf2onnx")),
    "openvino": _BuiltIn("openvino", ("openvino",)),
    "litert": _BuiltIn("litert", ("ai_edge_litert",)),
    "opencv": _BuiltIn("opencv", ("cv2",)),
    "tfjs": _BuiltIn(is_program=True),
    "dl4j": _BuiltIn(is_program=True),
}
_ENTRY_POINTS = "persistor.runtimes"
_COMMAND_IN_LIST = re.compile(rf"(?:^|,)\s*(?={PREFIX})")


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
    if is_importer_file(text):
        from persistor.runtimes.importer_file import read_importer  # It loads NumPy and PyYAML.

        spec = read_importer(Path(text).expanduser())
        _hide_values(spec)
        return spec
    file, _, attribute = text.rpartition(":")
    if file.endswith(".py"):
        path = Path(file).expanduser().absolute()
        check_defines(path, attribute)
        return RuntimeSpec(runtime_name(text), attribute, path)
    from importlib import metadata  # It is slow to import, and only this case needs it.

    installed = {point.name: point for point in metadata.entry_points(group=_ENTRY_POINTS)}
    if text in installed:
        return RuntimeSpec(text, f"{installed[text].module}:{installed[text].attr or ''}")
    known = [*sorted(_BUILT_IN), *sorted(installed)]
    hint = did_you_mean({"onnx": "onnxruntime", "tflite": "litert"}.get(text, text), known)
    raise UsageError(
        f"there is no runtime '{runtime_name(text)}'.{hint} The runtimes are {listed(known, 20)}; "
        "pass one of your own as importer.yaml, file.py:function or 'cmd:COMMAND'."
    )


def is_importer_file(text: str) -> bool:
    return text.lower().endswith((".yaml", ".yml")) and not text.startswith(PREFIX)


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


def load_runtime(spec: RuntimeSpec) -> "Backend":
    """Imports a runtime's code. Raises StartError if a user's importer does not load."""
    # These modules load NumPy, which a command that only checks its arguments does not need.
    from persistor.runtimes.cmd import CommandBackend
    from persistor.runtimes.function import as_backend, with_causes

    _hide_values(spec)
    os.environ.update(spec.environment)  # A worker has other values, or is on another machine.
    if spec.command:
        return CommandBackend(spec.command, narrowed=spec.claims.narrowed)
    if spec.is_built_in:
        return cast("Backend", pkgutil.resolve_name(f"{__package__}.{spec.name}:BACKEND"))
    if spec.is_target:
        forget_user_code()  # An earlier entry may have imported another file of the same name.
    try:
        file, attribute = spec.file, spec.attribute
        importer = load_object(file, attribute) if file else pkgutil.resolve_name(attribute)
    except (Exception, SystemExit) as error:
        reason = public_text(with_causes(describe(error), error))
        raise StartError(f"runtime '{spec.name}' does not load: {reason}") from error
    return as_backend(importer, spec.name, spec.file, spec.claims.narrowed)


def _hide_values(spec: RuntimeSpec) -> None:
    SECRETS.update(value for _, value in spec.environment if len(value) >= SHORTEST_SECRET)


def _split(arguments: Iterable[str]) -> list[str]:
    """Splits `--runtime` values into runtimes at commas, but not inside a file name or command."""
    names = []
    for argument in arguments:
        others, *command = _COMMAND_IN_LIST.split(argument, maxsplit=1)
        file, _, attribute = others.rpartition(":")
        if ("," not in attribute and Path(file).is_file()) or Path(others).is_file():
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
