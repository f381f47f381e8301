"""A golden goes stale when a file changes that its builder read, however it read it."""

import json
import os
import py_compile
import shutil
import sqlite3
from pathlib import Path

import h5py
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from persistor import load_fixture
from tests.workspace import manifest, tree, write

START = """
import glob, multiprocessing, os, sqlite3, subprocess, numpy as np, tensorflow as tf
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
def times(factor):
    return tf.function(lambda x: x * float(factor), input_signature=[tf.TensorSpec([2])])
def traced(read):
    return tf.function(lambda x: x * read(), input_signature=[tf.TensorSpec([2])])
def first_record(path):
    return next(iter(tf.data.TextLineDataset([path]))).numpy()
def restored(prefix):
    tf.train.Checkpoint(w=(w := tf.Variable(0.0))).read(prefix)
    return w.numpy()
def in_fork(path):
    read, write = multiprocessing.Pipe()
    multiprocessing.get_context("fork").Process(target=lambda: write.send(np.load(path))).start()
    return read.recv() if read.poll(60) else None
def first_id(path):
    words = tf.lookup.TextFileInitializer(path, tf.string, -2, tf.int64, -1)
    return tf.lookup.StaticHashTable(words, -1).lookup(tf.constant("a")).numpy()
def in_session(path):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        name = tf.compat.v1.placeholder(tf.string, [])
        return session.run(tf.io.read_file(name), {name: path})
"""
ONES = "inputs: {x: {value: [1, 1]}}"


def text(path):
    return lambda value: write(path, str(value))


def array(path):
    return lambda value: (Path(path).parent.mkdir(exist_ok=True), np.save(path, np.float32(value)))


def vocabulary(path):
    return lambda line: write(path, "".join(f"{number}\n" for number in range(line)) + "a\n")


def behind_link(value):
    if not Path("link").is_symlink():
        Path("real/inner").mkdir(parents=True)
        Path("link").symlink_to("real/inner")
    text("real/up")(value)


def hdf5(value, path="w.h5"):
    with h5py.File(path, "w") as file:
        file["w"] = value


def saved_model(value):
    module = tf.Module()
    module.w = tf.Variable(float(value))
    graph = Path("saved/saved_model.pb")
    before = graph.read_bytes() if graph.exists() else None
    tf.saved_model.save(module, "saved")
    if before:  # Only the variables change.
        graph.write_bytes(before)
    Path("saved/fingerprint.pb").unlink()


def checkpoint(prefix):
    return lambda value: tf.train.Checkpoint(w=tf.Variable(float(value))).write(prefix)


def database(value):
    connection = sqlite3.connect("w.db")
    connection.execute(f"pragma user_version = {value}")
    connection.close()


def files(folder):
    return lambda count: [write(f"{folder}/{number}.txt", "") for number in range(count)]


