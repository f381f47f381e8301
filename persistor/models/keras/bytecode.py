"""Tells whether marshalled code is this Python's, without unmarshalling it.

Keras stores no Python version with a Lambda, and another version's code can crash the interpreter.
"""

import base64
import dis
import opcode
import struct
from typing import NamedTuple

_CODE_OBJECT = (b"c", b"\xe3")
_BYTES_OBJECT = (b"s", b"\xf3")
# Since Python 3.11 five counts come between a code object's tag and its instructions.
_HEADER = struct.Struct("<c5icI")
_PROLOGUE = ("COPY_FREE_VARS", "MAKE_CELL")
_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE", "JUMP_FORWARD", "JUMP_BACK")


class _Instruction(NamedTuple):
    name: str
    argument: int
    end: int


def is_native(stored: str) -> bool:
    """Whether the code reads as a sound function under this Python's instruction set."""
    try:
        data = base64.b64decode(stored.encode("ascii"))
        tag, *_, instructions_tag, size = _HEADER.unpack_from(data)
        code = data[_HEADER.size : _HEADER.size + size]
        if tag not in _CODE_OBJECT or instructions_tag not in _BYTES_OBJECT or len(code) != size:
            return False
        instructions = _decode(code)
        first = next(step.name for step in instructions.values() if step.name not in _PROLOGUE)
        return first == "RESUME" and _has_balanced_stack(instructions)
    except (ValueError, LookupError, StopIteration, struct.error):
        return False


def _decode(code: bytes) -> dict[int, _Instruction]:
    """The instructions by position. Each version puts other amounts of zeroed cache after them."""
    caches = vars(opcode)["_inline_cache_entries"]
    instructions = {}
    position = extension = 0
    while position < len(code):
        name, argument = dis.opname[code[position]], extension | code[position + 1]
        count = caches.get(name, 0) if isinstance(caches, dict) else caches[code[position]]
        end = position + 2 + 2 * count
        if name not in dis.opmap or name == "CACHE" or code[position + 2 : end] != bytes(2 * count):
            raise ValueError(f"no instruction at {position}")
        instructions[position] = _Instruction(name, argument, end)
        position, extension = end, argument << 8 if name == "EXTENDED_ARG" else 0
    return instructions


def _has_balanced_stack(instructions: dict[int, _Instruction]) -> bool:
    """Versions reuse opcodes for other things, which shows as stray jumps and stack depths."""
    depths: dict[int, int] = {}
    pending = [(0, 0)]
    while pending:
        position, depth = pending.pop()
        name, argument, end = instructions[position]
        if position in depths:
            if depths[position] != depth:
                return False
            continue
        depths[position] = depth
        if depth < 0 or (name == "RETURN_VALUE" and depth != 1):
            return False
        operation = dis.opmap[name]
        given = argument if operation >= dis.HAVE_ARGUMENT else None
        if operation in dis.hasjrel:
            target = end + 2 * (-argument if "BACKWARD" in name else argument)
            pending.append((target, depth + dis.stack_effect(operation, given, jump=True)))
        if not name.startswith(_ENDS):
            pending.append((end, depth + dis.stack_effect(operation, given, jump=False)))
    return True
