import numpy as np
import pytest
from data.deliveries import put_photos, read, rejections, review, write
from PIL import Image
from pycocotools import mask as rle

from vlops.core.errors import UsageError
from vlops.core.images import decode_image
from vlops.data.regions import decode_mask
from vlops.data.scenes import write_scenes
from vlops.data.storage import read_records, write_records


@pytest.fixture
def labels(tmp_path):
    """Writes a file with a record for each list of regions, on a photo of 100 x 100."""
    put_photos(tmp_path, "a.png")

    def labels(*regions, **fields):
        rows = [{"image": "a.png", "regions": some, **fields} for some in regions]
        return write(tmp_path / "boxes.jsonl", rows)

    return labels


def patched_photo(folder, orientation):
    """Stores 40 x 20 pixels with a patch at (0, 0, 10, 5), and returns the patch as it is shown."""
    image, exif = Image.new("RGB", (40, 20)), Image.Exif()
    image.paste("white", (0, 0, 10, 5))
    exif[0x0112] = orientation
    image.save(folder / "a.png", exif=exif)
    return decode_image((folder / "a.png").read_bytes()).convert("1")


@pytest.mark.parametrize("orientation", range(1, 9))
def test_boxes_and_masks_cover_the_patch_in_every_orientation(tmp_path, labels, orientation):
    shown = patched_photo(tmp_path, orientation)
    runs = {"size": [20, 40], "counts": [0, *[5, 15] * 9, 5, 615]}
    masks = [[[0, 0, 10, 0, 10, 5, 0, 5]], runs, rle.frPyObjects(runs, 20, 40)["counts"].decode()]
    [record] = read(labels([{"box": [0, 0, 10, 5], "mask": m} for m in masks], frame="stored"))
    for region in record.regions:
        assert region.box == shown.getbbox()
        assert (decode_mask(region, record.size) == np.asarray(shown)).all()
    [record] = read(labels([{"box": shown.getbbox()}], frame="upright"))
    assert record.regions[0].box == shown.getbbox()


def test_the_declared_size_settles_the_frame_or_else_it_is_asked_for(tmp_path, labels):
    patched_photo(tmp_path, 6)
    for size, box in (([80, 40], [0, 0, 20, 10]), ([20, 40], [15, 0, 20, 10])):
        assert read(labels([{"box": box}], size=size))[0].regions[0].box == (15, 0, 20, 10)
    assert "--set frame=" in rejections(labels([{"box": [0, 0, 10, 5]}]))["line 1"]
    patched_photo(tmp_path, 3)
    assert "--set frame=" in rejections(labels([{"box": [0, 0, 10, 5]}], size=[40, 20]))["line 1"]
    patched_photo(tmp_path, 1)
    assert "on its side" in rejections(labels([{"box": [0, 0, 10, 5]}], size=[20, 40]))["line 1"]


def test_rounding_is_repaired_and_counted(labels):
    result = review(labels([{"bbox": [10, 10, 2, 0]}, {"bbox": [-0.5, 0, 20, 20]}]))
    assert [region.box for region in result.merged.records[0].regions] == [(0, 0, 19.5, 20)]
    assert result.delivery.notes == {
        "Boxes with no area were dropped": 1,
        "Boxes that overhang their image were clipped": 1,
    }


def test_corners_are_not_taken_for_widths(labels):
    suspect, either, extent = [60, 60, 90, 90], [5, 5, 30, 30], [50, 50, 10, 10]
    assert list(rejections(labels([{"bbox": suspect}], [{"bbox": extent}]))) == ["line 1"]
    file = labels([{"bbox": suspect}], [{"bbox": either}])
    assert ["probably corners" in reason for reason in rejections(file).values()] == [True, True]
    assert read(file, values={"box_format": "xyxy"})[0].regions[0].box == (60, 60, 90, 90)


def test_normalised_boxes_are_refused_until_declared(labels):
    file = labels([{"bbox": [0.1, 0.2, 0.5, 0.5]}])
    assert "probably normalised" in rejections(file)["line 1"]
    assert read(file, values={"size": "1,1"})[0].regions[0].box == (10, 20, 60, 70)


