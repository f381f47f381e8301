"""Reads and writes projector_config.pbtxt without importing TensorBoard."""

import functools
from pathlib import Path
from typing import TYPE_CHECKING

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

from persistor.errors import InputError
from persistor.files import decode_text, shown, write_atomically

if TYPE_CHECKING:
    from tensorboard.plugins.projector.projector_config_pb2 import EmbeddingInfo, ProjectorConfig

CONFIG_FILE = "projector_config.pbtxt"

_SCHEMA = """
name: "projector_config.proto" syntax: "proto3"
message_type {
  name: "Sprite"
  field { name: "image_path" number: 1 type: TYPE_STRING }
  field { name: "single_image_dim" number: 2 type: TYPE_UINT32 label: LABEL_REPEATED }
}
message_type {
  name: "Embedding"
  field { name: "tensor_name" number: 1 type: TYPE_STRING }
  field { name: "metadata_path" number: 2 type: TYPE_STRING }
  field { name: "bookmarks_path" number: 3 type: TYPE_STRING }
  field { name: "tensor_shape" number: 4 type: TYPE_UINT32 label: LABEL_REPEATED }
  field { name: "sprite" number: 5 type_name: "Sprite" }
  field { name: "tensor_path" number: 6 type: TYPE_STRING }
}
message_type {
  name: "ProjectorConfig"
  field { name: "model_checkpoint_path" number: 1 type: TYPE_STRING }
  field { name: "embeddings" number: 2 type_name: "Embedding" label: LABEL_REPEATED }
  field { name: "model_checkpoint_dir" number: 3 type: TYPE_STRING }
}
"""


def read_config(logdir: Path) -> "ProjectorConfig":
    """The folder's ProjectorConfig, or an empty one."""
    path, config = logdir / CONFIG_FILE, _config_class()()
    if not path.exists():
        return config
    try:
        return text_format.Merge(decode_text(path.read_bytes()), config)
    except (text_format.ParseError, UnicodeError) as error:
        raise InputError(
            f"{shown(path)} cannot be read ({str(error).rstrip('.')}), and writing it anew would "
            "lose what it lists. Mend or remove it, or choose another folder."
        ) from error


def write_config(logdir: Path, config: "ProjectorConfig") -> None:
    write_atomically(logdir / CONFIG_FILE, text_format.MessageToBytes(config, as_utf8=False))


def fresh_entry(config: "ProjectorConfig", name: str) -> "EmbeddingInfo":
    """An empty entry for `name`, in the place of the old one if there was one."""
    entries = config.embeddings
    places = [i for i, entry in enumerate(entries) if entry.tensor_name in (name, f"{name}:0")]
    for place in reversed(places[1:]):
        del entries[place]
    entry = entries[places[0]] if places else entries.add()
    entry.Clear()
    entry.tensor_name = name
    return entry


def listed_files(config: "ProjectorConfig") -> set[str]:
    return {
        path
        for entry in config.embeddings
        for path in (entry.tensor_path, entry.metadata_path, entry.sprite.image_path)
    }


@functools.cache
def _config_class() -> "type[ProjectorConfig]":
    pool = descriptor_pool.DescriptorPool()
    pool.Add(text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto()))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("ProjectorConfig"))
