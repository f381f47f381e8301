"""Reads the rules under an entry's `inputs`, and finds the files that an `each` rule matches."""

import fnmatch
import itertools
import math
import os
import re
import unicodedata
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from dataclasses import fields as dataclass_fields
from decimal import Decimal
from pathlib import Path, PurePosixPath

from persistor.errors import InputError, describe, did_you_mean, listed
from persistor.files import shown
from persistor.manifest import spec
from persistor.manifest.nodes import Fields, YamlNode, choice, parse_document
from persistor.manifest.spec import (
    AudioInput,
    FileInput,
    FileRef,
    ImageInput,
    Input,
    Labels,
    Preprocess,
    RandomInput,
    ValueInput,
)

MAX_FILES = 100_000
MAX_FOLDERS = 100_000

_OPTIONS: dict[str, tuple[str, ...]] = {
    "image": ("preprocess", "size"),
    "random": ("shape", "low", "high", "mean", "std", "special"),
    "file": ("key",),
    "value": (),
    "audio": ("rate", "samples", "mono"),
}
_FILE_KINDS = ("image", "audio", "file")
_OPTIONS["each"] = tuple(option for kind in _FILE_KINDS for option in _OPTIONS[kind])
_KEYS = list(dict.fromkeys(key for kind, options in _OPTIONS.items() for key in (kind, *options)))
_PER_RUN = "per_run"
_COLOURS = {"black": 0, "white": 255}
IMAGE_ENDINGS = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
_SAME_FORMAT = {".jpg": ".jpeg", ".jpeg": ".jpg", ".tif": ".tiff", ".tiff": ".tif"}
_WINDOWS_FILES = ("thumbs.db", "desktop.ini")


@dataclass(frozen=True, slots=True)
class EachInput:
    """An input with the key `each`, which makes one fixture for every file that its globs match."""

    folder: Path
    """The manifest's folder, where a relative glob starts."""
    globs: tuple[str, ...]
    template: ImageInput | AudioInput | None = None
    """The image or audio options to apply to every file. None if the manifest sets none."""
    key: str | None = None
    per_run: bool = False

    def rule_for(self, file: FileRef) -> Input:
        """Returns the input that reads `file`. Without options, its extension decides the type."""
        if self.template:
            return replace(self.template, files=(file,), per_run=self.per_run)
        ending = file.path.suffix.lower()
        if self.key is None and ending in IMAGE_ENDINGS:
            return ImageInput((file,), Preprocess())
        if self.key is None and ending == ".wav":
            return AudioInput((file,))
        return FileInput(file, self.key, self.per_run)

    def files(self) -> list[FileRef]:
        """Returns the matching files. Raises an InputError if a glob matches none, or too many."""
        files: dict[Path, FileRef] = {}
        for glob in self.globs:
            try:
                paths = sorted(itertools.islice(_matches(self.folder, glob), MAX_FILES + 1))
                if not paths:
                    hint = _no_match_hint(self.folder / glob)
                    raise InputError(f"`each: {glob}` matches no file.{hint}")
            except OSError as error:
                remedy = "Make it readable, or narrow the glob."
                raise InputError(f"`each: {glob}`: {describe(error)} {remedy}") from error
            for path in paths:
                label = path.name if path.is_absolute() else path.as_posix()
                files.setdefault(path, FileRef(self.folder / path, label))
            if len(files) > MAX_FILES:
                raise InputError(f"`each` matches over {MAX_FILES:,} files. Narrow the glob.")
        return list(files.values())


def folded(name: str) -> str:
    """Returns a name in a form that ignores case and how accents are encoded, as macOS does."""
    return unicodedata.normalize("NFC", name).casefold()


