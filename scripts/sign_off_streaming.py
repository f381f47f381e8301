"""Signs off the two-part conversions of DTLN, a trained speech denoiser, on seconds of speech.

    PERSISTOR_TEST_DATA=/path/to/data python -m scripts.sign_off_streaming FOLDER

It needs the program espeak-ng. It exits 1 unless the authors' float files pass under the default
tolerance, and the copies that drop their state fail. `calibrate` judges their 8-bit files.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

from scripts.sign_off_files import speech

BLOCK, STEP = 512, 128
SENTENCE = "A golden is only worth having if it is exact, and able to fail."
RUNTIME = '''
import numpy as np


def open_part(path):
    """Returns a function from (a block, the state) to (the new block, the new state)."""
    if path.suffix == ".onnx":
        import onnxruntime

        session = onnxruntime.InferenceSession(path)
        names = [port.name for port in session.get_inputs()]
        return lambda *feeds: session.run(None, dict(zip(names, feeds)))
    from ai_edge_litert.interpreter import Interpreter

    lite = Interpreter(str(path))
    lite.allocate_tensors()

    def run(*feeds):
        for port, values in zip(lite.get_input_details(), feeds):
            lite.set_tensor(port["index"], values)
        lite.invoke()
        return [lite.get_tensor(port["index"]) for port in lite.get_output_details()]

    return run


class Denoiser:
    def __init__(self):
        self.parts = None
        self.reset()

    def reset(self):
        self.state = list(np.zeros((2, 1, 2, 128, 2), np.float32))

    def run(self, model, inputs, outputs):
        self.parts = self.parts or [open_part(path) for path in model]
        spectrum = np.fft.rfft(inputs["input_1"])[np.newaxis]
        mask, self.state[0] = self.parts[0](np.float32(abs(spectrum)), self.state[0])
        block = np.float32(np.fft.irfft(spectrum * mask))
        clean, self.state[1] = self.parts[1](block, self.state[1])
        return {outputs[0]: clean}


class Forgetful(Denoiser):
    def run(self, model, inputs, outputs):
        self.reset()
        return super().run(model, inputs, outputs)
'''
# For each target: its files, its runtime, and the status that `check` must give.
TARGETS = {
    "tflite": ("model_{}.tflite", "Denoiser", "passed"),
    "onnx": ("model_{}.onnx", "Denoiser", "passed"),
    "tflite_without_state": ("model_{}.tflite", "Forgetful", "failed"),
    "onnx_without_state": ("model_{}.onnx", "Forgetful", "failed"),
    "quantised": ("model_quant_{}.tflite", "Denoiser", "failed"),
}


def prepare(folder: Path, models: Path) -> None:
    sound = speech(SENTENCE) / 2
    sound += np.random.default_rng(0).normal(0, 0.02, len(sound)).astype(np.float32)
    blocks = np.lib.stride_tricks.sliding_window_view(sound, BLOCK)[::STEP]
    np.save(folder / "blocks.npy", blocks[:, np.newaxis])
    (folder / "denoiser.py").write_text(RUNTIME)
    targets = {
        name: {
            "model": [str(models / file.format(part)) for part in (1, 2)],
            "runtime": f"denoiser.py:{runtime}",
        }
        for name, (file, runtime, _) in TARGETS.items()
    }
    inputs = {"input_1": {"file": "blocks.npy", "per_run": True}}
    entry = {"name": "dtln", "model": str(models / "dtln_saved_model"), "inputs": inputs}
    (folder / "models.yaml").write_text(json.dumps({"models": [entry | {"targets": targets}]}))


def main() -> int:
    if len(sys.argv) != 2 or "PERSISTOR_TEST_DATA" not in os.environ:
        print(__doc__, file=sys.stderr)
        return 2
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    prepare(folder, Path(os.environ["PERSISTOR_TEST_DATA"]).resolve() / "streaming-model")

    def statuses(*words: str) -> dict[str, str]:
        command = [sys.executable, "-m", "persistor", *words, "-j", "1", "--json", "report.json"]
        subprocess.run(command, cwd=folder, check=False)
        results = json.loads((folder / "report.json").read_text())["results"]
        return {result.get("target", ""): result["status"] for result in results}

    statuses("generate")
    checked = statuses("check", "--target", "*")
    calibrated = statuses("calibrate", "--target", "quantised", "--target", "*_without_state")
    is_right = checked == {name: status for name, (_, _, status) in TARGETS.items()}
    return int(
        not is_right or any(s != "failed" for n, s in calibrated.items() if n != "quantised")
    )


if __name__ == "__main__":
    sys.exit(main())
