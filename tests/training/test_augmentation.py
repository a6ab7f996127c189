import numpy as np
import pytest
from pycocotools import mask as rle

from vlops.core.recipes import Augmentation
from vlops.core.records import Record, Region
from vlops.modeling.tokenizer import learn_tokenizer
from vlops.training.augmentation import joined, reframed
from vlops.training.things import mask_of

BOTH = Augmentation(flip=True, crop=True)


def photo(caption):
    """80 by 40, stored squashed, with one white thing."""
    inside = np.zeros((40, 80), "u1", order="F")
    inside[10:30, 10:30] = 1
    region = Region((10, 10, 30, 30), spans=((0, 5),), mask=rle.encode(inside)["counts"].decode())
    pixels = np.dstack([255 * inside.repeat(2, axis=0)] * 3)
    return Record("a", ("0",), caption, regions=(region,), size=(80, 40)), pixels


def extent(inside, size):
    rows, columns = inside.nonzero()
    corners = columns.min(), rows.min(), columns.max() + 1, rows.max() + 1
    return np.array(corners) * np.tile(np.divide(size, inside.shape[::-1]), 2)


def test_boxes_and_masks_stay_on_their_pixels():
    record, pixels = photo("a box, a laptop and a bright stop sign")
    places = set()
    for seed in range(20):
        [moved], seen = reframed([record], pixels, BOTH, np.random.default_rng(seed))
        [region] = moved.regions
        np.testing.assert_allclose(extent(seen[..., 0] > 127, moved.size), region.box, atol=1)
        np.testing.assert_allclose(extent(mask_of(moved, region), moved.size), region.box)
        assert np.ptp(np.reshape(region.box, (2, 2)), axis=0).tolist() == [20, 20]
        places.add((region.box[0] > moved.size[0] / 2, moved.size == record.size))
    assert places >= {(True, False), (False, False)}


@pytest.mark.parametrize("caption", ["a box on the Left", "a box, rightmost", "a box at the top"])
def test_words_about_places_keep_every_record_of_their_photo_as_it_is(caption):
    (record, pixels), (other, _) = photo(caption), photo("a box")
    for seed in range(5):
        moved, seen = reframed([other, record], pixels, BOTH, np.random.default_rng(seed))
        assert moved == [other, record]
        assert (seen == pixels).all()


def test_joined_sentences_keep_their_words_and_share_their_things():
    dog, hat = (0, 0, 5, 5), (1, 1, 2, 2)
    first = Record("a", caption="a dog runs", regions=(Region(dog, spans=((0, 5),)),))
    regions = Region(hat, spans=((0, 5),)), Region(dog, spans=((9, 14),))
    second = Record("b", caption="a hat on a pup.", regions=regions)
    both = joined(first, [second, second], learn_tokenizer(["a dog runs hat on pup"], 14))
    assert both.caption == "a dog runs. a hat on a pup."
    words = {one.box: [both.caption[a:b] for a, b in one.spans] for one in both.regions}
    assert words == {dog: ["a dog", "a pup"], hat: ["a hat"]}
