import pytest

from persistor.embeddings.label_files import read_labels
from persistor.errors import InputError

CLEAN = 'animal,weight\nchat,4\n"éléphant, gris",5000\nchat,3\n'
ROWS = [["chat", "4"], ["éléphant, gris", "5000"], ["chat", "3"]]
FILES = ["cats/1.png", "cats/é.png", "dogs/1.png"]


@pytest.fixture
def read(tmp_path):
    def read(content, name="labels.csv", count=3, **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_labels(tmp_path / name, count, **options)

    return read


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("cp1252"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\n\n"),
        CLEAN.replace("\n", ",,\n") + ",,,\n,,,\n\n",
        CLEAN + "\x1a",
        CLEAN.rstrip() + "\x1a",
        (CLEAN + "\x1a").encode("utf-16"),
        CLEAN + "\0\0",
        "My animals\n\n" + CLEAN,
        "animal;weight\nchat;4\néléphant, gris;5000\nchat;3",
        "sep=;\nanimal;weight\nchat;4\néléphant, gris;5000\nchat;3",
        "animal\tweight\nchat\t4\néléphant, gris\t5000\nchat\t3\n",
        'animal , weight\nchat , 4\n "éléphant, gris" , 5000\nchat , 3\n',
    ],
)
def test_a_spreadsheets_file_reads_like_a_clean_one(read, content):
    table = read(content)
    assert (table.header, table.rows) == (["animal", "weight"], ROWS)


@pytest.mark.parametrize(
    ("content", "labels"),
    [
        ("a\nb\nc\n\n\n", ["a", "b", "c"]),
        ("Tier\na\nb\nc\n", ["a", "b", "c"]),
        ("digit\n1\n\n3\n", ["1", "", "3"]),
        ("label\na\nb\n\n", ["a", "b", ""]),
        ("a\tb\nc\nd\n", ["a\tb", "c", "d"]),
        ("Preis\n1,5\n2\n3,25\n", ["1,5", "2", "3,25"]),
        ("Preis\n1,5\n2\n3,25\n\x1a", ["1,5", "2", "3,25"]),
        ("\na\na\n", ["", "a", "a"]),
        ('"two\nlines"\nb\nc\n', ["two\nlines", "b", "c"]),
        ("tench, Tinca tinca\nshark\nhen\n", ["tench, Tinca tinca", "shark", "hen"]),
    ],
)
def test_one_column_keeps_each_label_in_its_row(read, content, labels):
    assert read(content).rows == [[label] for label in labels]


def test_a_csv_under_the_name_of_a_tsv_keeps_its_columns(read):
    assert read(CLEAN, "labels.tsv").rows == ROWS


def test_commas_and_lone_quotes_are_text_in_a_tsv(read):
    assert read('"a, b\nc, d\ne, f\n', "labels.tsv").rows == [['"a, b'], ["c, d"], ["e, f"]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a\nb\n", "has 2 rows of labels, and there are 3 samples"),
        ("label\na\nb\n", "2 rows of labels below its header.*--no-header"),
        ("cat\ndog\ncat\ndog\n", "has 4 rows.*--header"),
        ("a\n\nb\nc\n", "either its first row is a header"),
        ('a,1\nb,2\n"c,3\n', "row 3 is not valid CSV"),
        (CLEAN + "Total,5007\n", "to 'Total, 5007': remove any title, note or total"),
        ("a\nb\0\nc\n", "labels.csv:2: the control character 0x00"),
        ("a\n\x1a\nb\n", "labels.csv:2: the control character 0x1a"),
        ("label\na\nb\n\x1a", "2 rows of labels below its header"),
        ("\x1a", "has 0 rows"),
        ("\n\n", "has 0 rows"),
        (b"PK\x03\x04 a workbook", "Save the sheet as CSV"),
    ],
)
def test_a_file_that_could_shift_the_labels_is_refused(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)


def test_the_user_overrules_the_guess_at_a_header(read):
    assert read("label\na\nb\n", has_header=False).rows[0] == ["label"]
    assert read("0\n1\n2\n3\n", has_header=True).rows[0] == ["1"]


@pytest.mark.parametrize(
    "content",
    [
        "who,picture\nRex,dogs/1.png\nTom,cats/1.png\nKit,cats/é.png\n",
        "Rex,C:\\data\\Dogs\\1.PNG\nTom,./cats/1.png\nKit,e\u0301.png\n",
        "Rex,dogs/1\nTom,cats/1\nKit,é\n",
    ],
)
def test_a_column_of_file_names_sets_the_order(read, content):
    assert [row[0] for row in read(content, files=FILES).rows] == ["Tom", "Kit", "Rex"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("1.png,a\né.png,b\n1.png,c\n", "no row for cats/1.png, dogs/1.png"),
        ("cats/1.png,a\né.png,b\ndogs/1.png,c\né.png,d\n", "several rows for cats/é.png"),
        ("dogs/1,a\ncats/1,b\ncats/e,c\n", "no row for cats/é.png"),
    ],
)
def test_each_image_needs_one_row(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content, files=FILES)


def test_rows_for_absent_images_are_counted(read):
    with pytest.warns(UserWarning, match="1 row.s. name none of the images"):
        table = read("gone.png,z\ncats/1.png,a\né.png,b\ndogs/1.png,c\n", files=FILES)
    assert table.header == ["", ""]


def test_a_data_frames_index_has_no_heading(read):
    table = read(",animal\n0,cat\n1,dog\n2,cow\n")
    assert (table.header, table.rows[0]) == (["", "animal"], ["0", "cat"])


def test_a_likely_header_that_makes_up_for_a_missing_row_is_pointed_out(read):
    with pytest.warns(UserWarning, match="'species' was read as a label"):
        read("species\ncat\ncat\n")


def test_numbered_images_out_of_counting_order_are_pointed_out(read):
    with pytest.warns(UserWarning, match="10.png comes before 2.png"):
        read("a\nb\nc\n", files=["1.png", "10.png", "2.png"])


@pytest.mark.parametrize("units", [",kg", "-,(kg)", "[text],[stone]", "string,int", ",m/s²"])
@pytest.mark.parametrize("title", ["", "My animals\n\n"])
def test_a_row_of_units_is_neither_header_nor_label(read, title, units):
    by_name = "picture,weight\ndogs/1.png,3\ncats/1.png,4\ncats/é.png,5\n"
    for clean, files in ((CLEAN, ()), (by_name, FILES)):
        with pytest.warns(UserWarning, match="was read as units"):
            table = read(title + clean.replace("\n", f"\n{units}\n", 1), files=files)
        assert table == read(clean, files=files)


def test_a_row_of_units_does_not_make_up_for_a_missing_label(read):
    with pytest.warns(UserWarning), pytest.raises(InputError, match="has 2 rows of labels"):
        read("name,weight\n,kg\ncat,4\ndog,9\n")


@pytest.mark.parametrize(
    "above", ["file,speed\njpg,knots", "file,speed\ngone,7", "Exported by,Ann\nfile,speed"]
)
def test_a_choice_among_rows_above_the_labels_is_pointed_out(read, above):
    with pytest.warns(UserWarning, match="'file, speed' was read as the header"):
        table = read(f"{above}\ncats/1,4\ncats/é,5\ndogs/1,3\n", files=FILES)
    assert table.header == ["file", "speed"]


def test_a_label_that_is_spelt_like_a_unit_stays(read):
    assert read("size,count\nm,-\ns,2\nl,3\n").rows[0] == ["m", "-"]