@pytest.mark.parametrize(
    ("region", "reason"),
    [
        ({"box": [50, 50, 10, 10]}, "box_format=xywh"),
        ({"box": [90, 90, 300, 300]}, "mostly outside"),
        ({"box": [1, 2, 3]}, "4 numbers"),
        ({"box": [1, 2, 30, float("nan")]}, "4 numbers"),
        ({"label": "cat"}, "needs a `box`"),
        ({"box": [1, 2, 30, 40], "spans": [[2, 99]]}, "covers no words"),
        ({"box": [1, 2, 30, 40], "spans": [[1, 2]]}, "covers no words"),
        ({"box": [1, 2, 30, 40], "phrase": "cat"}, "occurs 2 times"),
        ({"box": [1, 2, 30, 40], "mask": {"size": [100, 100], "counts": [5, 5]}}, "do not add up"),
        ({"box": [1, 2, 30, 40], "mask": "55"}, "do not add up"),
        ({"box": [1, 2, 30, 40], "mask": [[1, 2, 3, 4, 5, 6, 7]]}, "odd number"),
    ],
)
def test_a_wrong_region_rejects_its_record(labels, region, reason):
    assert reason in rejections(labels([region], caption="a cat and a cat"))["line 1"]


def test_spans_follow_their_words_when_the_text_is_tidied(labels):
    regions = [{"box": [1, 1, 9, 9], "spans": [[11, 15]]}, {"box": [1, 1, 9, 9], "phrase": "Café"}]
    [record] = read(labels(regions, caption="  cafe\u0301 du chat "))
    assert [record.caption[slice(*r.spans[0])] for r in record.regions] == ["chat", "café"]


def test_a_table_with_a_box_in_each_row(tmp_path):
    put_photos(tmp_path, "a.png", "b.png")
    rows = [
        "a.png,200,200,cat,0,0,20,20",
        'b.png,100,100,dog,"1,5",2,3,4',
        "a.png,200,200,dog,2,4,6,8",
    ]
    header = "filename,width,height,class,xmin,ymin,xmax,ymax\n"
    records = read(write(tmp_path / "boxes.csv", header + "\n".join(rows)))
    assert [[(r.label, r.box) for r in record.regions] for record in records] == [
        [("cat", (0, 0, 10, 10)), ("dog", (1, 2, 3, 4))],
        [("dog", (1.5, 2, 3, 4))],
    ]


@pytest.mark.parametrize(
    ("given", "names"),
    [
        (["red", " parked", "red"], ("red", "parked")),
        ("red|parked", ("red", "parked")),
        ({"occluded": False, "colour": "red", "parked": True, "rotation": 0.0}, ("red", "parked")),
        ({"lit": "yes", "wet": "No", "doors": "1", "make": "__undefined__"}, ("lit",)),
        ({"keyframe": True, "track_id": 1, "colours": ["red", "white"]}, ("red", "white")),
        ([{"id": 3, "value": "red"}], ()),
        ([4, 17], ()),
        (None, ()),
    ],
)
def test_attributes_are_read_as_names(tmp_path, labels, given, names):
    region = {"bbox": [1, 2, 30, 40], "attributes": given}
    coco = {
        "images": [{"id": 1, "file_name": "a.png"}],
        "categories": [{"id": 1, "name": "car"}],
        "annotations": [region | {"image_id": 1, "category_id": 1}],
    }
    for file in (labels([region]), write(tmp_path / "coco.json", coco)):
        [record] = read(file)
        assert record.regions[0].attributes == names
    write_records(tmp_path / "stored", [record])
    assert list(read_records(tmp_path / "stored")) == [record]


def test_attributes_do_not_make_another_record(labels):
    box = {"box": [1, 2, 30, 40]}
    [plain] = read(labels([box]))
    file = labels([box | {"attributes": ["red"]}], [box | {"attributes": ["parked"]}])
    [record] = review(file).merged.records
    assert (record.id, record.regions[0].attributes) == (plain.id, ("red", "parked"))


def test_scenes_can_lack_or_hold_one_kind_of_thing(tmp_path):
    def holding(**options):
        records = read(write_scenes(tmp_path, 30, tasks=["detection"], **options))
        return [any((*r.attributes, r.label) == kind for r in one.regions) for one in records]

    kind = ("red", "circle")
    assert set(holding()) == {True, False}
    assert not any(holding(without=kind))
    assert all(holding(only_with=kind))
    with pytest.raises(UsageError, match="colour"):
        holding(only_with=("circle", "red"))
