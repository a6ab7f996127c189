"""Each published format, from a sample laid out as its authors do."""

import io
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data.deliveries import encode, photo, put_photos, read, rejections, review, write

from vlops.core.errors import RefusedError
from vlops.core.records import Region
from vlops.data.regions import decode_mask


def fields(records, *names):
    return [tuple(getattr(record, name) for name in names) for record in records]


def test_flickr8k(tmp_path):
    put_photos(tmp_path, "images/1_aa.jpg", "images/2_bb.jpg", "images/3_cc.jpg")
    write(tmp_path / "Flickr_8k.devImages.txt", "1_aa.jpg\n")
    write(tmp_path / "Flickr_8k.testImages.txt", "2_bb.jpg\n")
    lines = '1_aa.jpg#0\t"A dog , running .\n2_bb.jpg#0\tA cat .\n3_cc.jpg#0\tA cow .\n'
    assert fields(
        read(write(tmp_path / "Flickr8k.token.txt", lines)), "id", "caption", "split"
    ) == [
        ("1_aa.jpg#0", '"A dog , running .', "val"),
        ("2_bb.jpg#0", "A cat .", "test"),
        ("3_cc.jpg#0", "A cow .", "train"),
    ]


def test_flickr30k_entities(tmp_path):
    put_photos(tmp_path, "images/123_0a1b2c3d4e.jpg")
    box = "<bndbox><xmin>21</xmin><ymin>41</ymin><xmax>100</xmax><ymax>400</ymax></bndbox>"
    write(
        tmp_path / "entities/Annotations/123.xml",
        "<annotation><size><width>200</width><height>400</height></size>"
        f"<object><name>1</name><name>3</name>{box}</object>"
        "<object><name>2</name><nobndbox>1</nobndbox></object></annotation>",
    )
    sentence = "[/EN#1/people A man] in [/EN#2/scene a park] by [/EN#3/people/other himself] ."
    write(tmp_path / "entities/Sentences/123.txt", sentence)
    write(tmp_path / "entities/test.txt", "123\n")
    assert fields(read(tmp_path / "entities"), "caption", "split", "regions") == [
        (
            "A man in a park by himself .",
            "test",
            (Region((10, 10, 50, 100), "people", ((0, 5), (19, 26))),),
        )
    ]


def test_karpathy(tmp_path):
    put_photos(tmp_path, "val2014/COCO_val2014_000000000042.jpg")
    image = {"filepath": "val2014", "filename": "COCO_val2014_000000000042.jpg", "split": "restval"}
    document = {"images": [image | {"sentences": [{"raw": "One."}, {"raw": "Two."}]}]}
    records = read(write(tmp_path / "dataset_coco.json", document))
    assert fields(records, "caption", "split") == [("One.", "train"), ("Two.", "train")]


def test_coco_captions_trust_no_ids(tmp_path):
    put_photos(tmp_path, "a.jpg", "b.jpg", "c.jpg")
    images = [{"id": n, "file_name": f"{name}.jpg"} for n, name in ((0, "a"), (1, "b"), (1, "c"))]
    captions = [{"id": 0, "image_id": n, "caption": c} for n, c in ((0, "x"), ("0", "y"), (1, "z"))]
    captions.append({"id": 0, "image_id": 7, "caption": "lost"})
    file = write(tmp_path / "captions.json", {"images": images, "annotations": captions})
    assert sorted(record.caption for record in review(file).merged.records) == ["x", "y"]
    assert rejections(file) == {
        "annotation 3": "the file lists 2 images with the id 1",
        "annotation 4": "the file lists 0 images with the id 7",
    }


