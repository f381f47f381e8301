"""Tells whether marshalled code is this Python's, without unmarshalling it.

Keras stores no Python version with a Lambda, and another version's code can crash the interpreter.
"""

import base64
import dis
import opcode
import struct

_CODE_OBJECT = (b"c", b"\xe3")
_BYTES_OBJECT = (b"s", b"\xf3")
# Since Python 3.11 five counts come between a code object's tag and its instructions.
_HEADER = struct.Struct("<c5icI")


def is_native(stored: str) -> bool:
    """Whether the instructions are laid out as this Python lays them out."""
    try:
        data = base64.b64decode(stored.encode("ascii"))
        tag, *_, instructions_tag, size = _HEADER.unpack_from(data)
    except (ValueError, struct.error):
        return False
    code = data[_HEADER.size : _HEADER.size + size]
    if tag not in _CODE_OBJECT or instructions_tag not in _BYTES_OBJECT or len(code) != size:
        return False
    names = []
    position = 0
    while position < size:
        name = dis.opname[code[position]]
        # Each version reserves other amounts of zeroed cache after its instructions.
        cache = 2 * _cache_entries(code[position])
        is_known = name in dis.opmap and name != "CACHE"
        if not is_known or code[position + 2 : position + 2 + cache] != bytes(cache):
            return False
        names.append(name)
        position += 2 + cache
    prologue = ("COPY_FREE_VARS", "MAKE_CELL", "RETURN_GENERATOR", "POP_TOP")
    return next((name for name in names if name not in prologue), None) == "RESUME"


def _cache_entries(operation: int) -> int:
    entries = vars(opcode)["_inline_cache_entries"]
    is_by_name = isinstance(entries, dict)
    return entries.get(dis.opname[operation], 0) if is_by_name else entries[operation]