def _matches(base: Path, glob: str) -> Iterator[Path]:
    """Yields the files that a glob matches, as paths relative to `base` unless it is absolute.

    The `glob` module is not used, because it ignores case only on Windows, follows links in
    circles, and silently skips a folder that it cannot read.
    """
    if (base / glob).is_dir():  # The name of a real file or folder may contain brackets.
        return _walk(base, Path(glob), ["*"])
    if (base / glob).exists():
        return iter([Path(glob)])
    parts = Path(glob).parts
    start = next((at for at, part in enumerate(parts) if re.search(r"[*?[]", part)), None)
    if start is None or not base.joinpath(*parts[:start]).is_dir():
        return iter([])
    patterns = [*parts[start:], "*"] if parts[-1] == "**" else parts[start:]
    return _walk(base, Path(*parts[:start]), patterns)


def _walk(base: Path, root: Path, patterns: Sequence[str]) -> Iterator[Path]:
    """Yields the files below `root` whose paths match `patterns`, which has one for each level.

    A folder is read once for each level, however many links lead to it. Links are followed last,
    so that a file is found by its direct path if it has one.
    """
    pending, seen = deque([(root, 0)]), set[tuple[Path, int]]()
    while pending:
        folder, level = pending.pop()
        real, pattern = (base / folder).resolve(), patterns[level]
        if (real, level) in seen:
            continue
        seen.add((real, level))
        if len(seen) > MAX_FOLDERS * len(patterns):
            raise InputError(f"`each` searches over {MAX_FOLDERS:,} folders. Narrow the glob.")
        is_last = level == len(patterns) - 1
        if pattern == ".." and not is_last:
            pending.append((folder / "..", level + 1))
        if pattern == "**":
            pending.append((folder, level + 1))
        with os.scandir(base / folder) as children:
            found = [child for child in children if _name_matches(child.name, pattern, is_last)]
        for child in sorted(found, key=lambda child: child.name):
            is_folder = os.path.isdir(child)  # noqa: PTH112 (a link to itself is no error here)
            step = (folder / child.name, level + (pattern != "**"))
            if is_last and not is_folder:
                yield folder / child.name
            elif is_folder and not is_last and not child.is_symlink():
                pending.append(step)
            elif is_folder and not is_last and not real.is_relative_to(Path(child).resolve()):
                pending.appendleft(step)  # A link to a folder above this one is not followed.


def _name_matches(name: str, pattern: str, is_file: bool) -> bool:
    if name.lower() in _WINDOWS_FILES or (name.startswith(".") and not pattern.startswith(".")):
        return False
    stem, ending = os.path.splitext(folded(pattern))  # noqa: PTH122 (a pattern is not a path)
    endings = {ending, _SAME_FORMAT.get(ending, ending)} if is_file else {ending}
    # The exact test is for a pattern such as `[!A-Z]*`, which matches less once it is folded.
    return fnmatch.fnmatchcase(name, pattern) or any(
        fnmatch.fnmatchcase(folded(name), stem + ending) for ending in endings
    )


def _no_match_hint(pattern: Path) -> str:
    folder = pattern if pattern.is_dir() else pattern.parent
    if folder.is_dir():
        names = sorted(child.name for child in folder.iterdir())
        return f" {shown(folder)} holds {listed(names, 3) if names else 'nothing'}."
    siblings = [child.name for child in folder.parent.iterdir()] if folder.parent.is_dir() else []
    return did_you_mean(folder.name, siblings) or " A glob starts at the manifest's folder."


def parse_preprocess(text: str) -> Preprocess:
    """Parses image preprocessing given as YAML text: a preset's name, or a mapping of steps."""
    return _read_preprocess(parse_document(text, "preprocess", key="preprocess"))


