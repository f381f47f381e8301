from persistor.errors import did_you_mean, listed
from persistor.fixtures import causes
from persistor.fixtures.causes import Caveat
from persistor.reports.sentences import sentence, words

_JAVA = "Deeplearning4j's reader cannot read '{}': "
_CAVEATS = {
    Caveat.GRAPH_IS_LFS_POINTER: (
        "the fixture's graph {} is a Git LFS pointer (run `git lfs pull`)."
    ),
    Caveat.INTERMEDIATES_NOT_DOWNLOADED: (
        "the intermediates {} are skipped, because the folder has only a download link for "
        "each (a .resource_reference file), and persistor does not download intermediates."
    ),
    Caveat.INTEGERS_STORED_AS_DOUBLES: "the integers of {} were stored as doubles, so only their "
    "first 53 bits are compared.",
    Caveat.DTYPES_GUESSED: "{}: exported as float32, because no dtype is stored, but every value "
    "is a whole number. If float32 is wrong, add a line to the fixture's `dtypes` file.",
    Caveat.ONLY_SHAPES_COMPARED: "only shapes are compared, because an output is random.",
    Caveat.CONSTANT_OUTPUTS: "the converter made every output a constant, so this test could "
    "hardly fail.",
    Caveat.JAVA_COMPLEX: _JAVA + "it has no complex types, so the values are in a .npy file.",
    Caveat.JAVA_UNUSUAL_STRINGS: _JAVA + "it takes no strings with line breaks or raw bytes, and "
    "no empty one at the end, so the values are in a .json file.",
    Caveat.JAVA_LARGE_UINT64: _JAVA + "it drops a uint64 array with a value of 2^63 or more.",
    Caveat.JAVA_ESCAPED_NAME: _JAVA + "it does not find a file whose name has % escapes.",
    Caveat.JAVA_NAME_LIKE_AN_INDEX: _JAVA
    + "it reads a dot and digits at the end of a name as an output's index.",
    Caveat.JAVA_TWO_DTYPES: _JAVA + "an input and an output have this name, but different dtypes.",
}
_SIZE_REMEDIES = {
    ".pb": "Set `store_graph: false` in the manifest entry (`check` and targets need no graph)",
    ".csv": (
        "Set `storage: binary` in the manifest entry, use a smaller batch or fewer intermediates"
    ),
}


@words
def _damaged(cause: causes.Damaged) -> str:
    files = listed(map(str, cause.files), 3)
    return f"{cause.subject} is damaged: {files}. Restore the files, or run `persistor generate`."


@words
def _unknown_tensor(cause: causes.UnknownTensor) -> str:
    return f"the golden has no such tensor.{did_you_mean(cause.name, cause.known)}"


@words
def _environment_change(cause: causes.EnvironmentChange) -> str:
    """Returns a phrase such as `tensorflow 2.21.0 is now 2.22.0`."""
    name = {"cpu": "CPU ", "settings": "setting "}.get(cause.group, "") + cause.key
    before, after = ("unset" if value is None else value for value in (cause.before, cause.after))
    if isinstance(before, list) and isinstance(after, list):
        lost = [f"-{item}" for item in before if item not in after]
        gained = [f"+{item}" for item in after if item not in before]
        return " ".join([name, *lost, *gained])
    return f"{name} {before} is now {after}"


@words
def _fixture_warning(cause: causes.FixtureWarning) -> str:
    return _CAVEATS[cause.caveat].format(listed(cause.names, 3))


@words
def _large_files(cause: causes.LargeFiles) -> str:
    files = listed((f"{path} takes {size / 1e6:,.0f} MB" for path, size in cause.sizes), 3)
    remedy = _SIZE_REMEDIES.get(cause.ending, "Use a smaller batch or fewer intermediates")
    return (
        f"{files}. GitHub warns of a file over 50 MB and refuses one over 100 MB. "
        f"{remedy}, or keep such files in Git LFS."
    )


@words
def _export_name_taken(cause: causes.ExportNameTaken) -> str:
    return (
        f"the fixture '{cause.other}' is exported as {cause.path} too, so one export would "
        "overwrite the other. Rename one of the two fixtures."
    )


@words
def _export_fails_on_tensorflow(cause: causes.ExportFailsOnTensorFlow) -> str:
    return f"TensorFlow itself does not pass this test. {sentence(cause.failure)}"


@words
def _export_fails_on_onnx_runtime(cause: causes.ExportFailsOnOnnxRuntime) -> str:
    hint = "\nONNX's tests compare every value: they have no `mismatch` or `compare` option."
    details = sentence(cause.failure) + (hint if cause.is_stricter else "")
    part = f"run {cause.run} of this test" if cause.run else "this test"
    return f"not exported, because ONNX Runtime does not pass {part}.\n{details}"


@words
def _op_not_split(cause: causes.OpNotSplit) -> str:
    return (
        f"the node '{cause.node}' ({cause.op}) gets no fixture, because it fails alone: "
        f"{cause.error}"
    )


@words
def _split_into(cause: causes.SplitInto) -> str:
    return f"{cause.folder} holds {cause.fixtures:,} fixtures of {cause.op_types:,} op types."
