"""COCO: polygons and run-length masks in one JSON file, or panoptic segments in a PNG file for each image."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from itertools import count
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from ...io.image_files import MAX_PIXELS, open_image
from ...utils.errors import InputError
from ...utils.progress import track_progress
from ...utils.virtual_paths import Window
from ..annotation import Annotation, Shape, Size, parse_path, parse_size
from ..export import Export
from ..geometry import Bitmap, Geometry, decode_runs, make_polygon, parse_points
from ..prelabels import Prelabel, ToolClasses, check_pixel_counts, format_integers, open_document, write_json_array
from ..run_lengths import find_class_runs
from . import cvat, label_studio, roboflow

FORMAT_NAME = 'COCO JSON'


def read_document(file: Path, content: Any, export: Export) -> list[Annotation] | None:
    if not isinstance(content, dict) or not {'annotations', 'images'} <= content.keys():
        return None
    images, categories = _index_by_id(content['images'], 'image'), _index_by_id(content['categories'], 'category')
    names = {category_id: str(categories[category_id]['name']) for category_id in sorted(categories)}
    objects_by_image, used_categories = defaultdict(list), set()
    for entry in content['annotations']:
        category_ids = [segment['category_id'] for segment in entry.get('segments_info', [entry])]
        for key, ids, listed in (('image_id', [entry['image_id']], images), ('category_id', category_ids, names)):
            if unlisted := [value for value in ids if value not in listed]:
                raise ValueError(f'an annotation has the {key} {unlisted[0]!r}, which is not listed')
        objects_by_image[entry['image_id']].append(entry)
        used_categories.update(category_ids)
    is_panoptic = any('segments_info' in entry for entry in content['annotations'])
    if objects_by_image and not is_panoptic and not any(entry.get('segmentation') for entry in content['annotations']):
        export.unsupported_files[file] = 'COCO with boxes or keypoints only, which do not outline the objects'
        return []
    # Roboflow lists the project as an unused category, and makes it the supercategory of the others.
    supercategories = {category.get('supercategory') for category in categories.values()}
    top_level_ids = {key for key, category in categories.items() if category.get('supercategory') == 'none'}
    class_names = [
        name for key, name in names.items() if key not in top_level_ids - used_categories or name not in supercategories
    ]

    annotations, read_segment_ids = [], lru_cache(8)(_read_segment_ids)
    png_files = defaultdict(list)
    for png_file in export.list_unclaimed_files(['.png']) if is_panoptic else ():
        png_files[png_file.name].append(png_file)
    for image_id, image in images.items():
        objects = objects_by_image[image_id]
        size = _parse_image_size(image, objects)
        if is_panoptic:
            shapes = []
            for entry in objects:
                png_file = _find_segment_file(file, entry['file_name'], png_files, export)
                shapes += _parse_segments(entry['segments_info'], names, partial(read_segment_ids, png_file, size))
        else:  # The format has no layer order, so smaller objects cover larger ones.
            parsed = [
                (*_parse_segmentation(entry.get('segmentation')), names[entry['category_id']]) for entry in objects
            ]
            parsed.sort(key=lambda entry: -entry[0])
            shapes = [Shape(name, geometry) for _, geometries, name in parsed for geometry in geometries]
        annotations.append(
            Annotation(file, FORMAT_NAME, _list_image_paths(image), shapes, size, class_names, has_void=is_panoptic)
        )
    return annotations


def _index_by_id(entries: Iterable[dict], entry_type: str) -> dict[Any, dict]:
    by_id: dict[Any, dict] = {}
    for entry in entries:
        if by_id.setdefault(entry['id'], entry) != entry:
            raise ValueError(f'the {entry_type} id {entry["id"]!r} is used twice, as when two exports are concatenated')
    return by_id


def _list_image_paths(image: Mapping[str, Any]) -> list[Path]:
    """Return the exported path, and the paths that the image had before a tool renamed it."""
    path, extra = parse_path(image['file_name']), image.get('extra')
    declared = [parse_path(extra['name'])] if isinstance(extra, dict) and extra.get('name') else []  # Roboflow's.
    restored = [original for tool in (roboflow, label_studio, cvat) for original in tool.list_original_paths(path)]
    return [path, *declared, *restored]


def _parse_image_size(image: Mapping[str, Any], objects: list[dict]) -> Size | None:
    masks = [entry['segmentation'] for entry in objects if isinstance(entry.get('segmentation'), dict)]
    sizes = {
        parse_size(image.get('height'), image.get('width')),
        *(parse_size(*mask['size']) for mask in masks if mask),
    }
    sizes.discard(None)
    if len(sizes) > 1:
        raise ValueError(f'a mask on {image["file_name"]} has another size than that image')
    return next(iter(sizes), None)


def _parse_segmentation(segmentation: Any) -> tuple[float, list[Geometry | None]]:
    """Return an object's area and parts."""
    if not segmentation:
        return 0, [None]
    if isinstance(segmentation, dict):
        counts, (height, width) = segmentation['counts'], map(int, segmentation['size'])
        return sum(_parse_counts(counts)[1::2]), [Bitmap(partial(_decode_mask, counts, (height, width)))]
    rings = [
        parse_points(part) for part in (segmentation if isinstance(segmentation[0], list) else [segmentation]) if part
    ]
    return sum(cv2.contourArea(ring.astype(np.float32)) for ring in rings), list(map(make_polygon, rings)) or [None]