def test_coco_instances(tmp_path):
    put_photos(tmp_path, "a.jpg", "b.jpg")
    square = {"bbox": [20, 40, 100, 80], "segmentation": [[20, 40, 120, 40, 120, 120, 20, 120]]}
    crowd = {
        "bbox": [0, 0, 20, 400],
        "segmentation": {"size": [400, 200], "counts": [0, 8000, 72000]},
    }
    document = {
        "images": [
            {"id": n, "file_name": name, "width": 200, "height": 400}
            for n, name in enumerate(("a.jpg", "b.jpg"))
        ],
        "categories": [{"id": 90, "name": "brush"}, {"id": 3, "name": "car"}],
        "annotations": [
            {"id": 0, "image_id": 0, "category_id": 90, "iscrowd": 0, **square},
            {"id": 0, "image_id": 0, "category_id": 3, "iscrowd": 1, **crowd},
        ],
    }
    file = write(tmp_path / "instances_val2017.json", document)
    full, empty = read(file)
    assert fields(full.regions, "label", "box", "crowd") == [
        ("brush", (10, 10, 60, 30), False),
        ("car", (0, 0, 10, 100), True),
    ]
    for region in full.regions:
        left, top, right, bottom = map(int, region.box)
        mask = decode_mask(region, full.size)
        assert mask[top:bottom, left:right].all()
        assert mask.sum() == (right - left) * (bottom - top)
    assert (empty.regions, empty.size, empty.split) == ((), (100, 100), "val")
    assert "scaled from the declared size" in "".join(review(file).delivery.notes)


def test_mdetr(tmp_path):
    put_photos(tmp_path, "5.jpg")
    image = {"file_name": "5.jpg", "width": 100, "height": 100, "dataset_name": "refcoco"}
    box = {"image_id": 2, "category_id": 1, "bbox": [1, 2, 3, 4], "tokens_positive": [[4, 7]]}
    images = [image | {"id": 1, "caption": "nothing"}, image | {"id": 2, "caption": "red tie"}]
    file = write(
        tmp_path / "final.json", {"images": images, "annotations": [box], "categories": []}
    )
    assert fields(read(file), "caption", "regions", "tags") == [
        ("nothing", (), ("refcoco",)),
        ("red tie", (Region((1, 2, 4, 6), spans=((4, 7),)),), ("refcoco",)),
    ]


def test_vqa_v2_from_either_file(tmp_path):
    put_photos(tmp_path, "train2014/COCO_train2014_000000000009.jpg")
    asked = {"image_id": 9, "question_id": 9001}
    answered = asked | {"answer_type": "number", "answers": [{"answer": "2"}, {"answer": "none"}]}
    questions = {"questions": [asked | {"question": "How many?"}]}
    first = write(tmp_path / "v2_OpenEnded_mscoco_train2014_questions.json", questions)
    with pytest.raises(RefusedError, match=r"v2_mscoco_train2014_annotations\.json"):
        read(first)
    second = write(tmp_path / "v2_mscoco_train2014_annotations.json", {"annotations": [answered]})
    for file in (first, second):
        assert fields(read(file), "id", "question", "answers", "tags", "split") == [
            ("vqa-9001", "How many?", ("2", "none"), ("number",), "train")
        ]


GQA = {"imageId": "n7", "question": "Q?", "answer": "no", "isBalanced": True}
AOKVQA = {"image_id": 42, "question_id": "x", "question": "Q?", "choices": ["a", "b"]}
AOKVQA |= {"correct_choice_idx": 1, "direct_answers": ["c"], "rationales": ["Since."]}
VQA_X = {"question": "Q?", "answers": [{"answer": "a"}], "image_id": "42", "explanation": ["so"]}
NLVR2 = {"identifier": "dev-8-0-1", "sentence": "Two.", "label": "False", "synset": "dog"}
SNLI = {"Flikr30kID": "555.jpg", "pairID": "p", "sentence1": "No.", "sentence2": "A man."}


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        (
            "testdev_balanced_questions.json",
            {"20": GQA | {"types": {"structural": "verify"}}},
            {"id": "gqa-20", "answers": ("no",), "tags": ("verify",), "split": "test"},
        ),
        (
            "aokvqa.json",
            [AOKVQA | {"difficult_direct_answer": False, "split": "val"}],
            {"right_choice": 1, "answers": ("c",), "explanations": ("Since.",), "split": "val"},
        ),
        (
            "vqaX_val.json",
            {"1": VQA_X | {"image_name": "COCO_val2014_000000000042.jpg"}},
            {"question": "Q?", "answers": ("a",), "explanations": ("so",)},
        ),
        (
            "actX_train.json",
            {"1": {"image_name": "n7.jpg", "answers": "yoga", "explanation": ["a mat"]}},
            {"label": "yoga", "explanations": ("a mat",), "split": "train"},
        ),
        (
            "snli_ve_dev.jsonl",
            [SNLI | {"gold_label": "neutral"}],
            {"text": "A man.", "context": None, "label": "neutral", "split": "val"},
        ),
        (
            "esnlive_test.csv",
            ",pairID,Flickr30kID,hypothesis,gold_label,explanation\n4,p,555.jpg,A man.,neutral,So.",
            {"text": "A man.", "label": "neutral", "explanations": ("So.",), "split": "test"},
        ),
        ("dev.json", [NLVR2], {"text": "Two.", "label": "false", "split": "val"}),
    ],
)
def test_sets_of_questions_and_statements(tmp_path, name, content, expected):
    names = "n7.jpg 000000000042.jpg 555_0123456789.jpg 3/dev-8-0-img0.png 3/dev-8-0-img1.png"
    put_photos(tmp_path / "images", *names.split())
    [record] = read(write(tmp_path / "labels" / name, content))
    assert {key: getattr(record, key) for key in expected} == expected
    assert len(set(record.images)) == (2 if content == [NLVR2] else 1)


