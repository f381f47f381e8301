"""A command for tests, without TensorFlow. It returns its inputs, in the order of their names.

An input named after one of FAULTS makes it go wrong in that way.
"""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path


def answer(**keys):
    print(json.dumps(keys), flush=True)


def note_pid(pid):
    with Path("pids").open("a") as file:
        print(pid, file=file)


def crash(request):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    note_pid(subprocess.Popen(["sleep", "600"]).pid)  # It holds the standard output open.
    os.kill(os.getpid(), signal.SIGSEGV)


def hang(request):
    note_pid(subprocess.Popen(["sleep", "600"], start_new_session=True).pid)
    time.sleep(600)


def noise(request):
    print("Loading model")
    copy(request)


def flood(request):
    while True:
        print("x" * 4096, end="")


def chatter(request):
    for _ in range(50):
        sys.stderr.write("x" * 2**20)
    sizes = [file.stat().st_size for file in Path(os.environ["TMPDIR"]).rglob("*")]
    print("\nthe last line", file=sys.stderr, flush=True)
    answer(status="error", message=str(os.fstat(2).st_size + sum(sizes)))


def garbage(request):
    Path(request["outputs"][0]["file"]).write_text("1,2,3")
    answer(status="ok")


def copy(request, **more):
    for (_, file), output in zip(
        sorted(request["inputs"].items()), request["outputs"], strict=True
    ):
        shutil.copy(file, output["file"])
    answer(status="ok", **more)


def once(request):
    copy(request)
    time.sleep(0.3)
    sys.exit()


FAULTS = {
    **{fault.__name__: fault for fault in (crash, hang, noise, flood, chatter, garbage, once)},
    "leaves": lambda request: sys.exit(0),
    "lazy": lambda request: answer(status="ok"),
    "misspelt": lambda request: answer(status="okay"),
    "lacking": lambda request: answer(status="unsupported", ops=["Identity"], reason="too hard"),
    "raises": lambda request: answer(status="error", message="bad axis", node="n", op="Sum"),
    "tells": lambda request: copy(request, notes=[json.dumps([sys.argv[1:], request["outputs"]])]),
}

if __name__ == "__main__":
    note_pid(os.getpid())
    for line in sys.stdin:
        request = json.loads(line)
        name = next(iter(request["inputs"]))
        print(f"working on {name}", file=sys.stderr, flush=True)
        FAULTS.get(name, copy)(request)
