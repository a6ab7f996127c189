import base64
import io

import numpy as np
import pytest
from data.deliveries import encode
from PIL import Image
from pycocotools import mask as rle
from rich.console import Console

from vlops.cli.model_output import describe_result, scores_table
from vlops.core.errors import UsageError
from vlops.evaluation.showing.drawing import draw_result
from vlops.evaluation.showing.targets import check_target

GREY = (90, 90, 90)
PNG = base64.b64encode(encode(Image.new("RGB", (32, 32), "red"))).decode()


def grey(size=(100, 100), **options):
    return encode(Image.new("RGB", size, GREY), "TIFF" if max(size) > 1000 else "PNG", **options)


def region(box=(50, 50, 90, 90), confidence=0.9, words="dog", **more):
    return {"box": box and list(box), "confidence": confidence, "words": words, **more}


def painted(picture):
    return (np.asarray(picture) != GREY).any(axis=2)


def printed(*parts):
    console = Console(file=io.StringIO(), width=200, markup=False)
    console.print(*parts)
    return " ".join(console.file.getvalue().split())


def test_a_box_and_its_mask_lie_on_the_upright_photo():
    exif, pixels = Image.Exif(), np.zeros((128, 64), np.uint8, "F")
    exif[0x0112], pixels[80:100, 10:30] = 6, 1
    mask = rle.encode(pixels)
    found = region((8, 64, 56, 120), mask=mask | {"counts": mask["counts"].decode()})
    picture = draw_result("segmentation", {"regions": [found]}, [grey((128, 64), exif=exif)], ["a"])
    assert picture.size == (256, 512)
    paint = painted(picture)
    assert paint[320:400, 40:120].all() and not paint[270:470, 125:215].any()
    assert paint[256:480, 32].all() and paint[256:480, 223].all() and not paint[485:].any()


def test_only_detections_need_confidence_and_a_cut_phrase_has_no_box():
    result = {"regions": [region(confidence=0.49), region(None)]}
    assert painted(draw_result("grounding", result, [grey()], ["a", "b", "c"])).any()
    for task in ("detection", "open_detection"):
        assert not painted(draw_result(task, result, [grey()], []))[:512].any()


@pytest.mark.parametrize("size", [(1, 1), (16, 12), (3000, 2000), (900, 2), (2, 900)])
@pytest.mark.parametrize("words", ["grün 犬 🐕\nكلب", "x" * 10_000], ids=["foreign", "long"])
def test_a_label_is_whole_and_readable_at_any_size(size, words):
    corner = region((size[0] - 1, size[1] - 1, *size), words=words)
    picture = draw_result("grounding", {"regions": [corner]}, [grey(size)], [words])
    label_rows = ((np.asarray(picture) == (255, 176, 0)).all(axis=2).sum(axis=1) > 30).sum()
    assert label_rows >= max(16, max(picture.size) / 50)


def test_an_older_bundle_s_regions_are_named_by_the_texts():
    old = {"regions": [{"box": [50, 50, 90, 90], "confidence": 0.9}]}
    new = draw_result("referring", {"regions": [region()]}, [grey()], ["dog"])
    assert draw_result("referring", old, [grey()], ["dog"]) == new


@pytest.mark.parametrize("texts", [["Where?"], []])
def test_attention_lights_its_cell_above_the_answer(texts):
    answer = {"answer": "here", "explanation": "", "attention": [[0.1, 0.7], [0.1, 0.1]]}
    picture = draw_result("explanation", {"answers": [answer]}, [grey((200, 100))], texts)
    light = np.asarray(picture.convert("L"))
    assert light[:256].reshape(2, 128, 2, 256).mean(axis=(1, 3)).argmax() == 1
    assert light[256:].min() < 50 < 250 < light[256:].max()


def test_a_generated_picture_is_kept_as_it_is():
    one = draw_result("text_to_image", {"pictures": [{"png": PNG}]}, [], ["red"])
    assert one.tobytes() == Image.new("RGB", (32, 32), "red").tobytes()
    grid = draw_result("text_to_image", {"pictures": [{"png": PNG}] * 3}, [], list("abc"))
    assert (np.asarray(grid) == (255, 0, 0)).all(axis=2).sum() == 3 * 512**2


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("a.png", "would be lost"),
        ("link.png", "would be lost"),
        ("out.pdf", "should end in .png"),
        ("missing/out.png", "no folder"),
        (".", "is a folder"),
    ],
)
def test_a_bad_place_to_draw_is_refused(tmp_path, name, message):
    (photo := tmp_path / "a.png").touch()
    (tmp_path / "link.png").symlink_to(photo)
    with pytest.raises(UsageError, match=message):
        check_target(tmp_path / name, [".png"], [photo])


def sure(**fields):
    return [{"confidence": 0.5, **fields}]


@pytest.mark.parametrize(
    ("result", "texts", "shown"),
    [
        ({"answers": sure(answer="yes")}, ["Is it?", "It is."], "Is it? yes 50.0%"),
        ({"answers": sure(answer="run", explanation="fast")}, [], "a.jpg run fast 50.0%"),
        ({"classes": sure(answer="dog")}, ["dog", "cat"], "a.jpg dog 50.0%"),
        ({"captions": sure(text="a dog")}, [], "a.jpg a dog 50.0%"),
        ({"translations": sure(text="Hund")}, ["dog"], "dog Hund 50.0%"),
        ({"concepts": sure(answer="dog")}, [], "dog 50.0%"),
        ({"concepts": []}, [], "Nothing was found"),
        ({"pictures": sure(png=PNG)}, ["red"], "red 50.0% To get the picture, add --draw"),
        ({"regions": sure(box=[1, 2, 3, 4])}, ["it"], "it [1, 2, 3, 4] 50.0%"),
        ({"regions": [region(None)], "truncated": True}, ["a", "dog"], "dog none"),
        ({"regions": [region(attributes=["red"])]}, [], "dog (red) [50, 50, 90, 90] 90.0%"),
        ({"regions": [region(mask={"counts": PNG})]}, ["dog"], "has a mask"),
        ({"regions": [region()] * 12 + [region(confidence=0.1)] * 30}, [], "lists 30 more"),
        ({"regions": []}, [], "Nothing was found"),
    ],
)
def test_every_result_is_put_in_words(result, texts, shown):
    text = printed(*describe_result(result | {"version": "shop@1"}, ["a.jpg"], texts))
    assert shown in text and PNG[:12] not in text


def test_scores_read_as_papers_give_them():
    def row(value):
        return {"value": value, "blind": value / 2, "count": 7}

    scores = {
        "captioning": {"cider_d": row(1.204), "bleu_4": row(0.3)},
        "text": {"accuracy": row(1)},
    }
    text = printed(scores_table(scores))
    assert text.endswith(
        "cider_d 120.4 60.2 7 captioning bleu_4 30.0 15.0 7 text accuracy 100.0% 7"
    )
