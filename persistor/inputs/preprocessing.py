"""Turns pictures into the batch that a model takes: cropped, resized, scaled and laid out.

The steps are the fields of `Preprocess`. A preset is a named set of steps.
"""

from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
from PIL import Image

from persistor.errors import InputError
from persistor.files import check_has_content, shown
from persistor.inputs.data_files import file_bytes
from persistor.inputs.fitting import check_shape, fit
from persistor.inputs.pictures import check_pixel_count, open_picture
from persistor.manifest.spec import TF1_BILINEAR, Preprocess
from persistor.tensors import STRING, TensorSpec, check_tensor_size, shape_text

Size = tuple[int, int]
"""Width and height, in Pillow's order."""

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
    """Preprocesses pictures into an array for the model input `spec`. A string input gets bytes."""
    if spec.dtype == STRING:
        for path in paths:
            check_has_content(path, InputError)
        return file_bytes(paths, spec)
    steps = resolve_steps(preprocess, spec)
    images: list[np.ndarray] = []
    for path in paths:
        # TF-slim decodes with TensorFlow, so its resizing filter implies that decoder.
        default_decoder = "tensorflow" if steps.filter == TF1_BILINEAR else "pillow"
        photo = open_picture(path, steps.background, steps.decoder or default_decoder)
        if not images:
            check_tensor_size(spec.name, (len(paths), *_final_shape(photo.size, steps)))
        image = _apply_steps(photo, steps)
        if not images:  # The first picture shows a wrong shape, before the others are read.
            blank = np.broadcast_to(0, (len(paths), *image.shape))
            check_shape(_arrange_axes(blank, steps, spec).shape, spec)
        images.append(image)
        if image.shape != images[0].shape:
            raise InputError(
                f"input '{spec.name}': after preprocessing, {shown(path)} has shape "
                f"{shape_text(image.shape)} and {shown(paths[0])} {shape_text(images[0].shape)}. "
                "A batch needs one size. Set `size` under `preprocess`, or feed each picture alone."
            )
    return fit(np.ascontiguousarray(_arrange_axes(np.stack(images), steps, spec)), spec)


def _arrange_axes(batch: np.ndarray, steps: Preprocess, spec: TensorSpec) -> np.ndarray:
    """Rearranges `batch` from [picture, height, width, channel] to the axes of the input `spec`."""
    if steps.layout == "channels_first":
        batch = batch.transpose(0, 3, 1, 2)
    if _lacks_channel_axis(spec):
        batch = batch[..., 0]
    if spec.shape is not None and len(spec.shape) == batch.ndim - 1 and len(batch) == 1:
        batch = batch[0]
    return batch


