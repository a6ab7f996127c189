import numpy as np
import pytest
from scipy import stats

from vlops.release.intervals import resample


def test_a_proportion_gets_jeffreys_interval():
    interval = resample(np.repeat([1.0, 0.0], [70, 30]), np.arange(100), 0.95)
    expected = stats.beta(70.5, 30.5).ppf([0.05, 0.95])
    assert [interval.low, interval.high] == pytest.approx(expected, abs=0.005)


def test_examples_about_one_image_count_once():
    values, images = np.repeat([1.0, 0.0], [70, 30]), np.arange(100)
    once, fivefold = (
        resample(values, images, 0.95),
        resample(values.repeat(5), images.repeat(5), 0.95),
    )
    assert (fivefold.low, fivefold.high) == pytest.approx((once.low, once.high))


def test_a_few_equal_results_prove_little():
    outcomes = [resample(np.zeros(n), np.arange(n), 0.95, -1).judge(-0.03, 30) for n in (30, 100)]
    assert outcomes == ["inconclusive", "pass"]


def test_the_records_that_are_asked_for_do_settle_it():
    def interval(times):
        values = np.repeat([1.0, -1.0, 0.0], np.array([10, 10, 180]) * times)
        return resample(values, np.arange(len(values)), 0.95, worst=-1)

    needed = 200 + interval(1).examples_to_settle(-0.015, 30)
    assert 1000 < needed < 1400
    assert [interval(n).judge(-0.015, 30) for n in (5, 7)] == ["inconclusive", "pass"]


@pytest.mark.parametrize(("gain", "least", "most"), [(-0.03, 0, 0.1), (0, 0.8, 1), (0.02, 0.98, 1)])
def test_how_often_a_version_passes(gain, least, most):
    random, passes = np.random.default_rng(1), []
    for _ in range(60):
        values = random.choice([1.0, -1.0, 0], 1000, p=[0.05 + gain / 2, 0.05 - gain / 2, 0.9])
        passes.append(resample(values, np.arange(1000), 0.95, -1).judge(-0.03, 30) == "pass")
    assert least <= np.mean(passes) <= most
