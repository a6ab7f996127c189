"""Files as people save and type them."""

import csv
import json
import unicodedata

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data.deliveries import encode, photo, put_photos, read, rejections, review, write
from hypothesis import given
from hypothesis import strategies as st

from vlops.core.errors import RefusedError, UsageError

ROWS = [
    ["007", "images/a.jpg", "Où est le café, s'il vous plaît?", "None"],
    ["8", "images/b.jpg", '고양이는 "몇" 마리?', "2"],
    ["9", "images/é.jpg", "Which code?", "NA"],
]
HEADER = ["id", "image", "question", "answer"]
CLEAN = """id,image,question,answer
007,images/a.jpg,"Où est le café, s'il vous plaît?",None
8,images/b.jpg,"고양이는 ""몇"" 마리?",2
9,images/é.jpg,Which code?,NA
"""
OBJECTS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("delivery")
    put_photos(folder, *(row[1] for row in ROWS))
    return folder


@pytest.fixture(scope="module")
def clean(folder):
    return read(write(folder / "clean.csv", CLEAN))


def joined(separator, header=HEADER):
    return "".join(separator.join(row) + "\n" for row in [header, *ROWS] if row)


def test_text_stays_text(clean):
    assert [(r.id, r.question, *r.answers) for r in clean] == [(i, q, a) for i, _, q, a in ROWS]


VARIANTS = {
    "bom.csv": "\ufeff" + CLEAN,
    "crlf.csv": CLEAN.replace("\n", "\r\n"),
    "cr.csv": CLEAN.replace("\n", "\r"),
    "semicolons.csv": joined(";"),
    "excel-hint.csv": "sep=;\n" + joined(";"),
    "tabs.tsv": joined("\t"),
    "header.CSV": joined(";", [" ID", "File Name ", "QUESTION", "Answer"]),
    "empty-rows.csv": CLEAN.replace("\n", "\n\n,,,\n  \n"),
    "title.csv": "Labels, second batch\nQuestion,see below\n\n" + CLEAN,
    "trailing.csv": CLEAN.replace("\n", ",\n"),
    "spaces.csv": joined(" ; "),
    "two-files-joined.csv": CLEAN + CLEAN.splitlines()[0],
    "decomposed.csv": unicodedata.normalize("NFD", CLEAN),
    "backslashes.csv": CLEAN.replace("/", "\\"),
    "drive.csv": CLEAN.replace("images/", "C:\\Users\\kim\\images\\"),
    "bare-names.csv": CLEAN.replace("images/", ""),
    "lines.jsonl": OBJECTS,
    "lines.json": "\n".join(map(json.dumps, OBJECTS)),
    "list.json": OBJECTS,
    "list.jsonl": json.dumps(OBJECTS, indent=2),
    "no-break-spaces.csv": CLEAN.replace(" ", "\xa0"),
    "wrapped.json": {"version": 2, "data": OBJECTS},
    "numbers.jsonl": [OBJECTS[0], OBJECTS[1] | {"id": 8, "answer": 2.0}, OBJECTS[2]],
}


@pytest.mark.parametrize("name", VARIANTS)
def test_an_ordinary_file_reads_like_a_clean_one(folder, clean, name):
    assert read(write(folder / name, VARIANTS[name])) == clean


def test_excel_and_parquet_read_like_csv(folder, clean):
    book = openpyxl.Workbook()
    book.active.append(["How to fill this in"])
    sheet = book.create_sheet("Labels")
    for row in [["Batch 2"], [], HEADER, ROWS[0], [8, *ROWS[1][1:3], 2], [], ROWS[2]]:
        sheet.append(row)
    book.save(folder / "book.xlsx")
    pq.write_table(pa.Table.from_pylist(OBJECTS), folder / "table.parquet")
    assert read(folder / "book.xlsx") == read(folder / "table.parquet") == clean


def test_other_columns_can_be_named(folder, clean):
    file = write(folder / "german.csv", joined(";", ["id", "Bild", "Frage", "Antwort"]))
    with pytest.raises(RefusedError, match="--columns"):
        read(file)
    assert read(file, columns=["image=Bild", "question=frage", "answer=Antwort"]) == clean
    assert read(write(folder / "bare.tsv", joined("\t", [])), columns=HEADER) == clean
    with pytest.raises(UsageError, match="Did you mean 'question'"):
        read(file, columns=["qestion=Frage"])


def test_another_encoding_is_named_and_not_guessed(folder, clean):
    file = write(folder / "wide.csv", CLEAN.encode("utf-16"))
    with pytest.raises(RefusedError, match=r"line 1 is not utf-8.*--encoding"):
        read(file)
    assert read(file, encoding="utf-16") == clean


