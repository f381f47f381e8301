"""Reads a log directory back with TensorBoard's own schema, NumPy and Pillow."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from google.protobuf import text_format
from PIL import Image
from tensorboard.plugins.projector.projector_config_pb2 import ProjectorConfig


@dataclass(frozen=True)
class Saved:
    logdir: Path
    entry: object

    def vectors(self, dtype=np.float32):
        return np.loadtxt(self.logdir / self.entry.tensor_path, delimiter="\t").astype(dtype)

    def lines(self):
        return (self.logdir / self.entry.metadata_path).read_bytes().decode().split("\n")[:-1]

    def sheet(self):
        with Image.open(self.logdir / self.entry.sprite.image_path) as sheet:
            return np.asarray(sheet)

    def cell(self, index):
        sheet, (width, height) = self.sheet(), self.entry.sprite.single_image_dim
        side = sheet.shape[1] // width
        assert sheet.shape[:2] == (side * height, side * width)
        row, column = divmod(index, side)
        return sheet[row * height : (row + 1) * height, column * width : (column + 1) * width]


def saved(logdir):
    """Every embedding, by name."""
    config = text_format.Parse((logdir / "projector_config.pbtxt").read_text(), ProjectorConfig())
    found = {entry.tensor_name: Saved(logdir, entry) for entry in config.embeddings}
    assert len(found) == len(config.embeddings)
    return found


def only(logdir):
    (embedding,) = saved(logdir).values()
    return embedding


def points(count=6, width=3, seed=0):
    return np.random.default_rng(seed).standard_normal((count, width)).astype(np.float32)


def pictures(*shape):
    return np.random.default_rng(1).integers(0, 256, shape, dtype=np.uint8)


def grid(images, columns, rows):
    """A sprite laid out by hand."""
    height, width = images.shape[1:3]
    sheet = np.zeros((rows * height, columns * width, *images.shape[3:]), np.uint8)
    for index, image in enumerate(images):
        row, column = divmod(index, columns)
        sheet[row * height : (row + 1) * height, column * width : (column + 1) * width] = image
    return Image.fromarray(sheet)


def files_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
