"""A real TensorBoard, and a real browser, on a folder that was moved after it was written."""

import io
import json
import re
import subprocess
import sys
import urllib.parse
import urllib.request

import numpy as np
import pytest
from PIL import Image

from persistor.embeddings import save_as_embedding, save_embedding
from tests.browser import chromium
from tests.projector import grid, pictures, points

LABELS = ["a\tb", "", "é\nè", "日本", " ", "last"]
SHOWN = ["a b", "(empty)", "é è", "日本", "(empty)", "last"]
ODD_TAG = "blöck/C++ & #1 100%25"
NAMES = {"hidden:00000": 0, "embedding": 1, "blöck/C＋＋ ＆ ＃1 100％25:00012": 2}
IMAGES = pictures(6, 5, 7, 3)
FIND_PROJECTOR = """
window.find = (root, name) => root.querySelector(name) ?? [...root.querySelectorAll('*')]
    .map(element => element.shadowRoot && find(element.shadowRoot, name)).find(Boolean);
"""
CHOOSE = "name => find(document, 'vz-projector-data-panel').selectedTensor = name"
HAS_LOADED = """first => {
    const data = find(document, 'vz-projector').originalDataSet;
    return data?.points[0].vector[0] === first && !!data.spriteAndMetadataInfo?.spriteImage;
}"""
POINTS = """find(document, 'vz-projector').originalDataSet.points
    .map(point => [point.metadata.label, [...point.vector]])"""


@pytest.fixture(scope="module")
def projector(tmp_path_factory):
    """The address of the projector plugin."""
    root = tmp_path_factory.mktemp("projector")
    logs = root / "logs"
    (root / "words.tsv").write_text("\n".join(SHOWN), encoding="utf-16")
    grid(IMAGES, 3, 3).save(root / "sprite.png")
    save_embedding(points(seed=0), logs, tag="hidden", metadata=LABELS, images=IMAGES)
    save_as_embedding(points(seed=1), logs / "e.ckpt", root / "words.tsv", root / "sprite.png")
    save_embedding(points(seed=2), logs, tag=ODD_TAG, step=12, metadata=LABELS, images=IMAGES / 255)
    moved = logs.rename(root / "moved")
    command = [sys.executable, "-m", "tensorboard.main", "--logdir", moved, "--load_fast=false"]
    command += ["--host", "127.0.0.1", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            addresses = (re.search(r"http://127.0.0.1:\d+", line) for line in server.stderr)
            yield next(filter(None, addresses))[0] + "/data/plugin/projector"
        finally:
            server.kill()


def fetch(projector, route, **query):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    address = f"{projector}/{route}?{urllib.parse.urlencode({'run': '.', **query})}"
    with opener.open(address, timeout=60) as response:
        return response.read()


def test_tensorboard_lists_each_embedding_once_under_its_clean_name(projector):
    listed = json.loads(fetch(projector, "info"))["embeddings"]
    assert [entry["tensorName"] for entry in listed] == list(NAMES)
    assert all(entry["sprite"]["singleImageDim"] == [7, 5] for entry in listed)


@pytest.mark.parametrize("name", NAMES)
def test_tensorboard_serves_the_same_vectors_labels_and_sprite(projector, name):
    assert fetch(projector, "tensor", name=name) == points(seed=NAMES[name]).tobytes()
    assert fetch(projector, "metadata", name=name).decode().splitlines() == SHOWN
    sprite = Image.open(io.BytesIO(fetch(projector, "sprite_image", name=name)))
    np.testing.assert_array_equal(sprite, grid(IMAGES, 3, 3))


def test_chromium_shows_the_points_under_each_name(projector):
    with chromium() as browser:
        page = browser.new_page()
        page.add_init_script(FIND_PROJECTOR)
        page.goto(f"{projector}/projector_binary.html")
        page.wait_for_function("!!find(document, 'vz-projector')?.dataSet?.spriteAndMetadataInfo")
        for name, seed in NAMES.items():
            page.evaluate(CHOOSE, name)
            page.wait_for_function(HAS_LOADED, arg=float(points(seed=seed)[0, 0]))
            shown = page.evaluate(POINTS)
            assert [label for label, _ in shown] == SHOWN
            np.testing.assert_array_equal([vector for _, vector in shown], points(seed=seed))
            assert page.locator("paper-item", has_text=name).count()
            # It shows progress, and stays open on an error.
            page.locator("#notification-dialog").wait_for(state="hidden")
