import shutil
import struct
import subprocess
import tracemalloc
import zipfile

import numpy as np
import pytest
import tensorflow as tf

from persistor.errors import InputError
from persistor.inputs.making import make_input
from persistor.manifest.spec import AudioInput, FileInput, FileRef
from persistor.tensors import STRING, TensorSpec

# Each is exact in 8 bits.
STEREO = np.array([[-1, 0.5], [0, -0.25], [127 / 128, 0.125]])
MONO = STEREO[:, :1]
GUID_END = bytes.fromhex("000000001000800000aa00389b71")


def wav(samples, bits=16, tag=1, extensible=False, before=b"", rate=8000):
    """A file built by hand from the RIFF layout. Tag 1 is PCM, and 3 is float."""
    width, channels = bits // 8, samples.shape[1]
    if tag == 3:
        data = samples.astype(f"<f{width}").tobytes()
    else:
        whole = (int(v * 2 ** (bits - 1)) + 128 * (bits == 8) for v in samples.flat)
        data = b"".join(v.to_bytes(width, "little", signed=bits > 8) for v in whole)
    block = width * channels
    kind = 0xFFFE if extensible else tag
    form = struct.pack("<HHIIHH", kind, channels, rate, rate * block, block, bits)
    if extensible:
        form += struct.pack("<HHIH", 22, bits, 3, tag) + GUID_END
    body = b"WAVE" + chunk(b"fmt ", form) + before + chunk(b"data", data)
    return chunk(b"RIFF", body)


def chunk(name, content):
    return name + struct.pack("<I", len(content)) + content + b"\0" * (len(content) % 2)


@pytest.fixture
def feed(tmp_path):
    def run(*contents, shape=(None, None, None), dtype="float32", **options):
        files = [FileRef(tmp_path / f"{n}.wav", f"{n}.wav") for n in range(len(contents))]
        for file, content in zip(files, contents, strict=True):
            file.path.write_bytes(content)
        spec = TensorSpec("x", np.dtype(dtype), shape)
        return make_input(AudioInput(tuple(files), **options), spec, 0, "e")

    return run


@pytest.mark.parametrize("extensible", [False, True])
@pytest.mark.parametrize(("bits", "tag"), [(8, 1), (16, 1), (24, 1), (32, 1), (32, 3), (64, 3)])
def test_every_sample_format_gives_the_same_floats(feed, bits, tag, extensible):
    content = wav(STEREO, bits, tag, extensible, before=chunk(b"bext", b"odd"))
    np.testing.assert_array_equal(feed(content), STEREO[np.newaxis].astype("float32"), strict=True)


@pytest.mark.parametrize("samples", [40, 60])
def test_samples_are_those_of_decode_wav(feed, samples):
    content = wav(np.random.default_rng(0).uniform(-1, 1, (50, 2)))
    expected = tf.audio.decode_wav(content, desired_samples=samples).audio
    np.testing.assert_array_equal(feed(content, shape=(samples, 2), samples=samples), expected)


@pytest.mark.parametrize(
    ("clip", "shape", "expected"),
    [
        (MONO, (None,), MONO[:, 0]),
        (MONO, (None, None), MONO.T),
        (MONO, (None, 3), MONO.T),
        (MONO, (None, 1), MONO),
        (MONO, (1, 1, None), [MONO.T]),
        (MONO, None, MONO.T),
        (STEREO, (None, 2), STEREO),
        (STEREO, (1, 2, None), [STEREO.T]),
    ],
)
def test_the_inputs_shape_decides_the_axes(feed, clip, shape, expected):
    assert feed(wav(clip), shape=shape).tolist() == np.array(expected).tolist()


def test_several_files_are_a_batch_and_mono_averages(feed):
    batch = feed(wav(STEREO), wav(MONO), shape=(None, 3), mono=True)
    np.testing.assert_array_equal(batch, [STEREO.mean(axis=1), MONO[:, 0]])


@pytest.mark.parametrize(("clip", "bits"), [(STEREO, 16), (MONO, 24), (STEREO, 32)])
@pytest.mark.parametrize(
    "metadata", [b"", chunk(b"LIST", b"INFO"), chunk(b"cue ", b"LIST") + chunk(b"id3 ", b"odd")]
)
def test_a_file_that_was_written_to_a_pipe_gives_exactly_its_samples(feed, clip, bits, metadata):
    content = bytearray(wav(clip, bits) + metadata)
    content[4:8] = content[40:44] = b"\xff" * 4
    np.testing.assert_array_equal(feed(content)[0], clip)


def as_rf64(content):
    data = content[44:]
    sizes = chunk(b"ds64", struct.pack("<QQQI", len(content) + 28, len(data), 0, 0))
    return b"RF64\xff\xff\xff\xffWAVE" + sizes + content[12:40] + b"\xff" * 4 + data


def test_an_rf64_file_ends_where_its_header_says(feed):
    content = as_rf64(wav(STEREO)) + chunk(b"LIST", b"after the samples")
    np.testing.assert_array_equal(feed(content)[0], STEREO)


