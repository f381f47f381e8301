"""Reads an entry's `targets`."""

import shlex
from collections.abc import Mapping
from pathlib import Path

from persistor.compare.tolerance import NO_OVERRIDE, Tolerance, ToleranceOverride
from persistor.errors import did_you_mean
from persistor.manifest import values
from persistor.manifest.document import Node
from persistor.manifest.outputs import output_pairs, read_tolerance, refuse_repeats
from persistor.manifest.recipe import COMMAND_PREFIX, LAYOUTS, TARGET_RUNTIMES, CodeRef, Target
from persistor.manifest.values import Fields, choice, pairs, text
from persistor.tensors import find_name, plain_name

_KEYS = ("model", "names", "tolerance", "outputs", "layout", "runtime", "signature")
_FORMAT_NAMES = {"onnx": "onnxruntime", "tflite": "litert"}


def read_targets(
    node: Node, tolerance: Tolerance, outputs: Mapping[str, ToleranceOverride], base: Path
) -> tuple[Target, ...]:
    """`tolerance` and `outputs` are the entry's."""
    if not isinstance(node.content, dict):
        raise node.fault("targets must give each a name, as in `int8: {model: int8.tflite}`.")
    by_output = {plain_name(name): override.over(tolerance) for name, override in outputs.items()}
    return tuple(
        _read_target(key, value, tolerance, by_output, base) for key, value in node.content.values()
    )


def read_runtime(node: Node, base: Path) -> CodeRef | str:
    spelt = text(node, "runtime")
    if spelt.startswith(COMMAND_PREFIX):
        _refuse_unusable_command(node, spelt.removeprefix(COMMAND_PREFIX))
        return spelt
    if spelt in TARGET_RUNTIMES:
        return spelt
    if ".py" in spelt:
        return values.code_ref(node, "runtime", base)
    hint = did_you_mean(_FORMAT_NAMES.get(spelt, spelt), TARGET_RUNTIMES)
    raise node.fault(
        f"runtime is '{spelt}'.{hint} For a target it can be {', '.join(TARGET_RUNTIMES)}, "
        f"file.py:function or '{COMMAND_PREFIX}COMMAND'."
    )


def _read_target(
    key: Node, node: Node, inherited: Tolerance, by_output: Mapping[str, Tolerance], base: Path
) -> Target:
    name = text(key, "a target's name")
    if name in _KEYS and not _has_a_model(node):
        raise key.fault(f"`{name}` belongs under a target's name, as in `int8: {{{name}: ...}}`.")
    if isinstance(node.content, str):  # The file alone.
        node = Node(key.file, key.line, {"model": (key, node)})
    fields = Fields(node, f"target '{name}'", _KEYS)
    runtime = fields.get("runtime", lambda value, _: read_runtime(value, base))
    if "model" not in fields and runtime in (None, *TARGET_RUNTIMES):
        raise key.fault(f"target '{name}' has no `model`. Name the converted file.")
    if runtime is not None and runtime not in ("litert", "tensorflow"):
        fields.refuse(["signature"], "is for a SavedModel or a .tflite file")
    own = fields.get("tolerance", lambda n, what: read_tolerance(n, what, inherited)) or NO_OVERRIDE
    outputs = fields.get("outputs", output_pairs) or {}
    names = fields.get("names", pairs) or {}
    refuse_repeats([golden for golden, _ in names.values()])

    def override(output: str, value: Node) -> ToleranceOverride:
        of_entry = by_output.get(find_name(output, by_output) or "", inherited)
        return read_tolerance(value, f"output '{output}'", own.over(of_entry))

    return Target(
        name,
        fields.get("model", lambda file, what: values.file_ref(file, what, base)),
        runtime,
        {golden: text(value, f"the name for '{golden}'") for golden, (_, value) in names.items()},
        own,
        {output: override(output, value) for output, (_, value) in outputs.items()} or None,
        fields.get("layout", _layout),
        fields.get("signature", text),
        base,
        {(): _place(key), **_places(node)},
    )


def _has_a_model(node: Node) -> bool:
    return isinstance(node.content, dict) and bool({"model", "runtime"} & node.content.keys())


def _layout(node: Node, what: str) -> dict[str, str] | str:
    read = choice(LAYOUTS)
    if isinstance(node.content, dict):
        return {name: read(value, what) for name, (_, value) in node.content.items()}
    return read(node, what)


def _refuse_unusable_command(node: Node, command: str) -> None:
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise node.fault(f"runtime's command cannot be split into words: {error}.") from error
    if not words:
        raise node.fault(f"runtime has no command. Write one after `{COMMAND_PREFIX}`.")


def _places(target: Node) -> dict[tuple[str, ...], str]:
    places: dict[tuple[str, ...], str] = {}
    for key, (key_node, value) in target.content.items():
        places[key,] = _place(key_node)
        for item in values.items(value):
            is_mapping = isinstance(item.content, dict)
            for tensor in [k for k, _ in item.content.values()] if is_mapping else [item]:
                if isinstance(tensor.content, str):
                    places[key, tensor.content] = _place(tensor)
    return places


def _place(node: Node) -> str:
    return f"{node.file}:{node.line}"
