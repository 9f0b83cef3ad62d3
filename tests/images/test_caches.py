"""The cache of features, and the inputs that are prepared ahead, stay within their sizes."""

import os
import threading
from pathlib import Path

import torch

from framework.data.images.ahead import InputsAhead
from framework.data.images.picture import ImageForm, Picture, PlacedImage
from framework.models.vision.feature_cache import FeatureCache


def features(number):
    return {"pooler_output": torch.full((10, 25), float(number))}


def stored():
    return {path.stem: path for path in Path("cache/images").glob("*/*")}


def test_a_full_cache_keeps_what_this_run_uses_and_drops_what_earlier_ones_left():
    earlier = FeatureCache("one model", 4000)
    for number in range(9):
        earlier.put(f"old{number}", features(number))
    assert stored().keys() == {"old0", "old1", "old2"}
    for path in stored().values():
        os.utime(path, (0, 0))
    later = FeatureCache("one model", 4000)
    assert later.get("old1")["pooler_output"].equal(features(1)["pooler_output"])
    for number in range(9):
        later.put(f"new{number}", features(number))
    assert stored().keys() == {"old1", "new0", "new1"}
    assert sum(path.stat().st_size for path in stored().values()) <= 4000


def test_features_are_not_found_under_another_identity_or_once_damaged():
    FeatureCache("one model", 4000).put("cat", features(1))
    assert FeatureCache("other model", 4000).get("cat") is None
    content = bytearray(stored()["cat"].read_bytes())
    content[-2] ^= 1
    stored()["cat"].write_bytes(content)
    assert FeatureCache("one model", 4000).get("cat") is None


def test_a_size_of_zero_writes_nothing():
    FeatureCache("one model", 0).put("cat", features(1))
    assert not Path("cache").exists()


def test_images_are_prepared_ahead_within_a_size():
    groups = [(PlacedImage(Picture(str(number), (1, 1)), ImageForm(0, 1, 1, (), 10)),) for number in range(20)]
    threads = []

    def prepare(group):
        threads.append(threading.current_thread())
        return {"digest": group[0].picture.digest}

    ahead = InputsAhead(prepare, most_bytes=30)
    ahead.expect(groups)
    for taken, group in enumerate(groups, 1):
        assert ahead.take(group) == {"digest": group[0].picture.digest}
        assert len(threads) <= taken + 3
    assert len(threads) == len(groups)
    assert threading.current_thread() not in threads
