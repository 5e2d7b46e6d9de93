"""CVAT: the XML of "CVAT for images 1.1". Its mask export has the layout of `voc`."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, SubElement, tostring

from ...io.image_files import MAX_PIXELS
from ...utils.files import write_json
from ...utils.progress import track_progress
from ..annotation import Annotation, Shape, parse_path, parse_size
from ..export import Export
from ..geometry import Bitmap, Geometry, decode_runs, make_box, make_ellipse, make_points, make_polygon, parse_points
from ..prelabels import Prelabel, ToolClasses, check_names_encodable, check_pixel_counts, format_integers, open_document
from ..run_lengths import find_class_runs

FORMAT_NAME = 'CVAT XML'


def list_original_paths(path: Path) -> list[Path]:
    """CVAT calls a video's frames ``frame_000004``, counting from 0 as the frames' virtual paths do."""
    match = re.fullmatch(r'frame_(\d{6,})', path.stem)
    return [Path(match[1])] if match else []


def read_document(file: Path, content: Any, export: Export) -> list[Annotation] | None:
    if not isinstance(content, Element) or content.tag != 'annotations' or content.find('track') is not None:
        return None
    class_names = [name.text or '' for name in content.iterfind('meta/*/labels/label/name')]
    annotations = []
    for image in content.iterfind('image'):
        elements = [element for element in image if element.tag != 'tag']  # A tag describes the image, not pixels.
        elements.sort(key=lambda element: int(element.get('z_order', 0)))
        shapes = [Shape(element.attrib['label'], _parse_geometry(element.tag, element.attrib)) for element in elements]
        path, size = parse_path(image.attrib['name']), parse_size(image.get('height'), image.get('width'))
        annotations.append(Annotation(file, FORMAT_NAME, [path, *list_original_paths(path)], shapes, size, class_names))
    return annotations


def _parse_geometry(tag: str, attributes: Mapping[str, str]) -> Geometry | None:
    degrees = float(attributes.get('rotation', 0))
    if tag in ('polygon', 'polyline', 'points'):
        points = parse_points([pair.split(',') for pair in attributes['points'].split(';')])
        return make_polygon(points) if tag == 'polygon' else make_points(points, is_line=tag == 'polyline')
    if tag == 'box':
        return make_box(parse_points([attributes[key] for key in ('xtl', 'ytl', 'xbr', 'ybr')]), degrees)
    if tag == 'ellipse':
        centre, radii = parse_points([attributes[key] for key in ('cx', 'cy', 'rx', 'ry')])
        return make_ellipse(centre, radii, degrees)
    if tag == 'mask':
        left, top, height, width = (int(float(attributes[key])) for key in ('left', 'top', 'height', 'width'))
        lengths = [int(float(length)) for length in attributes['rle'].split(',')]
        return Bitmap(lambda: decode_runs(lengths, (height, width)), left, top)
    return None


def check_prelabels(prelabels: Sequence[Prelabel], classes: ToolClasses) -> None:
    check_pixel_counts(prelabels, MAX_PIXELS, FORMAT_NAME)
    check_names_encodable(prelabels, classes)


def write_prelabels(directory: Path, prelabels: Sequence[Prelabel], classes: ToolClasses) -> None:
    """Write the labels for a task's "Raw" editor, and a mask shape for each class of each image."""
    labels = [dict(name=entry.name, color=entry.hex_colour, type='any') for entry in classes.values()]
    write_json(directory / 'labels.json', [dict(label, attributes=[]) for label in labels])
    meta = Element('meta')
    label_list = SubElement(SubElement(meta, 'task'), 'labels')
    for label in labels:
        element = SubElement(label_list, 'label')
        for tag, text in label.items():
            SubElement(element, tag).text = text
    # CVAT takes the id for the frame number if it finds no image of that name, and by default sorts frames by name.
    prelabels = sorted(prelabels, key=lambda prelabel: prelabel.tool_path)
    with open_document(directory / 'prelabels.xml') as stream:
        stream.write('<?xml version="1.0" encoding="utf-8"?>\n<annotations>\n<version>1.1</version>\n')
        print(tostring(meta, 'unicode'), file=stream)
        for index, prelabel in enumerate(track_progress(prelabels, f'Writing {FORMAT_NAME}', len(prelabels))):
            print(tostring(_build_image_element(index, prelabel, classes), 'unicode'), file=stream)
        stream.write('</annotations>\n')


def _build_image_element(index: int, prelabel: Prelabel, classes: ToolClasses) -> Element:
    height, width = prelabel.size
    image = Element('image', id=str(index), name=prelabel.tool_path, width=str(width), height=str(height))
    for runs in find_class_runs(prelabel.open_mask(), prelabel.size):
        box = runs.compute_bounding_box()
        attributes = dict(label=classes[runs.class_index].name, source='auto', occluded=0, z_order=0, **box._asdict())
        rle = format_integers(runs.encode(box), ', ')
        SubElement(image, 'mask', {key: str(value) for key, value in attributes.items()}, rle=rle)
    return image
