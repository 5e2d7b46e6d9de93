"""Label Studio: the JSON and JSON-MIN exports, with polygons, brushes, rectangles, ellipses and key points."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, quote, unquote, urlsplit
from xml.etree.ElementTree import Element, SubElement, indent, tostring

import numpy as np

from ...io.image_files import IMAGE_SUFFIXES
from ...utils.files import write_text
from ...utils.progress import track_progress
from ...utils.virtual_paths import Window
from ..annotation import Annotation, Shape, Size, parse_path, parse_size
from ..export import Export
from ..geometry import Bitmap, Geometry, decode_runs, make_box, make_ellipse, make_points, make_polygon, parse_points
from ..prelabels import (
    Prelabel,
    ToolClasses,
    check_names_encodable,
    check_pixel_counts,
    open_document,
    write_json_array,
)
from ..run_lengths import find_class_runs

FORMAT_NAME = 'Label Studio JSON'
_HASH_PREFIX = re.compile(r'^[0-9a-f]{8}(?:-|__)(?=.)')  # An upload adds "1a2b3c4d-", and an export "1a2b3c4d__".
_MAX_BRUSH_PIXELS = 8192 * 8192  # The browser expands each brush region to a full-size RGBA image: 256 MB at this size.
_IMAGE_TAG, _BRUSH_TAG = 'image', 'label'
_LENGTH_WIDTHS = (3, 4, 8, 16)


def list_original_paths(path: Path) -> list[Path]:
    """Return the path without each of its hash prefixes in turn."""
    original = Path(_HASH_PREFIX.sub('', path.name, count=1))
    return [] if original.name == path.name else [original, *list_original_paths(original)]


def read_document(file: Path, content: Any, export: Export) -> list[Annotation] | None:
    tasks = content if isinstance(content, list) else [content]
    if not any(
        isinstance(task, dict) and ({'data', 'annotations'} <= task.keys() or 'annotation_id' in task) for task in tasks
    ):
        return None
    annotations = []
    for task in tasks:
        if 'data' in task:  # Predictions and drafts are not annotations, and a cancelled annotation is a skipped task.
            submissions = [entry for entry in task.get('annotations', ()) if not entry.get('was_cancelled')]
            submissions = [entry for entry in submissions if entry.get('ground_truth')] or submissions
            region_lists = [_merge_results(entry['result']) for entry in submissions]
        else:  # JSON-MIN has a list of regions for each labelling tag.
            regions = [entry for value in task.values() if isinstance(value, list) for entry in value]
            region_lists = [[entry for entry in regions if isinstance(entry, dict) and 'original_width' in entry]]
        path = _parse_image_path(task.get('data', task))
        for regions in region_lists:
            size = parse_size(regions[0]['original_height'], regions[0]['original_width']) if regions else None
            shapes = [Shape(_get_class_name(region), _parse_geometry(region)) for region in regions]
            annotations.append(Annotation(file, FORMAT_NAME, [path, *list_original_paths(path)], shapes, size))
    return annotations


def _merge_results(results: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Return the regions. The results of a drawing tag and of a separate ``Labels`` tag share the region's id."""
    regions: dict[Any, dict[str, Any]] = {}
    for index, result in enumerate(results):
        if 'original_width' in result:
            regions.setdefault(result.get('id', index), dict(result)).update(result['value'])
    return list(regions.values())


def _parse_image_path(data: Mapping[str, Any]) -> Path:
    """The image is a URL under a key that the project chooses. Local storage has the path in the query."""
    urls = [urlsplit(value) for value in data.values() if isinstance(value, str)]
    queries = [parse_qs(url.query) for url in urls]
    paths = [
        parse_path([*query.get('d', query.get('filepath', [])), unquote(url.path)][0].lstrip('/'))
        for url, query in zip(urls, queries, strict=True)
    ]
    paths = [path for path in paths if path.suffix.lower() in IMAGE_SUFFIXES]
    if len({path.name for path in paths}) != 1:
        raise ValueError(f'a task has {len(paths)} images, not one')
    return paths[0]


def _get_class_name(region: Mapping[str, Any]) -> str:
    """A region with no label is named after its tag, so that ``--class-map`` can map it."""
    names = [str(name) for key, value in region.items() if key.endswith('labels') for name in value]
    return '+'.join(dict.fromkeys(names)) or str(region.get('from_name', 'region'))


def _parse_geometry(region: Mapping[str, Any]) -> Geometry | None:
    """Coordinates are percentages of the image's width and height."""
    height, width = int(region['original_height']), int(region['original_width'])
    if 'rle' in region:
        return Bitmap(partial(_decode_brush, bytes(region['rle']), (height, width)))
    scale, degrees = np.array([width, height]) / 100, float(region.get('rotation') or 0)
    if 'points' in region:
        return make_polygon(parse_points(parse_points(region['points']) * scale))
    if 'x' not in region:
        return None
    [anchor] = parse_points([region['x'], region['y']]) * scale
    if 'radiusX' in region:
        return make_ellipse(anchor, parse_points([region['radiusX'], region['radiusY']])[0] * scale, degrees)
    if 'height' in region:  # It rotates about its top left corner.
        extent = parse_points([region['width'], region['height']])[0] * scale
        return make_box(np.array([anchor, anchor + extent]), degrees, pivot=anchor)
    return make_points(parse_points(anchor))


