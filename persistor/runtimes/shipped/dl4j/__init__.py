"""`--runtime dl4j`: ND4J's TensorFlow importer, in a Java program that Maven builds."""

import os
import platform
from pathlib import Path

from persistor.runtimes.shipped.program import Program

_JDK_REMEDY = "Install a JDK, version 17 or later, as with `apt install default-jdk-headless`."
# Python's names for a system or a processor, where ND4J's native jars have another.
_PLATFORM_NAMES = {"darwin": "macosx", "aarch64": "arm64"}
# ND4J's native code prints to standard output, and Java cannot move that. So the shell makes it
# standard error, and keeps the real one as descriptor 3. Like TensorFlow, it gets one thread.
_LAUNCH = 'OMP_NUM_THREADS=${OMP_NUM_THREADS:-1} exec java "$@" Importer /dev/fd/3 3>&1 1>&2'
_JAVA_OPTIONS = (
    # The work is in native code, so these two only shorten the start, which each crash repeats.
    "-XX:TieredStopAtLevel=1",
    "-XX:+UseSerialGC",
    # A crash leaves no file in the user's folder.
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


PROGRAM = Program(
    name="dl4j",
    folder=Path(__file__).parent,
    dependencies="ND4J 1.0.0-M2.1 (140 MB) with Maven",
    tools={"java": _JDK_REMEDY},
    install_tools={"javac": _JDK_REMEDY, "mvn": "Install Maven, as with `apt install maven`."},
    install=(
        *("mvn", "--batch-mode", "--quiet", f"-Djavacpp.platform={_platform()}"),
        *("compile", "dependency:copy-dependencies"),
    ),
    start=_start,
)
