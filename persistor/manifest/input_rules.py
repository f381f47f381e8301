"""Reads an entry's `inputs`."""

import math
import os
from dataclasses import fields as dataclass_fields
from dataclasses import replace
from pathlib import Path, PurePosixPath

from persistor.manifest import values
from persistor.manifest.document import Node
from persistor.manifest.recipe import (
    ALL_SPECIAL,
    CHANNELS,
    DISTRIBUTIONS,
    FILTERS,
    LAYOUTS,
    PRESETS,
    SPECIAL_VALUES,
    AudioInput,
    EachInput,
    FileInput,
    FileRef,
    Glob,
    ImageInput,
    Input,
    Preprocess,
    RandomInput,
    ValueInput,
)
from persistor.manifest.values import Fields, choice, items, number, whole_number

_OPTIONS = {
    "image": ("preprocess", "size"),
    "random": ("shape", "low", "high", "mean", "std", "special"),
    "file": ("key",),
    "value": (),
    "audio": ("rate", "samples", "mono"),
}
_FILE_KINDS = ("image", "audio", "file")
_OPTIONS["each"] = tuple(option for kind in _FILE_KINDS for option in _OPTIONS[kind])
_KEYS = list(dict.fromkeys(key for kind, options in _OPTIONS.items() for key in (kind, *options)))
_IMAGE_ENDINGS = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
_STEPS = [step.name for step in dataclass_fields(Preprocess)]


def read_input(node: Node, name: str, base: Path) -> Input:
    what = f"input '{name}'"
    if not isinstance(node.content, dict):
        raise node.fault(
            f"{what} must say where its values come from: "
            "{value: 1.0}, {random: uniform}, {file: batch.npy} or {image: photo.png}."
        )
    fields = Fields(node, what, _KEYS)
    kind = fields.one_of(_OPTIONS, what)
    fields.refuse(set(_KEYS) - {kind, *_OPTIONS[kind]}, f"does not go with `{kind}`")
    if kind == "each":
        return _read_each(fields, base)
    if kind == "image":
        return _read_image(fields, _files(fields, kind, base))
    if kind == "audio":
        return _read_audio(fields, _files(fields, kind, base))
    if kind == "random":
        return _read_random(fields)
    if kind == "file":
        return FileInput(values.file_ref(fields[kind], kind, base), fields.get("key", values.text))
    return ValueInput(values.tensor_value(fields[kind]))


def rule_for_file(each: EachInput, file: FileRef) -> Input:
    """What `each` stands for in one case: the kind that its options imply, else the ending's."""
    if isinstance(each.like, ImageInput | AudioInput):
        return replace(each.like, files=(file,))
    ending = file.path.suffix.lower()
    if each.key is None and ending in _IMAGE_ENDINGS:
        return ImageInput((file,), Preprocess())
    if each.key is None and ending == ".wav":
        return AudioInput((file,))
    return FileInput(file, each.key)


def read_preprocess(node: Node, what: str) -> Preprocess:
    if isinstance(node.content, str):
        return Preprocess(preset=choice(PRESETS)(node, what))
    fields = Fields(node, what, _STEPS)
    steps = Preprocess(
        preset=fields.get("preset", choice(PRESETS)),
        channels=fields.get("channels", choice(CHANNELS)),
        crop=fields.get("crop", number),
        longer_side=fields.get("longer_side", _side),
        shorter_side=fields.get("shorter_side", _side),
        size=fields.get("size", _size),
        filter=fields.get("filter", choice(FILTERS)),
        range=fields.get("range", _range),
        mean=fields.get("mean", _by_channel),
        std=fields.get("std", _by_channel),
        layout=fields.get("layout", choice(LAYOUTS)),
    )
    if steps.crop is not None and not 0 < steps.crop <= 1:
        raise fields["crop"].fault("crop is the share of each side to keep: above 0, at most 1.")
    if steps.std is not None and 0 in steps.std:
        raise fields["std"].fault("std divides the pixels, so it cannot be 0.")
    if steps.longer_side:
        fields.refuse(["shorter_side", "size"], "does not go with `longer_side`")
    return steps


