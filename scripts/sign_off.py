"""Signs off published conversions of two trained models, and copies of them with a planted bug.

    PERSISTOR_TEST_DATA=/path/to/data python -m scripts.sign_off FOLDER [resnet] [deeplab]

It prints a row for each target. It exits 1 unless the faulty copies fail and all others pass.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import skimage.data
from ai_edge_litert import schema_py_generated as schema
from PIL import Image

PHOTOGRAPHS = (
    *("astronaut.png", "brick.png", "camera.png", "cell.png", "chelsea.png", "clock_motion.png"),
    *("coffee.png", "coins.png", "grass.png", "gravel.png", "horse.png", "hubble_deep_field.jpg"),
    *("ihc.png", "moon.png", "motorcycle_left.png", "motorcycle_right.png", "page.png"),
    *("retina.jpg", "rocket.jpg", "text.png"),
)
# This DeepLab was trained on portraits, so these are crops of the two photographs of a person.
PORTRAITS = {
    "astronaut": ("astronaut.png", (0, 0, 512, 512)),
    "astronaut_bust": ("astronaut.png", (40, 0, 420, 380)),
    "astronaut_face": ("astronaut.png", (100, 0, 350, 250)),
    "camera": ("camera.png", (0, 0, 512, 512)),
    "camera_bust": ("camera.png", (60, 30, 360, 330)),
}
# The thresholds are those that `calibrate` proposes for the two quantised files.
MANIFEST = """
models:
  - name: resnet
    model: {shipped}/pretrainedResnet.h5
    store_graph: false
    inputs:
      input_1: {{each: photos/*, preprocess: resize_only}}
    targets:
      float: {shipped}/pretrainedResnet.tflite
      int8: {{model: {shipped}/pretrainedResnet_quant.tflite, tolerance: &top {{compare: top_k, min: 0.7}}}}
      faulty_float: faulty/pretrainedResnet.tflite
      faulty_int8: {{model: faulty/pretrainedResnet_quant.tflite, tolerance: *top}}
  - name: deeplab
    model: {data}/trained-models/deeplab_dm05_513.pb
    store_graph: false
    storage: binary
    inputs:
      ImageTensor: {{each: portraits/*, preprocess: resize_only, size: 513}}
    outputs: [SemanticPredictions]
    intermediates: [MobilenetV2/MobilenetV2/input]
    targets:
      float: {{model: {shipped}/deeplab_aiseg513_dm05_float.tflite, tolerance: &iou {{compare: iou, min: 0.86}}}}
      uint8: {{model: {shipped}/deeplab_aiseg_quant513.tflite, tolerance: *iou}}
      nchw_pb:
        model: {shipped}/deeplab_nchw.pb
        names: {{MobilenetV2/MobilenetV2/input: MobilenetV2/MobilenetV2/input}}
        tolerance: *iou
      nchw_onnx: {{model: {shipped}/deeplab_nchw.onnx, tolerance: *iou}}
      faulty_float: {{model: faulty/deeplab_aiseg513_dm05_float.tflite, tolerance: *iou}}
"""  # noqa: E501
FAULTY = (
    *("pretrainedResnet.tflite", "pretrainedResnet_quant.tflite"),
    "deeplab_aiseg513_dm05_float.tflite",
)


def with_transposed_kernels(model: bytes) -> bytes:
    """Swaps the rows and columns of each 3 x 3 kernel, as a converter with a layout bug would."""
    data = bytearray(model)
    root = schema.Model.GetRootAs(data)
    graph = root.Subgraphs(0)
    for tensor in map(graph.Tensors, range(graph.TensorsLength())):
        buffer = root.Buffers(tensor.Buffer())
        shape = [tensor.Shape(axis) for axis in range(tensor.ShapeLength())]
        if buffer.DataLength() and len(shape) == 4 and shape[1:3] == [3, 3]:
            kernel = buffer.DataAsNumpy().reshape(*shape[:3], -1)  # A view of `data`.
            kernel[...] = np.swapaxes(kernel, 1, 2).copy()
    return bytes(data)


def prepare(folder: Path, data: Path) -> None:
    shipped, images = data / "shipped-models", Path(skimage.data.data_dir)
    for name in ("photos", "portraits", "faulty"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    for name in PHOTOGRAPHS:
        shutil.copyfile(images / name, folder / "photos" / name)
    for name, (source, box) in PORTRAITS.items():
        Image.open(images / source).crop(box).save(folder / "portraits" / f"{name}.png")
    for name in FAULTY:
        (folder / "faulty" / name).write_bytes(
            with_transposed_kernels((shipped / name).read_bytes())
        )
    (folder / "models.yaml").write_text(MANIFEST.format(data=data, shipped=shipped))


def main() -> int:
    if len(sys.argv) < 2 or "PERSISTOR_TEST_DATA" not in os.environ:
        print(__doc__, file=sys.stderr)
        return 2
    folder, names = Path(sys.argv[1]), sys.argv[2:]
    if folder.exists() and any(folder.iterdir()):
        print(f"{folder} is not empty. Pass a new folder.", file=sys.stderr)
        return 2
    prepare(folder, Path(os.environ["PERSISTOR_TEST_DATA"]).resolve())
    command = [sys.executable, "-m", "persistor"]
    subprocess.run([*command, "generate", *names, "-j", "1"], cwd=folder, check=True)
    words = ["check", *names, "-j", "1", "--target", "*", "--json", "results.json"]
    subprocess.run([*command, *words], cwd=folder, check=False, stdout=subprocess.DEVNULL)
    results = json.loads((folder / "results.json").read_text())["results"]
    is_as_expected = True
    for result in (result for result in results if "/" not in result["name"]):
        figure = result["message"].partition("\n")[0].partition(" It differs")[0]
        print(f"| {result['name']} | {result['target']} | {result['status']} | {figure} |")
        expected = "failed" if result["target"].startswith("faulty") else "passed"
        is_as_expected &= result["status"] == expected
    return int(not is_as_expected)


if __name__ == "__main__":
    sys.exit(main())
