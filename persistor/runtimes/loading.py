"""From what a user types after --runtime to something that can be called."""

import ast
import importlib.util
import pkgutil
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from persistor.errors import UsageError, describe, did_you_mean, listed, missing_extra
from persistor.files import refuse_missing, shown
from persistor.runtimes import built_in, shipped
from persistor.runtimes.command.words import PREFIX, Command, parse_command
from persistor.runtimes.protocol import Runtime
from persistor.user_code import load_object

if TYPE_CHECKING:
    from persistor.runtimes.backend import Backend
    from persistor.runtimes.shipped.program import Program

TENSORFLOW = "tensorflow"
_ENTRY_POINTS = "persistor.runtimes"
_BUILT_IN = tuple(module.name for module in pkgutil.iter_modules(built_in.__path__))
_SHIPPED = tuple(module.name for module in pkgutil.iter_modules(shipped.__path__) if module.ispkg)
_COMMAND_IN_LIST = re.compile(rf"(?:^|,)\s*(?={PREFIX})")
# For a built-in runtime that needs an extra: its name, and the modules that it installs.
_EXTRAS = {
    "onnxruntime": ("onnx", ("onnxruntime", "onnx", "tf2onnx")),
    "openvino": ("openvino", ("openvino",)),
    "litert": ("litert", ("ai_edge_litert",)),
    "opencv": ("opencv", ("cv2",)),
}


@dataclass(frozen=True)
class RuntimeSpec:
    """Where a runtime is. It can be sent to a worker, and none of its code has run yet."""

    name: str
    attribute: str
    """A name in `file`, or else `module:name`."""
    file: Path | None = None
    command: Command | None = None

    @property
    def is_built_in(self) -> bool:
        return self.name in _BUILT_IN


def find_runtimes(arguments: Iterable[str]) -> list[RuntimeSpec]:
    """Each argument is one runtime, or several with commas between them."""
    return [find_runtime(name) for name in _names(arguments)]


def fetch_runtimes(arguments: Iterable[str]) -> None:
    """Installs the dependencies of the shipped commands among them."""
    for name in _names(arguments):
        if name in _SHIPPED:
            shipped_program(name).require(fetch=True)


def shipped_program(name: str) -> "Program":
    return pkgutil.resolve_name(f"{shipped.__name__}.{name}:PROGRAM")


def _names(arguments: Iterable[str]) -> list[str]:
    """A command takes the rest of its argument, commas and all."""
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


def find_runtime(name: str) -> RuntimeSpec:
    """Raises a UsageError for a runtime that cannot be there, without running any of its code."""
    if name.startswith(PREFIX):
        return RuntimeSpec(name, "", command=parse_command(name))
    if name in _SHIPPED:
        shipped_program(name).require()
    if name in _BUILT_IN:
        extra, modules = _EXTRAS.get(name, ("", ()))
        for module in modules:
            if importlib.util.find_spec(module) is None:
                raise missing_extra(module, extra)
        return RuntimeSpec(name, f"{built_in.__name__}.{name}:BACKEND")
    file, _, attribute = name.rpartition(":")
    if file.endswith(".py"):
        path = Path(file).expanduser().absolute()
        _refuse_undefined(path, attribute)
        return RuntimeSpec(name, attribute, path)
    from importlib import metadata  # Slow to import, and needed only here.

    installed = {point.name: point for point in metadata.entry_points(group=_ENTRY_POINTS)}
    if name in installed:
        return RuntimeSpec(name, f"{installed[name].module}:{installed[name].attr or ''}")
    known = [*_BUILT_IN, *sorted(installed)]
    hint = did_you_mean({"onnx": "onnxruntime", "tflite": "litert"}.get(name, name), known)
    raise UsageError(
        f"there is no runtime '{name}'.{hint} The runtimes are {listed(known, 20)}; "
        "name one of your own as file.py:function or 'cmd:COMMAND'."
    )


def load_runtime(spec: RuntimeSpec) -> "Runtime | Backend":
    if spec.command:
        from persistor.runtimes.command.backend import CommandBackend  # It loads TensorFlow.

        return CommandBackend(spec.command)
    if spec.file:
        return as_runtime(load_object(spec.file, spec.attribute), spec.name)
    try:
        found = pkgutil.resolve_name(spec.attribute)
    except (ImportError, AttributeError) as error:
        raise UsageError(f"runtime '{spec.name}' does not load: {describe(error)}") from error
    return found if spec.is_built_in else as_runtime(found, spec.name)


def as_runtime(given: object, name: str) -> Runtime:
    """A function as it is, an object's `run`, and the same of a class's new instance."""
    made = given() if isinstance(given, type) else given
    runtime = getattr(made, "run", made)
    if not callable(runtime):
        raise UsageError(
            f"runtime '{name}' is a {type(made).__name__}. It must be a function "
            "(graph, inputs, outputs), or a class or object with such a method `run`."
        )
    return runtime


def _refuse_undefined(file: Path, name: str) -> None:
    refuse_missing(file, UsageError)
    try:
        tree = ast.parse(file.read_bytes())
    except SyntaxError as error:
        raise UsageError(f"{shown(file)}:{error.lineno or 1}: {error.msg}.") from error
    except (OSError, ValueError) as error:
        raise UsageError(f"{shown(file)} cannot be read: {describe(error)}") from error
    names = {word for node in ast.walk(tree) if (word := _word(node))}
    # With one of these, only running the file tells what it defines.
    if name not in names and names.isdisjoint({"*", "globals", "__getattr__"}):
        top = filter(None, map(_word, tree.body))
        hint = did_you_mean(name, names) or f" Its functions and classes: {listed(top)}."
        raise UsageError(f"{shown(file)} defines no '{name}'.{hint}")


def _word(node: ast.AST) -> str | None:
    return next(filter(None, (getattr(node, key, None) for key in ("asname", "name", "id"))), None)
