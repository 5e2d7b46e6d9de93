"""Locates an image in a transform's output, by perturbing input pixels and measuring the response."""

from collections.abc import Callable

import cv2
import numpy as np

from ...utils.placement import Placement, Span

# Maps an image to an (H, W, C) array. It may modify its argument in place.
ImageFunction = Callable[[np.ndarray], np.ndarray]

# A dark texture, which unlike a constant survives standardisation. Its length is prime, so that rows differ.
_TEXTURE = 32 + np.arange(251) * 37 % 64
# The fraction of a side that is perturbed to detect a cropped edge.
_EDGE_FRACTION = 1 / 64
# Marker centres, as fractions of (height, width). No flip or rotation maps one onto another.
_MARKER_CENTRES = ((0.2, 0.15), (0.75, 0.35), (0.4, 0.85))
_MARKER_SIZE_FRACTION = 0.08
# The response at a marker's expected position must reach this fraction of the maximum response.
_MIN_RELATIVE_RESPONSE = 0.4


def _make_dark_and_light_probes(image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    dark = np.resize(_TEXTURE.astype(np.uint8), image.shape)
    return dark.astype(image.dtype), (255 - dark).astype(image.dtype)


def _find_span(is_content: np.ndarray) -> Span:
    indices = np.flatnonzero(is_content)
    return indices[0] / len(is_content), (indices[-1] + 1) / len(is_content)


def find_content_spans(transform: ImageFunction, image: np.ndarray) -> tuple[Span, Span]:
    """Return the row and column spans of the output that depend on the input. The remainder is padding."""
    dark, light = map(transform, _make_dark_and_light_probes(image))
    if dark.shape != light.shape or not (is_content := (dark != light).any(2)).any():
        return Placement().spans
    return _find_span(is_content.any(1)), _find_span(is_content.any(0))


def is_edge_preserving(transform: ImageFunction, image: np.ndarray) -> bool:
    """Return whether all four edges of ``image`` affect the output."""
    dark, light = _make_dark_and_light_probes(image)
    baseline = transform(dark.copy())
    rows, columns = (max(round(side * _EDGE_FRACTION), 2) for side in image.shape[:2])
    for edge in (np.s_[:rows, :], np.s_[-rows:, :], np.s_[:, :columns], np.s_[:, -columns:]):
        probe = dark.copy()
        probe[edge] = light[edge]
        if np.array_equal(transform(probe), baseline):
            return False
    return True


def _make_marker(shape: tuple[int, ...], centre: tuple[float, float]) -> np.ndarray:
    marker, radius = np.zeros(shape[:2], np.uint8), _MARKER_SIZE_FRACTION / 2
    rows, columns = (
        slice(int((position - radius) * side), int((position + radius) * side) + 1)
        for position, side in zip(centre, shape, strict=False)
    )
    marker[rows, columns] = 1
    return marker


def is_placement_correct(placement: Placement, transform: ImageFunction, image: np.ndarray) -> bool:
    """Return whether markers on ``image`` appear in the output where ``placement`` predicts.

    The real image is used, because a transform may crop by content.
    """
    baseline, low, high = transform(image.copy()).astype(np.float32), image.min(), image.max()
    for centre in _MARKER_CENTRES:
        marker, probe = _make_marker(image.shape, centre), image.copy()
        probe[marker > 0] = np.where(image[marker > 0] < low / 2 + high / 2, high, low)
        output = transform(probe)
        if output.shape != baseline.shape:
            return False
        expected = placement.warp_array(marker, baseline.shape[:2], 0, cv2.INTER_NEAREST_EXACT) > 0
        if not expected.any():
            continue
        response = np.abs(output - baseline).sum(2)
        max_response = cv2.blur(response, (int(expected.any(0).sum()), int(expected.any(1).sum()))).max()
        if response[expected].mean() < _MIN_RELATIVE_RESPONSE * max_response:
            return False
    return True
