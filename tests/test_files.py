import codecs

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from persistor.files import decode_text, encode_like

ENCODINGS = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]
TEXTS = st.text(st.characters(codec="utf-8", exclude_characters="\0\ufeff"))
QUICK = settings(derandomize=True, database=None, deadline=None, max_examples=100)


@QUICK
@given(TEXTS)
@example("naïve™\n")
@example("id,label\r\n1,قطة\r\n2,dog\r\n")
@example("# coding: cp1252\n½\n")
def test_valid_utf_8_is_never_taken_for_anything_else(text):
    assert decode_text(text.encode()) == text


@pytest.mark.parametrize("encoding", ENCODINGS)
@QUICK
@given(start=st.sampled_from(["\ufeff", "\ufeff猫", "m", "#", "3", "é"]), text=TEXTS, new=TEXTS)
def test_text_is_read_and_written_back_however_it_was_saved(encoding, start, text, new):
    saved, first = (start + text).encode(encoding), start.removeprefix("\ufeff")
    assert decode_text(saved) == first + text
    assert encode_like(first + new, saved) == (start + new).encode(encoding)


@pytest.mark.parametrize("mark", [b"", codecs.BOM_UTF8])
def test_a_code_page_is_not_guessed_at(mark):
    with pytest.raises(UnicodeError):
        decode_text(mark + "label\n€5\n€5\n".encode("cp1252"))