def read_input_rule(node: YamlNode) -> Input | EachInput:
    what = f"input '{node.name}'"
    if not isinstance(node.content, dict):
        raise node.error(
            f"{what} must say where its values come from: "
            "{value: 1.0}, {random: uniform}, {file: batch.npy} or {image: photo.png}."
        )
    fields = Fields(node, what, [*_KEYS, _PER_RUN])
    kind = fields.exactly_one(_OPTIONS)
    fields.forbid(set(_KEYS) - {kind, *_OPTIONS[kind]}, f"cannot be used with `{kind}`")
    if kind == "random":
        fields.forbid([_PER_RUN], "is not needed, since a random input is drawn anew for each run")
        return _read_random(fields)
    return replace(_read_data(fields, kind), per_run=fields.read(_PER_RUN, YamlNode.flag, False))


def _read_data(
    fields: Fields, kind: str
) -> EachInput | ImageInput | AudioInput | FileInput | ValueInput:
    if kind == "each":
        return _read_each(fields)
    if kind == "image":
        return _read_image(fields, _files(fields[kind]))
    if kind == "audio":
        return _read_audio(fields, _files(fields[kind]))
    return _read_array(fields, kind)


def _read_array(fields: Fields, kind: str) -> FileInput | ValueInput:
    if kind == "file":
        return FileInput(fields[kind].path(), fields.read("key", YamlNode.text))
    return ValueInput(_tensor_value(fields[kind]))


def read_labels(node: YamlNode) -> Labels:
    if not isinstance(node.content, dict):
        raise node.error(
            "`labels` must say where the labels come from: {file: test.npz, key: y} or "
            "{value: [3, 0, 7]}."
        )
    fields = Fields(node, "labels", ("file", "key", "value", "output"))
    if (kind := fields.exactly_one(("file", "value"))) == "value":
        fields.forbid(["key"], "cannot be used with `value`")
    return Labels(_read_array(fields, kind), fields.read("output", YamlNode.text), node.key.place)


def _files(node: YamlNode) -> tuple[FileRef, ...]:
    if not node.items():
        raise node.error(f"{node.name} is an empty list. Name at least one file.")
    return tuple(item.path() for item in node.items())


def _read_each(fields: Fields) -> EachInput:
    _files(fields["each"])  # This validates the globs, which are written like paths.
    written = (PurePosixPath(text.replace("\\", "/")) for text in fields["each"].texts())
    each = EachInput(fields.node.file.path.parent, tuple(map(os.path.expanduser, written)))
    given = [(kind, key) for kind in _FILE_KINDS for key in _OPTIONS[kind] if key in fields]
    if not given:
        return each
    kind, option = given[0]
    fields.forbid([key for other, key in given if other != kind], f"cannot be used with `{option}`")
    if kind == "file":
        return replace(each, key=fields["key"].text())
    return replace(each, template=(_read_image if kind == "image" else _read_audio)(fields, ()))


def _read_audio(fields: Fields, files: tuple[FileRef, ...]) -> AudioInput:
    rate, samples = fields.read("rate", _positive), fields.read("samples", _positive)
    return AudioInput(files, rate, samples, fields.read("mono", YamlNode.flag, False))


def _read_image(fields: Fields, files: tuple[FileRef, ...]) -> ImageInput:
    steps = fields.read("preprocess", _read_preprocess, Preprocess())
    return ImageInput(files, replace(steps, size=fields.read("size", _size) or steps.size))


def _read_preprocess(node: YamlNode) -> Preprocess:
    if isinstance(node.content, str):
        return Preprocess(preset=choice(spec.PRESETS)(node))
    fields = Fields(node, "preprocess", [step.name for step in dataclass_fields(Preprocess)])
    steps = Preprocess(
        preset=fields.read("preset", choice(spec.PRESETS)),
        decoder=fields.read("decoder", choice(spec.DECODERS)),
        background=fields.read("background", _colour),
        channels=fields.read("channels", choice(spec.CHANNELS)),
        crop=fields.read("crop", YamlNode.number),
        longer_side=fields.read("longer_side", _positive),
        shorter_side=fields.read("shorter_side", _positive),
        size=fields.read("size", _size),
        filter=fields.read("filter", choice(spec.FILTERS)),
        range=fields.read("range", _range),
        mean=fields.read("mean", _by_channel),
        std=fields.read("std", _by_channel),
        layout=fields.read("layout", choice(spec.LAYOUTS)),
    )
    if steps.crop is not None and not 0 < steps.crop <= 1:
        raise fields["crop"].error("`crop`, the fraction to keep, must be above 0 and at most 1.")
    if steps.std is not None and 0 in steps.std:
        raise fields["std"].error("`std` cannot be 0, because the pixels are divided by it.")
    if steps.longer_side:
        fields.forbid(["shorter_side", "size"], "cannot be used with `longer_side`")
    return steps


