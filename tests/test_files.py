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
@given(text=TEXTS.filter(bool), new=TEXTS)
def test_text_with_a_byte_order_mark_is_read_and_written_back_in_its_encoding(encoding, text, new):
    saved = f"\ufeff{text}".encode(encoding)
    assert decode_text(saved) == text
    assert encode_like(new, saved) == f"\ufeff{new}".encode(encoding)


def test_windows_1252_is_read_and_written_back_as_utf_8():
    saved = "label\n€5\ncafé\n".encode("cp1252")
    assert decode_text(saved) == "label\n€5\ncafé\n"
    assert encode_like("猫", saved) == "猫".encode()