def test_an_id_that_fits_two_photos_is_not_guessed(tmp_path):
    put_photos(tmp_path, "old/n7.jpg", "new/n7.jpg")
    [reason] = rejections(write(tmp_path / "gqa.json", {"1": GQA})).values()
    assert "new/n7.jpg or old/n7.jpg" in reason


def test_visual7w(tmp_path):
    put_photos(tmp_path, "v7w_1.jpg", "v7w_2.jpg")
    lines = 'v7w_1.jpg\tWhat, then?\t"Stop." | Go, now.\nv7w_2.jpg\tWho?\tMe. | You.\n'
    records = read(
        write(tmp_path / "v7w.TrainImages.txt", lines),
        columns=["image", "question", "choices"],
        values={"right_choice": "0"},
        split_lists=[write(tmp_path / "photos-test.txt", "v7w_2.jpg\n")],
    )
    assert fields(records, "choices", "right_choice", "split") == [
        (('"Stop."', "Go, now."), 0, "train"),
        (("Me.", "You."), 0, "test"),
    ]


def test_vcr(tmp_path):
    put_photos(tmp_path, "film/1.jpg")
    shapes = {"boxes": [[0, 0, 20, 20, 0.9]] * 2, "segms": [[[[0, 0], [20, 0], [20, 20]]], []]}
    write(tmp_path / "film/1.json", shapes | {"width": 200, "height": 200})
    entry = {
        "img_fn": "film/1.jpg",
        "metadata_fn": "film/1.json",
        "annot_id": "val-1",
        "objects": ["person", "person"],
        "question": ["Why", "is", [1], "here"],
        "answer_choices": [["No"], [[0, 1], "met"]],
        "answer_label": 1,
        "rationale_choices": [["So"], ["Thus"]],
        "rationale_label": 0,
    }
    records = read(write(tmp_path / "val.jsonl", [entry]))
    assert fields(records, "question", "context", "right_choice") == [
        ("Why is person 2 here", None, 1),
        ("Why is person 2 here", "person 1 and person 2 met", 0),
    ]
    assert records[0].regions[1] == Region((0, 0, 10, 10), "person 2")


def test_label_studio(tmp_path):
    put_photos(tmp_path, "my cat.jpg")
    drawn = {"type": "rectanglelabels", "original_width": 400, "original_height": 400}
    box = {"x": 50, "y": 20, "width": 30, "height": 10, "rectanglelabels": ["cat"]}
    results = [
        {"type": "choices", "value": {"choices": ["indoors"]}},
        {"type": "textarea", "value": {"text": ["A cat."]}},
        drawn | {"value": box},
        drawn | {"value": box | {"rotation": 90}},
    ]
    task = {"id": 1, "data": {"image": "/data/upload/3/0f1e2d3c-my%20cat.jpg"}}
    annotations = [{"result": results}, {"result": [], "was_cancelled": True}]
    label, caption, boxes = read(write(tmp_path / "a.json", [task | {"annotations": annotations}]))
    assert (label.label, caption.caption) == ("indoors", "A cat.")
    assert fields(boxes.regions, "label", "box") == [
        ("cat", (50, 20, 80, 30)),
        ("cat", (40, 20, 50, 50)),
    ]
    file = write(tmp_path / "b.json", [task | {"annotations": []}])
    assert rejections(file) == {"record 1": "the task has not been annotated"}