def _decode_mask(counts: str | list[int], size: Size) -> np.ndarray:
    """Runs go down the columns. The result is contiguous, as painting through a transposed view is slow."""
    return cv2.transpose(decode_runs(_parse_counts(counts), (size[1], size[0])).view(np.uint8)).view(bool)


def _parse_counts(counts: str | list[int]) -> list[int]:
    """Return run lengths. pycocotools would fill a truncated mask with uninitialised memory.

    A string holds 5 bits in each character from ``0`` on, lowest first, and a sixth bit if more follow. From the
    fourth on, a length is stored as its difference from the last but one.
    """
    if not isinstance(counts, str):
        return list(map(int, counts))
    lengths: list[int] = []
    length = shift = 0
    for character in counts:
        bits = ord(character) - ord('0')
        length, shift = length + ((bits & 0x1F) << shift), shift + 5
        if not bits & 0x20:
            length -= 1 << shift if bits & 0x10 else 0
            lengths.append(length + (lengths[-2] if len(lengths) > 2 else 0))
            length = shift = 0
    return lengths


def _find_segment_file(file: Path, name: str, png_files: Mapping[str, list[Path]], export: Export) -> Path:
    """By convention the PNG files of ``NAME.json`` are in ``NAME/``. Elsewhere in the export, a name must be unique."""
    path = file.with_suffix('') / parse_path(name)
    if not path.is_file():
        others = [other for other in png_files.get(path.name, ()) if not export.is_image(export, other)]
        path = others[0] if len(others) == 1 else path
    export.claim_files(filter(Path.is_file, [path]))
    return path


def _read_segment_ids(path: Path, size: Size | None) -> np.ndarray:
    if not path.is_file():
        raise InputError(f'The panoptic segments in {path} are missing. Restore the file from the export.')
    with open_image(path) as image:
        segment_ids = np.asarray(image.convert('RGB'), np.int32) @ np.array([1, 256, 256**2], np.int32)
    if size not in (None, segment_ids.shape):
        raise ValueError(f'{path} has another size than its image')
    return segment_ids


def _parse_segments(segments: list[dict], names: Mapping[Any, str], read_ids: Callable[[], np.ndarray]) -> list[Shape]:
    ids_by_name = defaultdict(list)
    for segment in segments:
        ids_by_name[names[segment['category_id']]].append(int(segment['id']))
    return [
        Shape(name, Bitmap(partial(lambda ids: np.isin(read_ids(), ids), ids))) for name, ids in ids_by_name.items()
    ]


def check_prelabels(prelabels: Sequence[Prelabel], classes: ToolClasses) -> None:
    check_pixel_counts(prelabels, MAX_PIXELS, FORMAT_NAME)


def write_prelabels(directory: Path, prelabels: Sequence[Prelabel], classes: ToolClasses) -> None:
    """Write a run-length mask for each class of each image. A polygon could have no holes."""
    category_ids = {index: category_id for category_id, index in enumerate(classes, 1)}
    categories = [dict(id=category_ids[index], name=entry.name, supercategory='') for index, entry in classes.items()]
    images = [
        dict(id=image_id, file_name=prelabel.tool_path, height=prelabel.size[0], width=prelabel.size[1])
        for image_id, prelabel in enumerate(prelabels, 1)
    ]
    annotation_ids = count(1)
    annotations = (
        text
        for image_id, prelabel in enumerate(track_progress(prelabels, f'Writing {FORMAT_NAME}', len(prelabels)), 1)
        for text in _format_annotations(prelabel, image_id, category_ids, annotation_ids)
    )
    # Datumaro requires both directories, and the file name's prefix.
    (directory / 'images').mkdir(parents=True, exist_ok=True)
    with open_document(directory / 'annotations' / 'instances_prelabels.json') as stream:
        stream.write(f'{{"info": {{}}, "licenses": [], "categories": {json.dumps(categories)},\n')
        stream.write(f'"images": {json.dumps(images)},\n"annotations": ')
        write_json_array(stream, annotations)
        stream.write('}\n')


def _format_annotations(
    prelabel: Prelabel, image_id: int, category_ids: Mapping[int, int], annotation_ids: Iterator[int]
) -> Iterator[str]:
    """Runs go down the columns, so they are found in the transposed mask."""
    read, (height, width) = prelabel.open_mask(), prelabel.size
    for runs in find_class_runs(
        lambda w: cv2.transpose(read(Window(w.left, w.top, w.width, w.height))), (width, height)
    ):
        # With iscrowd=0, tools convert a mask to polygons.
        fields = dict(id=next(annotation_ids), image_id=image_id, category_id=category_ids[runs.class_index], iscrowd=1)
        header = json.dumps(dict(fields, area=runs.area, bbox=runs.compute_bounding_box()))  # Transposed: x, y, w, h.
        counts = format_integers(runs.encode(Window(0, 0, width, height)))
        yield f'{header[:-1]}, "segmentation": {{"size": [{height}, {width}], "counts": [{counts}]}}}}'
