import numpy as np
import pytest

from iaf_jax.data.datasets.s3dis import NAMES
from iaf_jax.metrics.confusion import confusion_matrix, summarise_confusion


def scores(truth, prediction, names=NAMES):
    return summarise_confusion(confusion_matrix(np.array(truth), np.array(prediction), len(names)), names)


def test_a_worked_example():
    got = scores([0, 0, 0, 0, 1, 1], [0, 0, 0, 1, 1, 2], "abc")
    assert got["iou"] == {"a": 75, "b": pytest.approx(100 / 3), "c": None}
    assert (got["oa"], got["macc"], got["miou"]) == pytest.approx((400 / 6, 62.5, (75 + 100 / 3) / 2))


def test_perfect_predictions_of_three_classes_score_100():
    got = scores([0, 2, 7, 7], [0, 2, 7, 7])
    assert (got["miou"], got["macc"], got["oa"]) == (100, 100, 100)
    assert set(got["absent"]) == set(NAMES) - {"ceiling", "wall", "table"}


@pytest.mark.parametrize("ignored", [13, -1, 255])
def test_any_ignore_value_gives_the_same_scores(ignored):
    assert scores([0, 12, ignored, 12], [0, 12, 12, 0]) == scores([0, 12, 12], [0, 12, 0])


def test_nothing_to_score_is_undefined():
    assert scores([-1], [0])["miou"] is None