def _files(fields: Fields, kind: str, base: Path) -> tuple[FileRef, ...]:
    if not (files := tuple(values.file_ref(item, kind, base) for item in items(fields[kind]))):
        raise fields[kind].fault(f"{kind} is an empty list. Name at least one file.")
    return files


def _read_each(fields: Fields, base: Path) -> EachInput:
    _files(fields, "each", base)  # Globs are spelt as paths are.
    spelt = (text.replace("\\", "/") for text in values.texts(fields["each"], "each"))
    globs = tuple(Glob(base, os.path.expanduser(PurePosixPath(text))) for text in spelt)  # noqa: PTH111
    given = [(kind, key) for kind in _FILE_KINDS for key in _OPTIONS[kind] if key in fields]
    if not given:
        return EachInput(globs)
    kind, option = given[0]
    fields.refuse([key for other, key in given if other != kind], f"does not go with `{option}`")
    if kind == "file":
        return EachInput(globs, key=fields.get("key", values.text))
    return EachInput(globs, (_read_image if kind == "image" else _read_audio)(fields, ()))


def _read_audio(fields: Fields, files: tuple[FileRef, ...]) -> AudioInput:
    rate, samples = fields.get("rate", _side), fields.get("samples", _side)
    return AudioInput(files, rate, samples, bool(fields.get("mono", values.flag)))


def _read_image(fields: Fields, files: tuple[FileRef, ...]) -> ImageInput:
    steps = fields.get("preprocess", read_preprocess) or Preprocess()
    return ImageInput(files, replace(steps, size=fields.get("size", _size) or steps.size))


def _read_random(fields: Fields) -> RandomInput:
    distribution = choice(DISTRIBUTIONS)(fields["random"], "random")
    if distribution == "normal":
        fields.refuse(["low", "high"], "does not go with `normal`, which takes mean and std")
    else:
        fields.refuse(["mean", "std"], f"does not go with `{distribution}`, which takes low, high")
    source = RandomInput(
        distribution,
        fields.get("shape", lambda node, _: tuple(whole_number(n, "a size") for n in items(node))),
        low=fields.get("low", number),
        high=fields.get("high", number),
        mean=fields.get("mean", number),
        std=fields.get("std", number),
        special=fields.get("special", _special),
    )
    if source.low is not None and source.high is not None and source.low >= source.high:
        raise fields["high"].fault("high must be above low; it is never drawn itself.")
    return source


def _special(node: Node, what: str) -> tuple[str | float, ...] | None:
    if isinstance(node.content, str) and node.content.lower() in values.TRUTH:
        return ALL_SPECIAL if values.flag(node, what) else None
    return tuple(_special_value(item, what) for item in items(node)) or None


def _special_value(node: Node, what: str) -> str | float:
    value = values.plain_value(node)
    if isinstance(value, int | float):
        return value if math.isfinite(value) else str(value)
    word = values.text(node, what).lower().replace("infinity", "inf").removeprefix("+")
    return choice(SPECIAL_VALUES)(replace(node, content=word), what)


def _side(node: Node, what: str) -> int:
    return whole_number(node, what, least=1)


def _size(node: Node, what: str) -> tuple[int, int]:
    sides = [_side(item, what) for item in items(node)]
    if len(sides) not in (1, 2):
        raise node.fault(f"{what} must be one number, or [height, width].")
    return sides[0], sides[-1]


def _range(node: Node, what: str) -> tuple[float, float]:
    ends = [number(item, what) for item in items(node)]
    if len(ends) != 2:
        raise node.fault(f"{what} must be [low, high], such as [-1, 1].")
    return ends[0], ends[1]


def _by_channel(node: Node, what: str) -> tuple[float, ...]:
    numbers = tuple(number(item, what) for item in items(node))
    if len(numbers) not in (1, 3):
        raise node.fault(f"{what} must be one number, or three: one for each channel.")
    return numbers
