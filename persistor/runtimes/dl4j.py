"""Deeplearning4j's importer (ND4J), as a Java command that Maven builds from shipped/dl4j."""

import os
import platform
from pathlib import Path

from persistor.runtimes import CommandError
from persistor.runtimes.causes import NoteKind
from persistor.runtimes.cmd import CommandBackend, CommandSession
from persistor.runtimes.interface import ModelFile, Session
from persistor.runtimes.programs import Program
from persistor.tensors import Arrays

_GET_JDK = "Install a JDK, version 17 or later, as with `apt install default-jdk-headless`."
# ND4J's native jars use other names than Python does for these systems and processors.
_PLATFORM_NAMES = {"darwin": "macosx", "aarch64": "arm64"}
# ND4J's native code prints to standard output, and Java cannot redirect that. So the shell sends
# it to standard error, and keeps the real standard output as descriptor 3, for the answers.
_LAUNCH = 'OMP_NUM_THREADS=${OMP_NUM_THREADS:-1} exec java "$@" Importer /dev/fd/3 3>&1 1>&2'
_JAVA_OPTIONS = (
    # These two shorten the start, which every crash repeats. The real work is in native code.
    "-XX:TieredStopAtLevel=1",
    "-XX:+UseSerialGC",
    # A crash must leave no file in the user's folder.
    f"-XX:ErrorFile={os.devnull}",
    "-XX:-CreateCoredumpOnCrash",
)


def _platform() -> str:
    names = platform.system().lower(), platform.machine()
    return "-".join(_PLATFORM_NAMES.get(name, name) for name in names)


def _start(home: Path) -> list[str]:
    classes = os.pathsep.join(str(home / "target" / part) for part in ("classes", "dependency/*"))
    unpacked = f"-Dorg.bytedeco.javacpp.cachedir={home / 'native'}"
    return ["sh", "-c", _LAUNCH, "dl4j", *_JAVA_OPTIONS, unpacked, "-cp", classes]


class _Dl4j(CommandBackend):
    def open(self, file: ModelFile) -> Session:
        return _Dl4jSession(self, ModelFile.from_graph(file.subgraph))


class _Dl4jSession(CommandSession):
    def run(self, feeds: Arrays) -> Arrays:
        """Runs the graph. If Java crashes in the first run, tries once more in a new process.

        Some kernels of ND4J write outside their arrays, which can cause a crash on a later graph.
        """
        try:
            return super().run(feeds)
        except CommandError:
            if self.runs_so_far:
                raise  # A new process would lack what the earlier runs left, and so hide the bug.
            self.add_notes([NoteKind.RAN_AGAIN_AFTER_CRASH.of()])
        return super().run(feeds)


PROGRAM = Program(
    name="dl4j",
    dependencies="ND4J 1.0.0-M2.1 (140 MB) with Maven",
    tools={"java": _GET_JDK},
    install_tools={"javac": _GET_JDK, "mvn": "Install Maven, as with `apt install maven`."},
    install=(
        *("mvn", "--batch-mode", "--quiet", f"-Djavacpp.platform={_platform()}"),
        *("compile", "dependency:copy-dependencies"),
    ),
    start=_start,
)
BACKEND = _Dl4j(PROGRAM.command())
