"""A .tflite file, on LiteRT's interpreter."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import TypedDict

import numpy as np

from persistor.errors import did_you_mean, import_extra, listed
from persistor.targets.engines.protocol import Engine, Order, native_faults
from persistor.targets.ports import MisfitError, Port, Quantisation
from persistor.tensors import STRING, Arrays, as_array

_DEFAULT_SIGNATURE = "serving_default"
_DELEGATE_FAULT = "(TfLiteXNNPackDelegate) failed to prepare"


class _Details(TypedDict):
    name: str
    index: int
    dtype: type[np.generic]
    shape: np.ndarray
    shape_signature: np.ndarray
    quantization: tuple[float, int]


class LiteRt(Engine):
    def __init__(self, path: Path, order: Order) -> None:
        litert = import_extra("ai_edge_litert.interpreter", "litert")
        self._open = functools.partial(litert.Interpreter, model_path=str(path), num_threads=1)
        self._plain_kernels = litert.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        self._label, self._is_used = path.name, False
        with native_faults(f"LiteRT cannot open {path.name}"):
            self._interpreter = lite = self._open()
            self._key = _signature(list(lite.get_signature_list()), order, path.name)
            if self._key is None:
                self._fed = _by_name(lite.get_input_details())
                self._fetched = _by_name(lite.get_output_details())
            else:
                runner = lite.get_signature_runner(self._key)
                self._fed, self._fetched = runner.get_input_details(), runner.get_output_details()
            self._has_resources = any(t["dtype"] is np.object_ for t in lite.get_tensor_details())
        self.inputs = [_port(name, details) for name, details in self._fed.items()]
        self.outputs = [_port(name, details) for name, details in self._fetched.items()]

    def run(self, feeds: Arrays) -> Arrays:
        with native_faults(f"LiteRT cannot run {self._label}"):
            self._forget_last_run()
            try:
                given = self._invoke(feeds)
            except RuntimeError as error:
                if _DELEGATE_FAULT not in str(error):
                    raise
                self._do_without_delegate(str(error))
                given = self._invoke(feeds)
        return {name: as_array(values, name) for name, values in given.items()}

    def _do_without_delegate(self, fault: str) -> None:
        """XNNPACK takes on some ops of older files, and then refuses them."""
        self._open = functools.partial(
            self._open, experimental_op_resolver_type=self._plain_kernels
        )
        self._interpreter = self._open()
        self.notes = (
            "it ran on LiteRT's plain kernels, as an app would have to, since the default delegate "
            f"refuses it: {fault.partition('Node number')[0].strip() or fault}",
        )

    def _forget_last_run(self) -> None:
        """Recurrent layers keep their state. Nothing resets one that is held in a resource."""
        if self._is_used and self._has_resources:
            self._interpreter = self._open()
        elif self._is_used:
            self._interpreter.reset_all_variables()
        self._is_used = True

    def _invoke(self, feeds: Arrays) -> Mapping[str, np.ndarray]:
        lite = self._interpreter
        if self._key is not None:
            return lite.get_signature_runner(self._key)(**feeds)
        for name, values in feeds.items():
            lite.resize_tensor_input(self._fed[name]["index"], np.array(values.shape, np.int32))
        lite.allocate_tensors()
        for name, values in feeds.items():
            lite.set_tensor(self._fed[name]["index"], values)
        lite.invoke()
        return {name: lite.get_tensor(details["index"]) for name, details in self._fetched.items()}


def _signature(keys: list[str], order: Order, label: str) -> str | None:
    wanted = order.target.signature
    if wanted is None and len(keys) < 2:
        return next(iter(keys), None)
    chosen = wanted or order.recipe.signature or _DEFAULT_SIGNATURE
    if chosen not in keys:
        raise MisfitError(
            f"{label} has no signature '{chosen}'.{did_you_mean(chosen, keys)} "
            f"Its signatures, for the target's `signature`: {listed(keys)}.",
            order.target.place("signature"),
        )
    return chosen


def _by_name(tensors: list[_Details]) -> dict[str, _Details]:
    """The format lets tensors share a name, or have none."""
    names = [details["name"] for details in tensors]
    return {
        name if name and names.count(name) == 1 else f"{name}#{number}": details
        for number, (name, details) in enumerate(zip(names, tensors, strict=True))
    }


def _port(name: str, details: _Details) -> Port:
    dtype = STRING if details["dtype"] is np.bytes_ else np.dtype(details["dtype"])
    scale, zero_point = details["quantization"]
    return Port(
        name,
        dtype,
        tuple(None if size < 0 else int(size) for size in details["shape_signature"]),
        (details["name"],),
        Quantisation(scale, zero_point) if scale and dtype.kind in "iu" else None,
    )