def _decode_brush(data: bytes, size: Size) -> np.ndarray:
    """Return where the alpha channel of a run-length encoded RGBA image is at least half its maximum.

    The bit stream has the value count (32 bits), the value width (5 bits) and four widths for run lengths (4 bits
    each). A run has a repeat flag, the index of its length's width (2 bits), the length, and then one value or all
    its values. Widths and lengths are stored minus one.
    """
    bits, position = ''.join(f'{byte:08b}' for byte in data), 0

    def read_integer(bit_count: int) -> int:
        nonlocal position
        position += bit_count
        if position > len(bits):
            raise ValueError("a brush's runs are cut short")
        return int(bits[position - bit_count : position], 2)

    value_count, value_width = read_integer(32), read_integer(5) + 1
    length_widths = [read_integer(4) + 1 for _ in range(4)]
    values, ends = [], [0]
    while ends[-1] < value_count:
        is_repeated = read_integer(1)
        length = read_integer(length_widths[read_integer(2)]) + 1
        for step in [length] if is_repeated else [1] * length:
            values.append(read_integer(value_width))
            ends.append(min(ends[-1] + step, value_count))
    alpha_counts = np.diff(np.array(ends) // 4)  # Every fourth value is an alpha.
    alphas = np.array(values) * (alpha_counts > 0)
    return decode_runs(alpha_counts.tolist(), size, alphas >= max(alphas.max() / 2, 1))


def _encode_brush(lengths: np.ndarray) -> list[int]:
    """Return the bytes that `_decode_brush` reads, given (N,) pixel counts that alternate from transparent."""
    value_counts, max_length = 4 * lengths, 1 << _LENGTH_WIDTHS[-1]
    part_counts = -(-value_counts // max_length)
    parts = np.full(part_counts.sum(), max_length)
    parts[(part_counts.cumsum() - 1)[part_counts > 0]] = (value_counts[part_counts > 0] - 1) % max_length + 1
    values = np.repeat(np.arange(len(lengths)) % 2 * 255, part_counts)
    # Every run is repeated and has the widest length, so it takes 1 + 2 + 16 + 8 = 27 bits.
    runs = (0b111 << 24 | (parts - 1) << 8 | values).astype('>u4')
    run_bits = np.unpackbits(runs.view(np.uint8)).reshape(-1, 32)[:, -27:]
    header = f'{value_counts.sum():032b}{8 - 1:05b}' + ''.join(f'{width - 1:04b}' for width in _LENGTH_WIDTHS)
    return np.packbits(np.append(np.array(list(header), np.uint8), run_bits)).tolist()


def check_prelabels(prelabels: Sequence[Prelabel], classes: ToolClasses) -> None:
    check_pixel_counts(prelabels, _MAX_BRUSH_PIXELS, FORMAT_NAME)
    check_names_encodable(prelabels, classes)


def write_prelabels(directory: Path, prelabels: Sequence[Prelabel], classes: ToolClasses) -> None:
    """Write the labelling interface, and a task for each image whose prediction has a brush region for each class."""
    view = Element('View')
    SubElement(view, 'Image', name=_IMAGE_TAG, value=f'${_IMAGE_TAG}', zoom='true', zoomControl='true')
    brush = SubElement(view, 'BrushLabels', name=_BRUSH_TAG, toName=_IMAGE_TAG)
    for entry in classes.values():
        # In a value, "$" starts a variable. An alias is literal, and results hold it in place of the value.
        value = entry.name.replace('$', '\N{FULLWIDTH DOLLAR SIGN}')
        alias = {} if value == entry.name else dict(alias=entry.name)
        SubElement(brush, 'Label', alias, value=value, background=entry.hex_colour)
    indent(view)
    write_text(directory / 'config.xml', tostring(view, 'unicode') + '\n')
    tracked = track_progress(prelabels, f'Writing {FORMAT_NAME}', len(prelabels))
    with open_document(directory / 'tasks.json') as stream:
        write_json_array(stream, (json.dumps(_build_task(item, classes), separators=(',', ':')) for item in tracked))


def _build_task(prelabel: Prelabel, classes: ToolClasses) -> dict[str, Any]:
    height, width = prelabel.size
    results = [
        dict(
            id=f'class{runs.class_index}',
            type='brushlabels',
            from_name=_BRUSH_TAG,
            to_name=_IMAGE_TAG,
            original_width=width,
            original_height=height,
            image_rotation=0,
            value=dict(
                format='rle',
                rle=_encode_brush(runs.encode(Window(0, 0, height, width))),
                brushlabels=[classes[runs.class_index].name],
            ),
        )
        for runs in find_class_runs(prelabel.open_mask(), prelabel.size)
    ]
    url = f'/data/local-files/?d={quote(prelabel.tool_path)}'
    return dict(data={_IMAGE_TAG: url}, predictions=[dict(model_version='mmseg-osuda', result=results)])
