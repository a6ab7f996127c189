"""Files that could be taken for something else: each is read rightly, or refused with its cause."""

import json
import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data.deliveries import put_photos, read, rejections, review, write

from vlops.core.errors import RefusedError, UsageError
from vlops.data.importing import add_dataset, check_data

CORNERS = "xmin,ymin,xmax,ymax"


@pytest.fixture
def table(tmp_path):
    put_photos(tmp_path, "a.png", "b.png")
    return lambda *lines: write(tmp_path / "labels.csv", "\n".join(lines))


def test_restarted_ids_erase_nothing(project, table):
    def add(*rows):
        return add_dataset(project, "shop", table("id,image,question,answer", *rows))

    add("1,a.png,Colour?,red", "2,b.png,Is it a dgo?,yes")
    # Alone, the second row would pass as a corrected question.
    with pytest.raises(RefusedError, match=r"(?s)2 of 2.*another question.*like line 2"):
        add("1,a.png,How many?,2", "2,b.png,Is it day?,yes")
    added = add("1,a.png,Colour?,pink", "2,b.png,Is it a dog?,yes")
    assert added.delivery.counts()["corrected"] == 2
    add_dataset(project, "shop", table("id,text,label", "3,Fine.,good"))
    with pytest.raises(RefusedError, match="another question or text"):
        add_dataset(project, "shop", table("id,text,label", "3,Lovely.,good"))


@pytest.mark.parametrize(("id", "tags"), [("", ("winter", "snow")), ("1", ("snow",))])
def test_a_record_that_is_sent_again_keeps_its_tags_and_group(project, table, id, tags):
    def add(cells):
        file = table("id,image,caption,tags,group", f"{id},a.png,dog,{cells}")
        return add_dataset(project, "shop", file).dataset

    add("winter,p1")
    assert add(",").ref == "shop@1"
    assert [(record.tags, record.group) for record in add("snow,").records()] == [(tags, "p1")]


def test_rows_of_boxes_are_joined_without_loss(table):
    rows = ["Dog?,left,x,,1,1,9,9", "Cat?,right,,,50,1,60,9", "Dog?,left,y,p1,2,2,8,8"]
    file = table(f"image,question,answer,tags,group,{CORNERS}", *(f"a.png,{row}" for row in rows))
    assert [(r.question, r.answers, r.tags, r.group, len(r.regions)) for r in read(file)] == [
        ("Dog?", ("left",), ("x", "y"), "p1", 2),
        ("Cat?", ("right",), (), None, 1),
    ]
    file = table(f"image,size,{CORNERS}", "a.png,50x50,1,1,9,9", "a.png,99x99,2,2,8,8")
    assert "differ in its size" in rejections(file)["line 2, line 3"]


def test_a_lost_image_does_not_make_a_text_example(table):
    assert list(rejections(table("image,text,label", "a.png,Day.,yes", ",Night.,no"))) == ["line 3"]
    file = table("image_id,question,options,answer", "a.png,Which?,x|y,y")
    assert "--columns image=image_id" in rejections(file)["line 2"]
    assert read(file, columns=["image=image_id"])[0].images
    assert read(file, values={"image": ""})[0].images == ()
    assert read(table("topic,text,label", "sky,Day.,yes"))[0].images == ()
    assert read(table("images,text,label", "[],Day.,yes"))[0].images == ()


@pytest.mark.parametrize("last", ["x|y|z,3", "x|y|,2"])
def test_choices_counted_from_one_reject_the_whole_file(table, last):
    lines = ["image,question,options,correct_choice", "a.png,A?,x|y|z,1", f"a.png,B?,{last}"]
    assert ["counts from 1" in why for why in rejections(table(*lines)).values()] == [True, True]
    assert list(rejections(table(*lines, "a.png,C?,x|y|z,0"))) == ["line 3"]


def test_widths_are_not_taken_for_corners(table):
    lines = ["image,caption,box", "a.png,x,10 10 30 30", "a.png,y,50 50 20 20"]
    file = table(*lines)
    assert ["box_format=xywh" in why for why in rejections(file).values()] == [True, True]
    assert read(file, values={"box_format": "xywh"})[0].regions[0].box == (10, 10, 40, 40)
    assert list(rejections(file, values={"box_format": "xyxy"})) == ["line 3"]
    assert list(rejections(table(*lines, "a.png,z,60 60 90 90"))) == ["line 3"]


def test_numbered_answers_are_choices_where_one_is_picked(table):
    header, row = "image,question,answer1,answer2", "a.png,Colour?,red,blue"
    for name, cell, columns in [
        ("correct_answer", "blue", []),
        ("right_choice", "b", []),
        ("key", "blue", ["answer=key"]),
    ]:
        [record] = read(table(f"{header},{name}", f"{row},{cell}"), columns=columns)
        assert (record.choices, record.right_choice, record.answers) == (("red", "blue"), 1, ())
    assert "no right choice" in rejections(table(f"{header},correct", f"{row},2"))["line 2"]
    assert read(table(header, row))[0].answers == ("red", "blue")
    assert "no choices" in rejections(table(header, row), values={"right_choice": "0"})["line 2"]


