import numpy as np
import pytest

from jaxcells.demo import data


def test_the_splits_have_the_published_sizes():
    train, test = data.load()
    assert train.frames.shape == (270, 26, data.CHANNELS)
    assert test.frames.shape == (370, 29, data.CHANNELS)
    assert np.bincount(train.speakers).tolist() == [30] * data.SPEAKERS
    assert np.bincount(test.speakers).tolist() == [31, 35, 88, 44, 29, 24, 40, 50, 29]
    assert (train.lengths.min(), train.lengths.sum()) == (7, 4274)
    assert (test.lengths.min(), test.lengths.sum()) == (7, 5687)


def test_the_values_are_those_of_the_source_files():
    train, test = data.load()
    assert train.frames[0, :2, :2].tolist() == [[1.860936, -0.207383], [1.891651, -0.193249]]
    assert test.frames[-1, test.lengths[-1] - 1, -1] == 0.224688
    assert train.frames.sum() == pytest.approx(-1057.452303, abs=1e-7)
    assert test.frames.sum() == pytest.approx(-2146.513430, abs=1e-7)


def test_standardising_uses_only_the_real_frames_of_the_reference():
    train, test = data.load()
    frames = np.concatenate([x[:n] for x, n in zip(train.frames, train.lengths, strict=True)])
    scaled, length = data.standardised(test, train), test.lengths[0]
    expected = (test.frames[0, :length] - frames.mean(0)) / frames.std(0)
    np.testing.assert_allclose(scaled.frames[0, :length], expected, rtol=1e-6)
    assert not scaled.frames[0, length:].any()
    assert scaled.frames.dtype == np.float32
