"""An OpenVINO IR, or any other file that OpenVINO reads, on its CPU device."""

from pathlib import Path
from typing import TYPE_CHECKING

from persistor.runtimes.libraries import import_openvino
from persistor.targets.engines.protocol import Engine, Order, native_faults
from persistor.targets.ports import Port
from persistor.tensors import STRING, Arrays, as_array

if TYPE_CHECKING:
    from openvino import ConstOutput

# Left to itself it computes in bfloat16 on a CPU that can, and a verdict would depend on the CPU.
_SETTINGS = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}


class OpenVino(Engine):
    def __init__(self, path: Path, order: Order) -> None:
        core = import_openvino().Core()
        self._label = path.name
        with native_faults(f"OpenVINO cannot open {path.name}"):
            compiled = core.compile_model(core.read_model(path), "CPU", _SETTINGS)
            self._request = compiled.create_infer_request()
        self.inputs = [_port(port, f"input#{n}") for n, port in enumerate(compiled.inputs)]
        self.outputs = [_port(port, f"output#{n}") for n, port in enumerate(compiled.outputs)]
        self._numbers = {port.name: number for number, port in enumerate(self.inputs)}

    def run(self, feeds: Arrays) -> Arrays:
        fed = {
            self._numbers[name]: values.astype(bytes) if values.dtype == STRING else values
            for name, values in feeds.items()
        }
        with native_faults(f"OpenVINO cannot run {self._label}"):
            self._request.reset_state()
            given = self._request.infer(fed, share_inputs=False)
        return {port.name: as_array(given[n], port.name) for n, port in enumerate(self.outputs)}


def _port(port: "ConstOutput", fallback: str) -> Port:
    name, *aliases = sorted(port.get_names(), key=lambda n: (len(n), n)) or [fallback]
    sizes, element = port.get_partial_shape(), port.get_element_type()
    shape = None
    if sizes.rank.is_static:
        shape = tuple(size.get_length() if size.is_static else None for size in sizes)
    dtype = STRING if element.get_type_name() == "string" else element.to_dtype()
    return Port(name, dtype, shape, tuple(aliases))