@pytest.mark.skipif(not shutil.which("sox"), reason="sox is not installed")
@pytest.mark.parametrize("order", ["-L", "-B"])
@pytest.mark.parametrize(
    ("options", "clip"),
    [("-b16", STEREO), ("-b24", STEREO), ("-b24", MONO), ("-b8", STEREO), ("-efloat", MONO)],
)
def test_what_sox_writes_to_a_pipe_is_read_whole(feed, options, clip, order):
    source = f"sox -D -traw -r8000 -esigned -b16 -c{clip.shape[1]} -".split()
    command = [*source, "-twav", order, options, "-"]
    piped = subprocess.run(command, input=wav(clip)[44:], capture_output=True, timeout=60).stdout
    np.testing.assert_array_equal(feed(piped)[0], clip)


def test_floats_slightly_outside_the_range_are_kept(feed):
    np.testing.assert_array_equal(feed(wav(STEREO * 1.5, 32, tag=3))[0], STEREO * 1.5)


def test_a_batch_cannot_mix_sample_rates(feed):
    with pytest.raises(InputError, match=r"0\.wav has 8000 Hz and .*1\.wav has 44100 Hz"):
        feed(wav(MONO), wav(MONO, rate=44100))


@pytest.mark.parametrize(("bits", "tag"), [(8, 1), (16, 1), (24, 1), (32, 3)])
def test_only_the_wanted_samples_of_a_long_file_are_read(tmp_path, bits, tag):
    size = 120 * 2**20
    with (path := tmp_path / "long.wav").open("wb") as file:
        file.write(with_data_size(wav(STEREO, bits, tag), size))
        file.truncate(44 + size)
    source = AudioInput((FileRef(path, path.name),), samples=16000)
    tracemalloc.start()
    try:
        batch = make_input(source, TensorSpec("x", np.dtype("f4"), (1, None, 2)), 0, "e")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 5 * 2**20
    np.testing.assert_array_equal(batch[0, :3], STEREO)


@pytest.mark.parametrize("name", ["a.wav", "a.npy", "a.npz"])
def test_a_wrong_shape_is_refused_before_the_values_are_read(tmp_path, name):
    file, values = FileRef(tmp_path / name, name), np.zeros(2**22, "f4")
    if name == "a.wav":
        file.path.write_bytes(wav(values[:, np.newaxis], 32, tag=3))
    else:
        (np.save if name == "a.npy" else np.savez)(file.path, values)
    source = AudioInput((file,)) if name == "a.wav" else FileInput(file)
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=r"takes shape \[1, 1000\]"):
            make_input(source, TensorSpec("x", np.dtype("f4"), (1, 1000)), 0, "e")
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


def test_a_quiet_start_does_not_hide_floats_of_the_wrong_scale(feed):
    samples = np.zeros((300_000, 2))
    samples[-1, -1] = 20_000
    with pytest.raises(InputError, match="sample of size 20000"):
        feed(wav(samples, 32, tag=3), samples=100)


def with_data_size(content, size):
    return content[:40] + struct.pack("<I", size) + content[44:]


@pytest.mark.parametrize(
    ("content", "options", "words"),
    [
        (wav(STEREO), {"shape": (None, None)}, "`mono: true` averages the channels"),
        (wav(MONO), {"shape": (1, 16000)}, "`samples: 16000` cuts a clip"),
        (wav(MONO), {"rate": 16000}, "has 8000 samples a second"),
        (wav(MONO), {"dtype": "int16"}, "`audio` gives floats"),
        (wav(MONO, 8, tag=7), {}, "compressed, in format 0x0007"),
        (wav(STEREO)[:-4], {}, "is truncated"),
        (with_data_size(wav(STEREO), 400), {}, "is truncated"),
        (as_rf64(wav(STEREO))[:-4], {}, "is truncated"),
        (with_data_size(wav(STEREO), 0x7FFFF000)[:-2], {}, "is truncated"),
        (wav(STEREO * 20_000, 32, tag=3), {}, "must lie in -1..1"),
        (wav(STEREO * np.nan, 64, tag=3), {}, "must lie in -1..1"),
        (wav(STEREO[:0]), {}, "holds no samples"),
        (b"ID3\x04 an MP3 file", {}, "cannot be read as a WAV file"),
        (chunk(b"RIFF", b"WAVE"), {}, "cannot be read as a WAV file"),
        (b"version https://git-lfs.github.com/spec/v1", {}, "Git LFS pointer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_right_is_refused(feed, content, options, words):
    with pytest.raises(InputError) as refusal:
        feed(content, **options)
    assert words in str(refusal.value)


def test_an_input_of_strings_gets_the_wav_itself(feed):
    assert feed(wav(MONO), shape=(), dtype=object).item() == wav(MONO)


def from_file(path, shape=()):
    return make_input(FileInput(FileRef(path, path.name)), TensorSpec("x", STRING, shape), 0, "e")


@pytest.mark.parametrize("content", [b"\xff\r\n\0\0", b"", b"<html>", b"PK not an archive"])
def test_file_gives_an_input_of_strings_any_files_bytes(tmp_path, content):
    (path := tmp_path / "raw.bin").write_bytes(content)
    assert from_file(path).tolist() == content
    assert from_file(path, (None, 1)).tolist() == [[content]]


def test_numpys_files_still_give_their_arrays_and_other_archives_their_bytes(tmp_path):
    for save in (np.save, np.savez):
        with (path := tmp_path / "words.dat").open("wb") as file:
            save(file, np.array(["a", "b"]))
        assert from_file(path, (None,)).tolist() == [b"a", b"b"]
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("document.xml", "")
    assert from_file(path).item() == path.read_bytes()
