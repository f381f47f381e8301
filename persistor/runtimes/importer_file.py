"""Reads `importer.yaml`, which names a user's importer, and says what that importer supports."""

import os
import re
import shlex
import unicodedata
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import psutil

from persistor.errors import ManifestError, UsageError
from persistor.files import read_named_text, shown
from persistor.manifest.nodes import Fields, YamlNode, choice, parse_document
from persistor.runtimes.model_files import TENSORFLOW
from persistor.runtimes.redaction import PREFIX, runtime_name
from persistor.runtimes.spec import Claims, RuntimeSpec, check_defines, parse_command
from persistor.tensors import DTYPES

MAX_BYTES = 2**20

_KEYS = ("name", "command", "function", "env", "ops", "dtypes", "narrowed")
_NAME = re.compile(r"\w([\w .+@/-]{0,78}[\w+])?")
_VARIABLE = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_OP = re.compile(r"_?[A-Z][\w>]*", re.ASCII)
# A list of ops is often pasted from source code or saved from a spreadsheet.
_WORD = re.compile(r"""[^\s,;"'\ufeff\x1a]+""")


def read_importer(path: Path) -> RuntimeSpec:
    """Reads an importer's file. Raises UsageError, with the line, if the file has a mistake."""
    root = parse_document(read_named_text(path, MAX_BYTES), shown(path), path)
    fields = Fields(root, "an importer's file", _KEYS)
    if "name" not in fields:
        raise root.error("the importer has no name. Add one, as in `name: acme`.")
    node = fields[fields.exactly_one(("command", "function"))]
    spec = _command(node) if "command" in fields else _function(node)
    names = fields.read("env", _variables) or []
    # By now, persistor has unset variables such as XLA_FLAGS. psutil still has their values.
    variables = {**psutil.Process().environ(), **os.environ}
    return replace(
        spec,
        name=_name(fields["name"]),
        plain_name=spec.name,
        environment=tuple((name, variables[name]) for name in names if name in variables),
        claims=Claims(
            fields.read("ops", _ops),
            fields.read("dtypes", _dtypes),
            fields.read("narrowed", _narrowed, {}),
        ),
    )


def _name(node: YamlNode) -> str:
    name = unicodedata.normalize("NFC", node.text())
    if name == TENSORFLOW or not _NAME.fullmatch(name):
        raise node.error(
            f"the importer cannot be called '{name[:80]}'. Choose a name other than {TENSORFLOW}, "
            "of up to 80 letters, digits, spaces, dots and hyphens."
        )
    return name


def _command(node: YamlNode) -> RuntimeSpec:
    line = shlex.join(node.texts()) if isinstance(node.content, tuple) else node.text()
    line = PREFIX + line.removeprefix(PREFIX).strip()
    try:
        return RuntimeSpec(runtime_name(line), command=parse_command(line, node.file.path.parent))
    except UsageError as error:
        raise node.error(str(error)) from error


def _function(node: YamlNode) -> RuntimeSpec:
    code = node.code("run")
    try:
        check_defines(code.file.path, code.name)
    except UsageError as error:
        raise node.error(str(error)) from error
    return RuntimeSpec(code.describe(), code.name, code.file.path)


def _variables(node: YamlNode) -> list[str]:
    for item in node.items():
        # The message does not quote the item, which may hold a secret's value.
        if not (isinstance(item.content, str) and _VARIABLE.fullmatch(item.content)):
            raise item.error(
                "`env` lists only the names of environment variables, as in `env: [ACME_KEY]`. "
                "Set their values in the shell that runs persistor."
            )
    return list(node.texts())


def _ops(node: YamlNode) -> frozenset[str]:
    words = node.items() if isinstance(node.content, tuple) else list(_words_in_file(node))
    for word in words:
        if not _OP.fullmatch(word.text("an op")):
            raise word.error(
                f"'{word.text()[:80]}' is not an op type. Write TensorFlow's name for the op, "
                "such as Conv2D. Start a comment with #."
            )
    if not words:
        raise node.error("`ops` lists no op. Add some, or remove the key to claim every op.")
    return frozenset(word.text() for word in words)


def _words_in_file(node: YamlNode) -> Iterator[YamlNode]:
    file = node.path()
    try:
        text = read_named_text(file.path, MAX_BYTES)
    except UsageError as error:
        hint = "`ops` takes a text file, or a list such as [Add, Conv2D]."
        raise ManifestError(f"{node.place}: {error} {hint}") from error
    file = replace(file, label=shown(file.path))
    for number, line in enumerate(text.splitlines(), 1):
        yield from (YamlNode(file, number, word) for word in _WORD.findall(line.partition("#")[0]))


def _dtypes(node: YamlNode) -> frozenset[str]:
    if not node.items():
        raise node.error("`dtypes` lists no dtype. Add some, or remove the key to claim them all.")
    return frozenset(map(choice(DTYPES), node.items()))


def _narrowed(node: YamlNode) -> dict[str, str]:
    read = choice([name for name in DTYPES if name != "string"])
    return {
        read(replace(value.key, key_node=node.key)): read(value)
        for value in node.mapping().values()
    }