def test_no_option_is_ignored(table, tmp_path):
    file = table("image,caption,product", "a.png,old,p1")
    assert read(file, values={"caption": "new"})[0].caption == "new"
    for options, message in [
        ({"columns": ["group=prodcut"]}, "Did you mean 'product'"),
        ({"columns": ["group=product", "tags=product"]}, "a column twice"),
        ({"values": {"width": "9"}}, "cannot set width"),
    ]:
        with pytest.raises(UsageError, match=message):
            read(file, **options)
    karpathy = {"images": [{"filename": "a.png", "split": "val", "sentences": [{"raw": "One."}]}]}
    with pytest.raises(UsageError, match="has no columns"):
        read(write(tmp_path / "k.json", karpathy), columns=["group=product"])


def test_all_of_a_folder_is_accounted_for(tmp_path):
    put_photos(tmp_path, "train/a.png", "train/c.png", "test/cat/c.png")
    write(tmp_path / "train/metadata.csv", "file_name,text\na.png,A cat.\nc.png,")
    write(tmp_path / "more.tar", "")
    assert list(rejections(tmp_path)) == ["line 3", "test/cat/c.png", "more.tar"]


def export(folder, *annotations, key="image"):
    def result(name, choice):
        return {"type": "choices", "from_name": name, "value": {"choices": [choice]}}

    put_photos(folder, "a.png")
    results = ([result(*pair) for pair in chosen.items()] for chosen in annotations)
    tasks = [{"data": {key: "a.png"}, "annotations": [{"result": some}]} for some in results]
    return write(folder / "export.json", tasks)


def test_label_studio_controls_are_kept_apart(tmp_path):
    animal, quality = {"animal": "dog"}, {"quality": "blurry"}
    for annotations in ([animal, quality], [animal | quality]):
        with pytest.raises(RefusedError, match="--columns label=animal"):
            read(file := export(tmp_path, *annotations))
    assert [record.label for record in read(file, columns=["label=animal"])] == ["dog"]
    assert read(export(tmp_path, animal, key="scan"), columns=["image=scan"])[0].label == "dog"


def test_an_empty_annotation_means_no_objects_only_among_shapes(tmp_path):
    file = export(tmp_path, {"animal": "dog"}, {})
    assert rejections(file) == {"record 2": "the annotation is empty"}
    tasks, value = json.loads(file.read_text()), {"x": 1, "y": 1, "width": 9, "height": 9}
    shape = {"type": "rectangle", "original_width": 100, "original_height": 100, "value": value}
    tasks[0]["annotations"][0]["result"] = [shape]
    assert [len(record.regions) for record in read(write(file, tasks))] == [1, 0]


@pytest.mark.parametrize("root", ["C:\\pets\\", "https://example.com/"])
def test_different_paths_do_not_share_a_file(table, tmp_path, root):
    rows = [f"{root}cats/a.png,cat", f"{root}dogs/a.png,dog", f"{root}x/b.png,x", "b.png,y"]
    file = table("image,label", *rows)
    assert list(rejections(file)) == ["line 2", "line 3"]
    put_photos(tmp_path, "cats/a.png", "dogs/a.png", first=2)
    assert len({record.images for record in read(file)}) == 3


def test_class_numbers_become_names(tmp_path):
    put_photos(tmp_path, "a.png")
    classes = {"_type": "ClassLabel", "names": ["cat", "dog"]}
    features = {"label": classes, "objects": {"_type": "Sequence", "feature": {"labels": classes}}}
    rows = [
        {"image": "a.png", "label": 1, "objects": {"bbox": [[1, 2, 3, 4]], "labels": [0]}},
        {"image": "a.png", "label": -1, "objects": None},
    ]
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(pa.Table.from_pylist(rows, metadata=metadata), file := tmp_path / "a.parquet")
    first, second = review(file).delivery.items
    assert (first.record.label, first.record.regions[0].label) == ("dog", "cat")
    assert second.status == "rejected"


def test_boxes_in_other_layouts_name_the_cause(tmp_path):
    put_photos(tmp_path, "a.png", "b.png")
    write(tmp_path / "a.txt", "0 0.5 0.5 0.2 0.2\n")
    write(tmp_path / "b.txt", "2024\n")
    [(place, reason)] = rejections(tmp_path).items()
    assert (place, "YOLO" in reason) == ("a.txt", True)
    rows = [{"image": "a.png", "objects": {"bbox": [[1, 2, 3, 4]], "kinds": [0]}}]
    assert "`category`" in rejections(write(tmp_path / "a.jsonl", rows))["line 1"]


def test_a_file_name_that_is_not_utf8_is_reported(tmp_path):
    put_photos(tmp_path / "pets", "cat/a.png", os.fsdecode(b"cat/caf\xe9.png"))
    result = check_data(tmp_path / "pets", report=tmp_path / "report.html")
    result.delivery.write_account(tmp_path / "account.csv")
    for name in ("report.html", "account.csv"):
        assert r"cat/caf\xe9.png" in (tmp_path / name).read_text()