def resolve_steps(preprocess: Preprocess, spec: TensorSpec) -> Preprocess:
    """Returns `preprocess` with its unset fields filled from its preset or the input's shape."""
    given = {key: value for key, value in asdict(preprocess).items() if value is not None}
    steps = replace(_PRESETS.get(preprocess.preset or "", Preprocess()), **given)
    shape = spec.shape or ()
    is_first = len(shape) == 4 and shape[1] in (1, 3) and shape[3] not in (1, 3)
    layout = steps.layout or ("channels_first" if is_first else "channels_last")
    height, width, channels = _image_shape(spec, layout)
    size = steps.size or ((height, width) if height and width else None)
    if steps.preset == "deeplab" and not steps.longer_side:
        steps = replace(steps, longer_side=max(size) if size else _DEEPLAB_SIDE)
    elif size is None and steps.preset and not (steps.longer_side or steps.shorter_side):
        raise InputError(
            f"input '{spec.name}' has shape {shape_text(spec.shape)}, so preset `{steps.preset}` "
            "has no size to resize to. Add `size: 224` or `size: [height, width]` to `preprocess`."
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


def _apply_steps(photo: Image.Image, steps: Preprocess) -> np.ndarray:
    """Preprocesses `photo` to [height, width, channel]. It is uint8 unless a step makes floats."""
    image = photo.convert("L") if steps.channels == "grey" else photo
    if steps.crop:
        width, height = _cropped_size(image.size, steps)
        left, top = (image.width - width) // 2, (image.height - height) // 2
        image = image.crop((left, top, left + width, top + height))
    pixels = _resize(image, steps)
    if steps.shorter_side and steps.size:
        height, width = steps.size
        top, left = (pixels.shape[0] - height) // 2, (pixels.shape[1] - width) // 2
        if top < 0 or left < 0:
            raise InputError(
                f"shorter_side {steps.shorter_side} makes the image too small for a crop of "
                f"{height} x {width}. Raise `shorter_side` under `preprocess`."
            )
        pixels = pixels[top : top + height, left : left + width].copy()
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
    return np.asarray((values - mean) / std)


def _final_shape(size: Size, steps: Preprocess) -> tuple[int, int, int]:
    width, height = _resized_size(_cropped_size(size, steps), steps)
    height, width = steps.size or (height, width)
    return height, width, 1 if steps.channels == "grey" else 3


def _cropped_size(size: Size, steps: Preprocess) -> Size:
    """Returns the size after the central crop, rounded as in `tf.image.central_crop`."""
    width, height = (side - 2 * int((side - side * (steps.crop or 1)) / 2) for side in size)
    return width, height


def _resized_size(size: Size, steps: Preprocess) -> Size:
    width, height = size
    if steps.longer_side:
        ratio = steps.longer_side / max(size)
        return max(1, int(ratio * width)), max(1, int(ratio * height))
    if steps.shorter_side:
        # TF-slim computes this in float32, which sometimes rounds the other way.
        real = np.float32 if steps.filter == TF1_BILINEAR else np.float64
        scale = real(steps.shorter_side) / real(min(size))
        return round(scale * real(width)), round(scale * real(height))
    return (steps.size[1], steps.size[0]) if steps.size else size


def _resize(image: Image.Image, steps: Preprocess) -> np.ndarray:
    width, height = _resized_size(image.size, steps)
    check_pixel_count((width, height), "the resized image")
    if steps.filter == TF1_BILINEAR:
        return _tf1_resize_bilinear(np.atleast_3d(np.asarray(image)), height, width)
    resized = image.resize((width, height), Image.Resampling[str(steps.filter).upper()])
    return np.atleast_3d(np.asarray(resized))


def _lacks_channel_axis(spec: TensorSpec) -> bool:
    """Whether the input takes grey images as [batch, height, width]."""
    shape = spec.shape or ()
    return len(shape) == 3 and shape[0] in (None, 1) and shape[2] not in (None, 1, 3)


def _image_shape(spec: TensorSpec, layout: str) -> tuple[int | None, int | None, int | None]:
    if spec.shape is None:
        return None, None, None
    if len(spec.shape) not in (3, 4):
        raise InputError(
            f"input '{spec.name}' has shape {shape_text(spec.shape)}, which is not an image's. "
            "Save its values as a .npy file, and use `file:` in the manifest."
        )
    first, second, third = spec.shape[-3:]
    if _lacks_channel_axis(spec) and layout == "channels_last":
        return second, third, 1
    return (second, third, first) if layout == "channels_first" else (first, second, third)


def _tf1_resize_bilinear(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    """Resizes as TensorFlow 1 does: without smoothing, aligned corners or half-pixel centres."""
    above, below, down = _neighbours(pixels.shape[0], height)
    left, right, across = _neighbours(pixels.shape[1], width)
    top, bottom = (
        _blend(pixels[np.ix_(rows, left)], pixels[np.ix_(rows, right)], across[:, np.newaxis])
        for rows in (above, below)
    )
    return _blend(top, bottom, down[:, np.newaxis, np.newaxis])


def _neighbours(old_size: int, new_size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the arrays for linear interpolation: lower index, upper index and upper weight."""
    # TensorFlow's kernel computes in float32.
    places = np.arange(new_size, dtype=np.float32) * (np.float32(old_size) / np.float32(new_size))
    before, after = (
        np.minimum(whole.astype(np.intp), old_size - 1)
        for whole in (np.floor(places), np.ceil(places))
    )
    return before, after, places - np.floor(places)


def _blend(first: np.ndarray, second: np.ndarray, weight: np.ndarray) -> np.ndarray:
    first = first.astype(np.float32, copy=False)
    return np.asarray(first + (second - first) * weight)
