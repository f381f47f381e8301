"""A user's function `(model, inputs, outputs)`, or a class or object with such a method `run`."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from persistor.errors import ModelError, listed
from persistor.manifest.recipe import CodeRef
from persistor.runtimes.protocol import UnsupportedError
from persistor.targets.engines.protocol import Engine, Order
from persistor.tensors import Arrays, as_array
from persistor.user_code import forget_user_code, load_object, user_fault


class Function(Engine):
    def __init__(self, code: CodeRef, path: Path | None, order: Order) -> None:
        self._code, self._path, self._outputs = code, path, list(order.outputs)
        forget_user_code()
        given = load_object(code.file.path, code.name)
        try:
            made = given() if isinstance(given, type) else given
        except (Exception, SystemExit) as error:
            raise ModelError(user_fault(code.file.path, error)) from error
        self._function = getattr(made, "run", made)
        if not callable(self._function):
            raise ModelError(
                f"'{code.name}' is a {type(made).__name__}. A target's runtime is a function "
                "(model, inputs, outputs), or a class or object with such a method `run`."
            )

    def run(self, feeds: Arrays) -> Arrays:
        copies = {name: np.array(values) for name, values in feeds.items()}
        try:
            given = self._function(self._path, copies, list(self._outputs))
        except (UnsupportedError, MemoryError):
            raise
        except (Exception, SystemExit) as error:
            raise ModelError(user_fault(self._code.file.path, error)) from error
        if not isinstance(given, Mapping):
            raise ModelError(
                f"'{self._code.name}' gave a {type(given).__name__}. "
                f"It must give a dict of arrays by name, for {listed(self._outputs)}."
            )
        # It may use the same buffers on its next run.
        return {str(name): as_array(values, name).copy() for name, values in given.items()}

    def close(self) -> None:
        forget_user_code()
