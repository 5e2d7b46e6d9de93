from pathlib import Path

import numpy as np
import pytest
import torch

from mmseg_osuda.selection.significance import compute_change_interval, list_degraded_images


def test_change_interval_and_degraded_images_match_reference():
    changes = np.random.default_rng(0).integers(-10, 21, 100)
    before = torch.tensor([[[50], [100]]] * 100)
    after = before + torch.tensor([[[change], [0]] for change in changes])
    margin = 1.645 * changes.std() / 10
    assert compute_change_interval(before, after) == pytest.approx(
        [changes.mean() - margin, changes.mean() + margin], abs=0.2
    )
    assert compute_change_interval(before[:4], after[:4]) is None
    worse = list_degraded_images(before, after, [Path(str(index)) for index in range(100)])
    assert [round(entry['after'] - entry['before']) for entry in worse] == sorted(changes[changes < -1])