READERS = {
    "numpy": ("times(np.load('w.npy'))", array("w.npy")),
    "memory_map": ("times(np.load('m.npy', mmap_mode='r+'))", array("m.npy")),
    "outside": ("times(np.load('../common/w.npy'))", array("../common/w.npy")),
    "thread": ("times(ThreadPoolExecutor().submit(np.load, 't.npy').result())", array("t.npy")),
    "traced": ("traced(lambda: np.load('traced.npy'))", array("traced.npy")),
    "hdf5": ("times(__import__('h5py').File('w.h5')['w'][()])", hdf5),
    "gfile": ("times(tf.io.gfile.GFile('g.txt').read())", text("g.txt")),
    "eager_op": ("times(tf.io.read_file('e.txt').numpy())", text("e.txt")),
    "function": (
        "times(tf.function(tf.io.read_file)(tf.constant('f.txt')).numpy())",
        text("f.txt"),
    ),
    "session": ("times(in_session('s.txt'))", text("s.txt")),
    "dataset": ("times(first_record('d.txt'))", text("d.txt")),
    "saved_model": ("times(tf.saved_model.load('saved').w.numpy())", saved_model),
    "checkpoint": ("times(restored('ckpt/a'))", checkpoint("ckpt/a")),
    "variable": (
        "times(tf.train.load_variable('ckpt/b', 'w/.ATTRIBUTES/VARIABLE_VALUE'))",
        checkpoint("ckpt/b"),
    ),
    "sqlite": (
        "times(*sqlite3.connect('w.db').execute('pragma user_version').fetchone())",
        database,
    ),
    "process": ("times(subprocess.check_output(['cat', 'p.txt']))", text("p.txt")),
    "process_cwd": ("times(subprocess.check_output(['cat', 'c'], cwd='sub'))", text("sub/c")),
    "shell": ("times(subprocess.check_output('cat <\"s h\"|cat', shell=True))", text("s h")),
    "shell_glob": ("times(os.popen('cat parts/*.txt').read())", text("parts/a.txt")),
    "odd_space": ("times(np.load('10.15\\u202fAM.npy'))", array("10.15\u202fAM.npy")),
    "not_utf8": ("times(open(b'caf\\xe9').read())", text("caf\udce9")),
    "new_folder": (
        "times(3 if os.path.isdir('new') else 2)",
        lambda value: value == 3 and Path("new").mkdir(),
    ),
    "removed_folder": (
        "times(2 if Path('old').is_dir() else 3)",
        lambda value: Path("old").mkdir() if value == 2 else Path("old").rmdir(),
    ),
    "table": ("times(first_id('words'))", vocabulary("words")),
    "keras_lookup": (
        "times(tf.keras.layers.StringLookup(vocabulary='voc')('a').numpy() - 1)",
        vocabulary("voc"),
    ),
    "hdf5_append": (
        "times(__import__('h5py').File('a.h5', 'a')['w'][()])",
        lambda v: hdf5(v, "a.h5"),
    ),
    "fork": ("times(in_fork('fork.npy'))", array("fork.npy")),
    "behind_link": ("times(open('link/../up').read())", behind_link),
    "file_url": ("times(tf.io.gfile.GFile(f'file://{os.getcwd()}/u').read())", text("u")),
    "size": ("times(os.path.getsize('size'))", lambda value: write("size", "x" * value)),
    "missing_glob": (
        "times(2 + len(glob.glob('extra/*.txt')))",
        lambda value: files("extra")(value - 2),
    ),
    "missing_walk": ("times(2 + len(list(os.walk('more'))))", lambda v: files("more")(v - 2)),
    "deep_glob": (
        "times(len(tf.io.gfile.glob('sets/*/x')))",
        lambda count: [write(f"sets/{number}/x", "") for number in range(count)],
    ),
    "project_glob": (
        "times(len(list(Path().glob('w_?'))))",
        lambda count: [write(f"w_{number}", "") for number in range(count)],
    ),
    "listdir": ("times(len(os.listdir('listed')))", files("listed")),
    "glob": ("times(len(glob.glob('globbed/*.txt')))", files("globbed")),
    "rglob": ("times(len(list(Path('deep').rglob('*.txt'))))", files("deep/down")),
    "gfile_glob": ("times(len(tf.io.gfile.glob('matched/*')))", files("matched")),
    "optional": (
        "times(3 if os.path.exists('flag') else 2)",
        lambda value: value == 3 and write("flag", ""),
    ),
}


