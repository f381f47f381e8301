"""Removes the secrets from a URL, or from another program's message, before it is shown."""

import contextlib
import os
import re
from pathlib import Path

HIDDEN = "<hidden>"
SECRETS: set[str] = set()
"""The values that the user has marked as secret, with the key `env` of an importer's file."""
_SECRET_NAME = re.compile(
    r"(token|secret|passw(or)?d|passphrase|pwd|cred(ential)?|auth(orization)?|bearer|key|jwt"
    r"|licen[cs]e|cookie|session(id)?|(?<![a-z])(pass|pat|pin|pw|sig))s?(?![a-z])"
)
_SHORTEST_VARIABLE = 8  # Replacing a shorter value would garble unrelated words and numbers.
_URL = re.compile(r"""(?<=\w:)//[^\s'"]*[^\s'".,:)\]]""")
_QUERY = re.compile(r"""\?[\w.-]+=[^\s'"]*""")
_LABELLED = re.compile(r"""(?<![\w.-])([\w.-]+=['"]?|Bearer )([^\s'",)]+)""")
_PATH_START = r"(?<![\w.~/-])"
_ABSOLUTE_PATH = re.compile(rf"{_PATH_START}(/[\w.-]{{1,60}})/(?:[\w.@+~-]+/)*")

# A password may hold an unescaped `/`, `?` or `#`. It is told from a port by not being a number.
_SCHEME_AND_LOGIN = re.compile(r"^([^/?#]*//)(?:[^/?#:@\[]*:(?!\d+[/?#])[^@]*@)?(?:[^/?#]*@)?")


def public_url(url: str) -> str:
    """Returns the URL without its user, password, `;` parameters, query and fragment.

    Any of those may hold a token, and a parameter's name does not tell whether it does. The result
    is for messages and records only. It does not identify a model, because `get?id=1` and
    `get?id=2` give the same text: the cache tells models apart by a hash of the whole URL, and a
    record by the hash of the downloaded file. A malformed URL raises no error.
    """
    return re.split("[;?#]", _SCHEME_AND_LOGIN.sub(r"\1", url), maxsplit=1)[0]


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()))


def without_secret_variables(text: str) -> str:
    """Hides the value of each environment variable with a name like `API_TOKEN` in `text`."""
    for value in sorted(SECRETS, key=len, reverse=True):
        text = text.replace(value, HIDDEN)
    for name, value in os.environ.items():
        is_found = len(value) >= _SHORTEST_VARIABLE and value in text
        if is_found and value[0] != "/" and is_secret_name(name):
            text = text.replace(value, HIDDEN)
    return text


def public_text(text: str) -> str:
    """Returns a runtime's message without its secrets and absolute paths, for use in reports.

    A path starts at the working directory or at `~` if it can. Otherwise only its last part stays.
    """
    text = without_secret_variables(text).replace("file:///", "/")
    text = _QUERY.sub("", _URL.sub(lambda url: public_url(url[0]), text))
    text = _LABELLED.sub(lambda m: m[1] + HIDDEN if is_secret_name(m[1]) else m[0], text)
    for short, find_folder in {".": Path.cwd, "~": Path.home}.items():
        with contextlib.suppress(OSError, RuntimeError):  # Either folder may be missing.
            if (folder := str(find_folder())) != "/":
                text = re.sub(rf"{_PATH_START}{re.escape(folder)}(?![\w.-])", short, text)
    # Names such as `/layer1/Conv` look like paths, but start with no folder of this machine.
    return _ABSOLUTE_PATH.sub(lambda path: "" if Path(path[1]).is_dir() else path[0], text)