def _read_random(fields: Fields) -> RandomInput:
    distribution = choice(spec.DISTRIBUTIONS)(fields["random"])
    if distribution == "ranges":
        fields.forbid(set(_OPTIONS["random"]) - {"shape"}, "cannot be used with `ranges`")
    elif distribution == "normal":
        fields.forbid(["low", "high"], "cannot be used with `normal` (use `mean` and `std`)")
    else:
        fields.forbid(["mean", "std"], f"cannot be used with `{distribution}` (use `low`, `high`)")
    rule = RandomInput(
        distribution,
        fields.read("shape", lambda node: tuple(size.whole_number() for size in node.items())),
        low=fields.read("low", YamlNode.number),
        high=fields.read("high", YamlNode.number),
        mean=fields.read("mean", YamlNode.number),
        std=fields.read("std", YamlNode.number),
        special=fields.read("special", _special_values) or None,
    )
    if rule.low is not None and rule.high is not None and rule.low >= rule.high:
        raise fields["high"].error("`high` must be above `low`, because `high` is excluded.")
    return rule


def _special_values(node: YamlNode) -> tuple[str | float, ...]:
    if node.is_flag():
        return spec.ALL_SPECIAL if node.flag() else ()
    return tuple(map(_special_value, node.items()))


def _special_value(node: YamlNode) -> str | float:
    if isinstance(value := node.value(), int | float):
        return value if math.isfinite(value) else str(value)
    word = node.text().lower().replace("infinity", "inf").removeprefix("+")
    return choice(spec.SPECIAL_VALUES)(replace(node, content=word))


def _tensor_value(node: YamlNode) -> object:
    """Parses an input's literal value. A large integer stays text if a float would round it."""
    if isinstance(node.content, tuple):
        return [_tensor_value(item) for item in node.content]
    value = node.value()
    if isinstance(value, float) and 2**52 <= abs(value) <= 2**64:
        written = node.text().replace("_", "")
        return value if Decimal(written) == Decimal(repr(value)) else written
    return value


def _positive(node: YamlNode) -> int:
    return node.whole_number(least=1)


def _size(node: YamlNode) -> tuple[int, int]:
    if len(sides := [_positive(item) for item in node.items()]) not in (1, 2):
        raise node.error("`size` must be one number, or [height, width].")
    return sides[0], sides[-1]


def _range(node: YamlNode) -> tuple[float, float]:
    if len(ends := [item.number() for item in node.items()]) != 2:
        raise node.error("`range` must be [low, high], such as [-1, 1].")
    return ends[0], ends[1]


def _by_channel(node: YamlNode) -> tuple[float, ...]:
    if len(numbers := tuple(item.number() for item in node.items())) not in (1, 3):
        raise node.error(f"{node.name} must be one number, or three: one for each channel.")
    return numbers


def _colour(node: YamlNode) -> tuple[int, int, int]:
    levels = [_COLOURS.get(str(value), value) for value in (item.value() for item in node.items())]
    valid = [level for level in levels if type(level) is int and 0 <= level <= 255]
    if valid != levels or len(valid) not in (1, 3):
        raise node.error("`background` must be white, black, or 1 or 3 integers from 0 to 255.")
    red, green, blue = valid * (3 // len(valid))
    return red, green, blue
