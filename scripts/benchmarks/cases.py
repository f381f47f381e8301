import uuid
from pathlib import Path

from PIL import Image

from benchmarks.timing import PERSISTOR, Row, at_most, run, seconds, stock, write_manifest

CASES, MOST = 50, 1.3
SCRIPTS = Path(__file__).parent.parent
SIZES = "stock_sizes.py"


def measure(scratch: Path) -> list[Row]:
    (scratch / "photos").mkdir()
    with Image.open(SCRIPTS / "photos/coffee.png") as photo:
        for number in range(CASES):
            photo.convert("RGB").rotate(7 * number).save(scratch / f"photos/{number}.jpg")
    run(stock("make_mobilenet", file=SIZES), scratch)
    keys = "storage: binary, inputs: {input: {each: photos/*.jpg, preprocess: hub}}"
    builder = f"builder: '{SCRIPTS}/builders/mobilenet.py:classifier', outputs: [probabilities]"
    write_manifest(
        scratch, [f"name: keras, model: mobilenet.keras, {keys}", f"name: graph, {builder}, {keys}"]
    )
    return [
        _row(scratch, "keras", "Keras's MobileNetV2"),
        _row(scratch, "graph", "the narrow MobileNetV2 graph", SCRIPTS / "builders"),
    ]


def _row(scratch: Path, name: str, model: str, *arguments: Path) -> Row:
    generate = (*PERSISTOR, "generate", name, "-j", "1")
    ours, baseline = seconds(
        lambda: run([*generate, "--golden", uuid.uuid4().hex], scratch),
        lambda: run(stock(f"{name}_cases", uuid.uuid4().hex, *arguments, file=SIZES), scratch),
    )
    work = f"{CASES} cases of {model}, against one script with `np.save`"
    return at_most(work, ours, baseline, MOST)