def test_image_folders(tmp_path):
    put_photos(tmp_path, "hf/train/a.png", "hf/test/a.png", "pets/val/cat/1.jpg", "plain/1.jpg")
    write(tmp_path / "hf/train/metadata.csv", "file_name,text\na.png,A caption.")
    objects = {"bbox": [[1, 2, 3, 4]], "categories": [0]}
    write(tmp_path / "hf/test/metadata.jsonl", [{"file_name": "a.png", "objects": objects}])
    assert fields(read(tmp_path / "hf"), "caption", "regions", "split") == [
        (None, (Region((1, 2, 4, 6), "0"),), "test"),
        ("A caption.", (), "train"),
    ]
    assert fields(read(tmp_path / "pets"), "label", "split") == [("cat", "val")]
    write(tmp_path / "plain/1.txt", "One.\nTwo.\n")
    assert fields(read(tmp_path / "plain"), "caption") == [("One.",), ("Two.",)]


def test_a_class_may_be_named_like_a_split(tmp_path):
    names = [
        "test/auto",
        "test/train",
        "train/bus",
        "train/train",
        "vehicles/bus",
        "vehicles/train",
    ]
    put_photos(tmp_path, *(f"{name}/1.png" for name in names))
    found = fields(read(tmp_path), "label", "split")
    assert [label for label, _ in found] == ["auto", "train", "bus", "train", "bus", "train"]
    assert [split for _, split in found[:4]] == ["test", "test", "train", "train"]


def test_images_inside_parquet_and_webdataset(tmp_path):
    images = [encode(photo(n), "JPEG") for n in range(2)]
    rows = [{"image": {"bytes": i, "path": "x.jpg"}, "text": f"t{n}"} for n, i in enumerate(images)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "train-00000.parquet")
    files = {"0.jpg": images[0], "0.txt": b"t0", "1.json": b'{"caption": "t1"}', "1.jpg": images[1]}
    with tarfile.open(shard := tmp_path / "train-000.tar", "w") as tar:
        for name, data in files.items():
            member = tarfile.TarInfo(f"part/{name}")
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
        end = tar.offset
    records = read(shard)
    assert records == read(tmp_path / "train-00000.parquet")
    assert fields(records, "caption", "split") == [("t0", "train"), ("t1", "train")]
    assert records[0].images != records[1].images
    for length in (end - 700, end):
        with pytest.raises(RefusedError, match="not a whole tar"):
            read(write(tmp_path / "cut.tar", shard.read_bytes()[:length]))


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("sentence label", "{text} 1"),
        (
            "index genre sentence1_parse sentence1 sentence2 label1 gold_label",
            "{n} a b Then {text} 0 1",
        ),
        ("index question sentence label", "{n} {text} Then 1"),
        ("id qid1 qid2 question1 question2 is_duplicate", "{n} 7 8 Then {text} 1"),
        ("Quality #1_ID #2_ID #1_String #2_String", "1 7 8 Then {text}"),
    ],
)
@pytest.mark.parametrize("texts", [['"Jaws" is long', "Is it?"], ['"It began', "on", 'and ended"']])
def test_glue_tables_are_text_with_their_quotes_kept(tmp_path, header, row, texts):
    lines = [row.replace(" ", "\t").format(n=n, text=text) for n, text in enumerate(texts)]
    records = read(
        write(tmp_path / "dev_matched.tsv", "\n".join([header.replace(" ", "\t"), *lines]))
    )
    context = "Then" if "Then" in row else None
    found = [(r.images, r.question, r.text, r.context, r.label, r.split) for r in records]
    assert found == [((), None, text, context, "1", "val") for text in texts]
