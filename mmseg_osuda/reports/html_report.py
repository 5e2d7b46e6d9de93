"""``report.html``: a self-contained page about one run of ``adapt``."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..datasets.transforms.loading import get_display_image
from ..inputs.answers import MIN_ANSWER_COUNT
from ..inputs.image_set import ImageSet
from ..io.mask_files import Palette
from ..recipes.run_directory import RunDirectory
from ..utils.files import write_text
from .comparison import Comparison
from .model_pair import ModelPair
from .spot_check import build_spot_check_data
from .templates import TEMPLATES, encode_data_url

_MAX_CHART_POINTS = 60


def _build_chart(name: str, losses: Sequence[float]) -> dict[str, Any]:
    """Average ``losses`` over groups of iterations, and return a polyline in a 100 x 100 box with y pointing down."""
    groups = np.array_split(np.nan_to_num(losses), min(len(losses), _MAX_CHART_POINTS))
    means, point_count = np.array([group.mean() for group in groups]), max(len(groups), 2)
    y_max = 1.05 * means.max() or 1.0
    xs, ys = np.linspace(0, 100, point_count), 100 - 100 * np.resize(means, point_count) / y_max
    points = ' '.join(f'{x:.1f},{y:.1f}' for x, y in zip(xs, ys, strict=True))
    return dict(name=name, points=points, y_max=y_max, first=means[0], last=means[-1], iteration_count=len(losses))


def write_report(
    directory: RunDirectory,
    summary: Mapping[str, Any],
    pair: ModelPair,
    comparison: Comparison,
    loss_curves: Mapping[str, Sequence[float]],
    palette: Palette,
    images: ImageSet,
) -> None:
    """Write ``directory.report``, after the models. The keys of ``summary`` are variables of the template."""

    def load_image(name: str) -> np.ndarray:
        return get_display_image(images.load(images.root / name))

    classes = list(comparison.frequencies_before)
    page = TEMPLATES.get_template('report.html').render(
        summary,
        change=summary['rejected'] or summary,
        pair=pair,
        comparison=comparison,
        examples=[
            (example.file.relative_to(images.root), example.changed_fraction, [*map(encode_data_url, example.panels)])
            for example in comparison.examples
        ],
        colours={name: '#' + bytes(colour).hex() for name, colour in zip(classes, palette, strict=True)},
        charts=[_build_chart(name, losses) for name, losses in loss_curves.items()],
        model_path=directory.model,
        student_path=directory.rejected_model if directory.rejected_model.exists() else None,
        min_answer_count=MIN_ANSWER_COUNT,
        spot_check=build_spot_check_data(comparison.disagreements, classes, load_image),
    )
    write_text(directory.report, page)