@pytest.fixture(autouse=True)
def project(persistor, tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")


def builders(**bodies):
    write("b.py", START + "".join(f"def b_{n}(): return {body}\n" for n, body in bodies.items()))
    manifest(
        *(f"name: {name}, builder: b.py:b_{name}, {ONES}, allow_weak: true" for name in bodies)
    )


def factor(name):
    return load_fixture(f"golden/{name}").predictions["output"][0]


def opened(name):
    return list(json.loads(Path(f"golden/{name}/fixture.json").read_text())["sources"]["opened"])


def stale(persistor):
    return {name for name, status in persistor("list").statuses.items() if status != "unchanged"}


def test_each_way_of_reading_makes_only_its_own_golden_stale(persistor):
    builders(**{name: body for name, (body, _) in READERS.items()})
    for _, save in READERS.values():
        save(2)
    outcome = persistor("generate", "-j", 1)
    assert outcome.status == 0, outcome.text
    assert stale(persistor) == set()
    for count, (_, save) in enumerate(READERS.values(), 1):
        save(3)
        assert stale(persistor) == set(list(READERS)[:count])
    assert set(persistor("generate", "-j", 1).statuses.values()) == {"updated"}
    assert {name: factor(name) for name in READERS} == dict.fromkeys(READERS, 3)
    assert (opened("numpy"), opened("outside")) == (["w.npy"], ["../common/w.npy"])


def test_a_picture_that_opencv_reads_is_recorded(persistor):
    pytest.importorskip("cv2")
    Image.new("L", (1, 1), 2).save("w.png")
    builders(m="times(__import__('cv2').imread('w.png').max())")
    assert persistor("generate").status == 0
    assert opened("m") == ["w.png"]


def test_what_a_shared_module_reads_as_it_is_imported_counts_for_every_entry(persistor):
    write("../lib/settings.py", "import functools\nW = open('w.txt').read()")
    py_compile.compile("../lib/settings.py")  # Python then opens only the bytecode.
    write("w.txt", "2")
    use = "(__import__('sys').path.append('../lib'), times(__import__('settings').W))[1]"
    builders(first=use, other="times(1)", second=use)
    assert persistor("generate", "-j", 1).status == 0
    assert opened("first") == opened("second") == ["../lib/settings.py", "w.txt"]
    assert opened("other") == []


def test_what_an_installed_module_reads_as_it_is_imported_counts_for_every_entry(persistor):
    write("site-packages/installed.py", "W = open('w.txt').read()")
    write("w.txt", "2")
    use = "(__import__('sys').path.append('site-packages'), times(__import__('installed').W))[1]"
    builders(first=use, second=use)
    assert persistor("generate", "-j", 1).status == 0
    assert opened("first") == opened("second") == ["w.txt"]


def test_a_custom_object_is_watched_while_keras_runs_it(persistor):
    write("layer.py", """
        import keras, numpy as np
        class Scale(keras.layers.Layer):
            def call(self, x):
                return x * np.load("w.npy")
    """)  # fmt: skip
    array("w.npy")(2)
    layer = {}
    exec(Path("layer.py").read_text(), layer)
    keras = layer["keras"]
    keras.Sequential([keras.Input([2], name="x"), layer["Scale"]()]).save("m.keras")
    manifest(
        "name: m, model: m.keras, custom_objects: {Scale: 'layer.py:Scale'}, cases: {a: , b: }"
    )
    outcome = persistor("generate", "-j", 1)
    assert outcome.status == 0, outcome.text
    assert opened("m/a") == opened("m/b") == ["w.npy"]


def test_what_a_builder_writes_and_unrelated_files_leave_it_up_to_date(persistor):
    builders(
        log="(open('log.txt', 'a').write('x'), times(2))[1]",
        round_trip="(np.save('own.npy', 2), times(np.load('own.npy')))[1]",
        saves="times(restored(tf.train.Checkpoint(w=tf.Variable(2.0)).write('out/c')))",
        folder="(os.path.isdir('logs'), Path('logs').mkdir(exist_ok=True), times(2))[2]",
        beside="times(sum(map(np.load, Path().rglob('part*.npy'))))",
    )
    array("part1.npy")(2), write(".git/HEAD", "")
    assert persistor("generate", "-j", 1).status == 0
    assert [opened(name) for name in ("log", "round_trip", "saves", "folder")] == [[]] * 4
    write("report.xml", ""), write(".git/index", ""), write("unused.py", ""), os.utime("part1.npy")
    assert stale(persistor) == set()
    array("part2.npy")(1)
    assert stale(persistor) == {"beside"}


def test_a_moved_project_stays_up_to_date_and_a_removed_file_does_not(persistor, monkeypatch):
    builders(m="times(np.load(Path(__file__).with_name('w.npy')))")
    array("w.npy")(2)
    persistor("generate")
    assert str(Path.cwd()).encode() not in tree("golden")["m/fixture.json"]
    shutil.copytree(".", "../elsewhere/copy")
    monkeypatch.chdir("../elsewhere")
    assert persistor("list", "-m", "copy/models.yaml", "--strict").status == 0
    Path("copy/w.npy").unlink()
    assert "the model changed (w.npy)" in persistor("list", "-m", "copy/models.yaml").out


def test_a_file_that_changes_after_it_was_read_is_not_recorded_as_read(persistor):
    builders(m="(times(open('w.txt').read()), os.system('echo 30 > w.txt'))[0]")
    write("w.txt", "2")
    assert "w.txt changed during the run" in persistor("generate")["m"]["message"]
    assert not Path("golden/m").exists()


def test_a_module_is_compiled_from_its_source_whatever_bytecode_is_cached(persistor):
    before = write("gain.py", "K = 2").stat()
    py_compile.compile("gain.py", invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP)
    os.utime(write("gain.py", "K = 7"), ns=(before.st_atime_ns, before.st_mtime_ns))
    builders(m="times(__import__('gain').K)")
    persistor("generate")
    assert factor("m") == 7


def test_a_stale_golden_signs_off_no_target(persistor):
    builders(m="times(np.load('w.npy'))")
    write("t.py", "def run(model, inputs, outputs): return {'output': inputs['x'] * 2}")
    manifest("name: m, builder: b.py:b_m, targets: {t: {runtime: 't.py:run'}}")
    array("w.npy")(2)
    persistor("generate")
    assert persistor("check", "--target", "t").status == 0
    array("w.npy")(3)
    outcome = persistor("check", "--target", "t")
    assert (outcome.status, "stale: the model changed (w.npy)" in outcome.out) == (1, True)
