"""Shows Keras a file under the ending, or with the configuration, that it can load."""

import contextlib
import json
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

import h5py

from persistor.models.keras.formats import CONFIG_FILE, Format
from persistor.models.keras.types import (
    Config,
)


@contextlib.contextmanager
def staged(path: Path, ending: str, config: Config | None = None) -> Iterator[Path]:
    """The file under the ending that Keras expects of its content, with `config` for its own."""
    if config is None and (path.is_dir() or path.name.endswith(ending)):
        yield path
        return
    with tempfile.TemporaryDirectory(prefix="persistor-") as folder:
        stand_in = Path(folder) / f"model{ending}"
        if config is not None:
            _copy_with_config(path, stand_in, json.dumps(config))
        else:
            try:
                stand_in.symlink_to(path.resolve())
            except OSError:
                shutil.copyfile(path, stand_in)
        yield stand_in


def _copy_with_config(path: Path, copy: Path, config: str) -> None:
    if path.is_dir():
        shutil.copytree(path, copy, copy_function=shutil.copyfile)
        (copy / CONFIG_FILE).write_text(config)
    elif copy.suffix == Format.HDF5.value:
        shutil.copyfile(path, copy)
        with h5py.File(copy, "r+") as file:
            file.attrs["model_config"] = config
    else:
        with zipfile.ZipFile(path) as old, zipfile.ZipFile(copy, "w") as new:
            new.writestr(CONFIG_FILE, config)
            for name in (name for name in old.namelist() if name != CONFIG_FILE):
                with old.open(name) as source, new.open(name, "w", force_zip64=True) as target:
                    shutil.copyfileobj(source, target)