@given(st.text(st.characters(exclude_categories=["Cc", "Cs"]), min_size=1), st.sampled_from(",;\t"))
def test_any_caption_survives_a_spreadsheet(folder, caption, separator):
    caption = f"a{caption}z"
    with (folder / "any.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=separator).writerows([["image", "caption"], ["a.jpg", caption]])
    assert read(folder / "any.csv")[0].caption == unicodedata.normalize(
        "NFC", caption.replace("\xa0", " ")
    )


@pytest.mark.parametrize(
    "cells",
    ["answers\nred|dark red", 'answers\n["red", "dark red"]', "answers\n['red', 'dark red']"],
)
def test_a_cell_can_hold_a_list(folder, cells):
    name, value = cells.split("\n")
    file = write(folder / "lists.csv", f"image;question;{name}\na.jpg;Colour?;{value}")
    assert read(file)[0].answers == ("red", "dark red")


def test_numbered_columns_make_lists_and_a_letter_names_a_choice(folder):
    header = "image,question,Option A,Option B,Option C,answer\n"
    records = read(write(folder / "quiz.csv", header + "a.jpg,Which?,x,y,z,C\nb.jpg,Which?,x,,y,y"))
    assert [(r.choices, r.right_choice) for r in records] == [(("x", "y", "z"), 2), (("x", "y"), 1)]
    records = read(write(folder / "two.csv", "image,caption_1,caption_2\na.jpg,one,two"))
    assert [record.caption for record in records] == ["one", "two"]


def test_every_fault_is_found_in_one_pass(folder, tmp_path):
    put_photos(tmp_path, "secret.jpg")
    write(folder / "half.jpg", encode(photo(1), "JPEG")[:1500])
    (folder / "link.jpg").symlink_to(tmp_path / "secret.jpg")
    faults = [
        ({"image": "A.JPG", "caption": "x"}, "Did you mean images/a.jpg?"),
        ({"image": "none.jpg", "caption": "x"}, "none.jpg: no such file"),
        ({"image": "half.jpg", "caption": "x"}, "half.jpg: not a whole image"),
        ({"image": f"../{tmp_path.name}/secret.jpg", "caption": "x"}, "outside the image folder"),
        ({"image": str(tmp_path / "secret.jpg"), "caption": "x"}, "outside the image folder"),
        ({"image": "link.jpg", "caption": "x"}, "outside the image folder"),
        ({"image": "", "text": "x"}, "no image"),
        ({"image": "a.jpg", "caption": " "}, "no caption"),
        ({"image": "a.jpg", "caption": "x" * 100_001}, "limit of 100,000 characters"),
        ({"image": "a.jpg", "caption": "a\0b"}, "control character"),
        ({"image": "a.jpg", "caption": {"en": "x"}}, "should be text"),
        ({"image": "a.jpg", "question": "Why?", "answer": float("nan")}, "no answer"),
        ({"image": "a.jpg", "text": "It rains.", "label": ""}, "no label"),
        ({"image": "a.jpg", "question": "", "choices": "x|y", "answer": "x"}, "no question"),
        ({"image": "a.jpg", "caption": "x", "split": "later"}, "'later'"),
        ({"image": "a.jpg", "question": "?", "choices": ["x", "y"]}, "right_choice=0"),
        ({"image": "a.jpg", "question": "?", "choices": "x|y", "right_choice": 2}, "from 0 to 1"),
        ({"image": "a.jpg", "question": "?", "choices": "x|y", "answer": 1}, "is not a choice"),
        ('{"image": "a.jpg", "caption": "x",}', "not JSON at column 34"),
        ('{"image": "a.jpg", "caption": "x", "caption": "y"}', "repeated"),
        ('{"a": ' * 1_000_000, "nested too deeply"),
        ("[1]", "not an object"),
    ]
    lines = [row if isinstance(row, str) else json.dumps(row) for row, _ in faults]
    found = rejections(write(folder / "faults.jsonl", "\n".join(lines)))
    for number, (_, reason) in enumerate(faults, 1):
        assert reason in found[f"line {number}"]


def test_broken_rows_of_a_table_are_not_misread(folder):
    rows = 'image,caption\na.jpg,one, two\na.jpg,"an open quote\nb.jpg,5 inches"\nb.jpg,fine\n'
    found = rejections(write(folder / "broken.csv", rows))
    assert "3 cells for 2 named columns" in found.pop("line 2")
    assert "stray quotation mark" in found.pop("lines 3-4")
    assert not found


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("empty.csv", "", "no records"),
        ("header.csv", "image,caption\n", "no records"),
        ("twice.csv", "image,caption,Caption\na.jpg,x,y", "two columns named"),
        ("cut.json", '[\n{"image": "a.jpg",\n', "cut.json, line 3: not JSON"),
        ("deep.json", "[" * 1_000_000, "nested too deeply"),
        ("text.xlsx", "image,caption", "not a spreadsheet"),
        ("text.parquet", "image,caption", "Parquet"),
        ("text.tar", "image,caption", "not a whole tar"),
    ],
)
def test_a_file_that_cannot_be_read_names_the_cause(folder, name, content, message):
    with pytest.raises(RefusedError, match=message):
        read(write(folder / name, content))


def test_a_column_that_is_left_out_is_named(folder):
    file = write(folder / "extra.csv", "image,caption,spilt\na.jpg,x,test")
    assert "'spilt' is not a field" in "".join(review(file).delivery.notes)
