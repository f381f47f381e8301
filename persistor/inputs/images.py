"""Photographs to the batch that a model takes."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
from PIL import Image

from persistor.errors import InputError
from persistor.files import refuse_placeholder_file, shown
from persistor.inputs.fitting import fit
from persistor.inputs.photos import open_photo, refuse_too_many_pixels
from persistor.manifest.recipe import Preprocess
from persistor.tensors import STRING, TensorSpec, shape_text

_DEEPLAB_SIDE = 513
_VGG_MARGIN = 256 / 224
_PRESETS = {
    "deeplab": Preprocess(filter="lanczos"),
    "inception": Preprocess(crop=0.875, range=(-1, 1)),
    "vgg": Preprocess(mean=(123.68, 116.78, 103.94)),
    "hub": Preprocess(range=(0, 1)),
    "resize_only": Preprocess(),
}


def image_batch(paths: Sequence[Path], preprocess: Preprocess, spec: TensorSpec) -> np.ndarray:
    """The images as the input takes them. An input of strings gets the files' own bytes."""
    if spec.dtype == STRING:
        for path in paths:
            refuse_placeholder_file(path, InputError)
        files = [path.read_bytes() for path in paths]
        return fit(files[0] if len(files) == 1 and not spec.shape else files, spec)
    steps = resolve_steps(preprocess, spec)
    images = [apply_steps(open_photo(path), steps) for path in paths]
    for path, image in zip(paths, images, strict=True):
        if image.shape != images[0].shape:
            raise InputError(
                f"input '{spec.name}': {shown(path)} comes out as {shape_text(image.shape)} and "
                f"{shown(paths[0])} as {shape_text(images[0].shape)}. A batch needs one size: "
                "give `size`, or an entry for each."
            )
    batch = np.stack(images)
    if steps.layout == "channels_first":
        batch = np.ascontiguousarray(batch.transpose(0, 3, 1, 2))
    if _lacks_channel_axis(spec):
        batch = batch[..., 0]
    if spec.shape is not None and len(spec.shape) == batch.ndim - 1 and len(batch) == 1:
        batch = batch[0]
    return fit(batch, spec)


def resolve_steps(preprocess: Preprocess, spec: TensorSpec) -> Preprocess:
    """Every step spelt out: the user's, else the preset's, else what the input's shape implies."""
    given = {key: value for key, value in asdict(preprocess).items() if value is not None}
    steps = replace(_PRESETS.get(preprocess.preset or "", Preprocess()), **given)
    layout = steps.layout or _layout(spec)
    height, width, channels = _image_shape(spec, layout)
    size = steps.size or ((height, width) if height and width else None)
    if steps.preset == "deeplab" and not steps.longer_side:
        steps = replace(steps, longer_side=max(size) if size else _DEEPLAB_SIDE)
    elif size is None and steps.preset and not (steps.longer_side or steps.shorter_side):
        raise InputError(
            f"input '{spec.name}' has shape {shape_text(spec.shape)}, so `{steps.preset}` has no "
            "size to resize to. Add one, as in `size: 224` or `size: [height, width]`."
        )
    elif size and steps.preset == "vgg" and not steps.shorter_side:
        steps = replace(steps, shorter_side=round(max(size) * _VGG_MARGIN))
    return replace(
        steps,
        channels=steps.channels or ("grey" if channels == 1 else "rgb"),
        size=None if steps.longer_side else size,
        filter=steps.filter or "bilinear",
        layout=layout,
    )


def apply_steps(photo: Image.Image, steps: Preprocess) -> np.ndarray:
    """(height, width, channel) values: uint8, unless a step scales them."""
    image = photo.convert("L") if steps.channels == "grey" else photo
    if steps.crop:
        margins = [int((side - side * steps.crop) / 2) for side in image.size]
        image = _central(image, image.width - 2 * margins[0], image.height - 2 * margins[1])
    pixels = np.atleast_3d(np.asarray(_resize(image, steps)))
    if steps.channels == "bgr":
        pixels = pixels[..., ::-1]
    if not (steps.range or steps.mean or steps.std):
        return pixels
    values = pixels.astype(np.float64)
    if steps.range:
        low, high = steps.range
        values = values / 255 * (high - low) + low
    mean, std = np.array(steps.mean or (0,)), np.array(steps.std or (1,))
    if steps.channels == "grey":
        mean, std = mean.mean(), std.mean()
    return (values - mean) / std


def _resize(image: Image.Image, steps: Preprocess) -> Image.Image:
    if steps.longer_side:
        ratio = steps.longer_side / max(image.size)
        size = (max(1, int(ratio * image.width)), max(1, int(ratio * image.height)))
    elif steps.shorter_side:
        ratio = steps.shorter_side / min(image.size)
        size = (round(ratio * image.width), round(ratio * image.height))
    elif steps.size:
        size = (steps.size[1], steps.size[0])
    else:
        return image
    refuse_too_many_pixels(size, "the resized image")
    image = image.resize(size, Image.Resampling[str(steps.filter).upper()])
    if not (steps.shorter_side and steps.size):
        return image
    height, width = steps.size
    if width > image.width or height > image.height:
        raise InputError(
            f"shorter_side {steps.shorter_side} leaves too little to crop {height} x {width} "
            "from. Raise it."
        )
    return _central(image, width, height)


def _central(image: Image.Image, width: int, height: int) -> Image.Image:
    left, top = (image.width - width) // 2, (image.height - height) // 2
    return image.crop((left, top, left + width, top + height))


def _layout(spec: TensorSpec) -> str:
    shape = spec.shape or ()
    is_first = len(shape) == 4 and shape[1] in (1, 3) and shape[3] not in (1, 3)
    return "channels_first" if is_first else "channels_last"


def _lacks_channel_axis(spec: TensorSpec) -> bool:
    """As in [batch, height, width], for grey images."""
    shape = spec.shape or ()
    return len(shape) == 3 and shape[0] in (None, 1) and shape[2] not in (None, 1, 3)


def _image_shape(spec: TensorSpec, layout: str) -> tuple[int | None, int | None, int | None]:
    if spec.shape is None:
        return None, None, None
    if len(spec.shape) not in (3, 4):
        raise InputError(
            f"input '{spec.name}' has shape {shape_text(spec.shape)}, which is not an image's. "
            "Feed it from a .npy `file`."
        )
    first, second, third = spec.shape[-3:]
    if _lacks_channel_axis(spec) and layout == "channels_last":
        return second, third, 1
    return (second, third, first) if layout == "channels_first" else (first, second, third)
