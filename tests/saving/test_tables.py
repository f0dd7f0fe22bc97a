import numpy as np
import pytest

from keras_marl.saving import tables


def test_text_stays_text_and_numbers_stay_numbers(tmp_path):
    rows = [{"agent": '=HYPERLINK("a,b")', "-x": -1.5}, {"agent": "é/1\n2", "-x": np.nan}]
    assert tables.read_table(tables.write_table(tmp_path / "t.csv", rows)) == [
        {"agent": '\'=HYPERLINK("a,b")', "'-x": "-1.5"},
        {"agent": "é/1\n2", "'-x": ""},
    ]


def test_appending_adds_columns_and_quotes_only_once(tmp_path):
    path = tmp_path / "t.csv"
    for row in ({"=a": "=1"}, {"=a": "007"}, {"=a": "x", "b": 2}):
        tables.append_rows(path, [row])
    assert path.read_text().split() == ["'=a,b", "'=1,", "007,", "x,2"]


def test_half_a_line_from_a_killed_process_is_dropped(tmp_path):
    path = tmp_path / "t.csv"
    path.write_text("n,x\n1,0.5\n2,\n3,0.25\n4,0.")
    assert tables.read_columns(path)["n"].tolist() == [1, 2, 3]
    assert len(tables.keep_rows(path, lambda row: row["n"] != 3)) == 2
    assert path.read_text() == "n,x\n1,0.5\n2,\n"


def test_a_table_that_a_spreadsheet_rewrote_is_refused_and_kept(tmp_path):
    path = tmp_path / "t.csv"
    path.write_text("n;x\n1;0,5\n")
    for read in (tables.read_columns, lambda path: tables.keep_rows(path, lambda row: row["n"])):
        with pytest.raises(ValueError, match="no longer"):
            read(path)
    assert path.read_text() == "n;x\n1;0,5\n"


def test_file_names_stay_in_their_folder_and_apart():
    names = ["../a", "a/b", "a%2Fb", "a\\b", "..", "-rf", "é, ü"]
    found = [tables.file_name(name) for name in names]
    assert found == ["%2E.%2Fa", "a%2Fb", "a%252Fb", "a%5Cb", "%2E%2E", "%2Drf", "é, ü"]
