import json
from pathlib import Path

import pytest
import tensorflow as tf
from PIL import Image, ImageDraw

from persistor.files import file_digest
from tests.workspace import manifest, placeholder, save_graph


def draw(colour):
    drawing = Image.new("RGBA", (8, 8))
    ImageDraw.Draw(drawing).rectangle((2, 2, 5, 5), colour)
    drawing.save("a.png")
    return file_digest(Path("a.png"))


@pytest.mark.parametrize(("colour", "state"), [("black", "stale"), ("red", "up to date")])
def test_an_earlier_releases_golden_is_stale_if_its_drawing_was_erased(persistor, colour, state):
    save_graph("m.pb", lambda: tf.sin(placeholder((1, 8, 8, 3)), name="y"))
    manifest("name: a, model: m.pb, inputs: {x: {image: a.png, preprocess: hub}}")
    first = draw("red")
    assert persistor("generate").status == 0
    path = Path("golden/a/fixture.json")
    record = json.loads(path.read_text().replace(first, draw(colour)))
    del record["owner"]
    path.write_text(json.dumps(record))
    assert state in persistor("list").out
