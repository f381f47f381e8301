"""Removes the secrets from a URL before it is shown or stored."""

import re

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
