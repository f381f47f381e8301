import uuid
from pathlib import Path

from PIL import Image

from benchmarks.timing import PERSISTOR, Row, at_most, faster, run, seconds, stock, write_manifest

CASES, MOST = 50, 1.3
MANY_CASES, LEAST_SPEED_UP = 200, 1.5
SCRIPTS = Path(__file__).parent.parent
SIZES = "stock_sizes.py"


def measure(scratch: Path) -> list[Row]:
    with Image.open(SCRIPTS / "photos/coffee.png") as photo:
        for folder, count in (("photos", CASES), ("many", MANY_CASES)):
            (scratch / folder).mkdir()
            for number in range(count):
                photo.convert("RGB").rotate(7 * number).save(scratch / f"{folder}/{number}.jpg")
    run(stock("make_mobilenet", file=SIZES), scratch)
    keys = "storage: binary, inputs: {input: {each: photos/*.jpg, preprocess: hub}}"
    builder = f"builder: '{SCRIPTS}/builders/mobilenet.py:classifier', outputs: [probabilities]"
    entries = [f"name: keras, model: mobilenet.keras, {keys}", f"name: graph, {builder}, {keys}"]
    many = f"name: many, model: mobilenet.keras, {keys.replace('photos/', 'many/')}"
    write_manifest(scratch, [*entries, many])
    return [
        _row(scratch, "keras", "Keras's MobileNetV2"),
        _row(scratch, "graph", "the narrow MobileNetV2 graph", SCRIPTS / "builders"),
        _two_workers_row(scratch),
    ]


def _two_workers_row(scratch: Path) -> Row:
    def generate(jobs: str) -> None:
        run([*PERSISTOR, "generate", "many", "-j", jobs, "--golden", uuid.uuid4().hex], scratch)

    two, one = seconds(lambda: generate("2"), lambda: generate("1"))
    work = f"{MANY_CASES} cases of Keras's MobileNetV2 at -j 2, against -j 1"
    return faster(work, two, one, LEAST_SPEED_UP)


def _row(scratch: Path, name: str, model: str, *arguments: Path) -> Row:
    generate = (*PERSISTOR, "generate", name, "-j", "1")
    ours, baseline = seconds(
        lambda: run([*generate, "--golden", uuid.uuid4().hex], scratch),
        lambda: run(stock(f"{name}_cases", uuid.uuid4().hex, *arguments, file=SIZES), scratch),
    )
    work = f"{CASES} cases of {model}, against one script with `np.save`"
    return at_most(work, ours, baseline, MOST)
