"""One module for each format, which knows its tool's syntax, layout and file naming.

To add a format, write a module with a ``FORMAT_NAME`` and one or both of these functions, and list it in `FORMATS`:

- ``read_document(file, content, export)`` returns the annotations in a parsed JSON or XML file, or None if the file
  has another format.
- ``find_masks(export)`` returns an annotation for each unclaimed mask file in the format's layout.

A format that ``--format`` writes has these too, and is listed in `PRELABEL_FORMATS`:

- ``check_prelabels(prelabels, classes)`` raises `InputError` for what it cannot hold. No mask exists yet.
- ``write_prelabels(directory, prelabels, classes)`` writes the files that the tool imports.
"""

from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any
from xml.etree import ElementTree

from ...utils.errors import InputError, check_choice, format_truncated_list
from ...utils.files import read_json
from ..export import DOCUMENT_SUFFIXES, Export, translate_parse_errors
from . import coco, cvat, geojson, label_studio, labelme, plain_masks, predictions, roboflow, unsupported, voc

CLASS_IDS_FORMAT = 'class-ids'
_MASK_LAYOUTS = (labelme, voc, roboflow, predictions, plain_masks)  # The last takes what no other has claimed.
# For each value of --label-format, the modules that read documents, and those that find masks.
FORMATS: dict[str, tuple[Sequence[ModuleType], Sequence[ModuleType]]] = {
    'masks': ((), _MASK_LAYOUTS),
    CLASS_IDS_FORMAT: ((), _MASK_LAYOUTS),
    'labelme': ((labelme,), (labelme, voc)),
    'coco': ((coco,), ()),
    'cvat': ((cvat, coco), (voc,)),
    'label-studio': ((label_studio, coco), ()),
    'roboflow': ((coco,), (roboflow,)),
    'geojson': ((geojson,), ()),
}
# For each value of --format, which is also the name of its output directory, the module that writes it.
PRELABEL_FORMATS: dict[str, ModuleType] = {'cvat': cvat, 'label-studio': label_studio, 'coco': coco, 'geojson': geojson}


def read_annotations(export: Export) -> None:
    """Fill ``export.annotations`` from the files of the selected format, by default of every format.

    Raises:
        InputError: A document is damaged, or there are no annotations.
    """
    label_format = export.options.label_format
    if label_format is not None:
        check_choice('--label-format', label_format, FORMATS)
    all_readers = list(dict.fromkeys(module for readers, _ in FORMATS.values() for module in readers))
    readers, layouts = FORMATS[label_format] if label_format else (all_readers, _MASK_LAYOUTS)
    for file in export.files:
        is_document = bool(readers) and file.suffix.lower() in DOCUMENT_SUFFIXES
        content = _parse_document(file, export) if is_document else None
        for module in readers if is_document else ():
            with translate_parse_errors(file, module.FORMAT_NAME):
                annotations = module.read_document(file, content, export)
            if annotations is not None:
                export.add_annotations(annotations)
                break
        else:
            if format_name := unsupported.identify_format(file, content, export):
                export.unsupported_files[file] = format_name
    for module in () if label_format and export.annotations else layouts:
        export.add_annotations(module.find_masks(export))
    if not export.annotations:
        raise InputError(_explain_no_annotations(export))


def _parse_document(file: Path, export: Export) -> Any:
    is_xml = file.suffix.lower() == '.xml'
    try:
        with translate_parse_errors(file, 'XML' if is_xml else 'JSON'):
            return ElementTree.parse(file).getroot() if is_xml else read_json(file)
    except InputError as error:
        if not plain_masks.find_masks(export):
            raise
        raise InputError(f'{error} To read only the masks beside it, pass --label-format masks.') from error


def _explain_no_annotations(export: Export) -> str:
    advice = f'The formats that are read are: {", ".join(FORMATS)}.'
    if export.unsupported_files:
        file, format_name = next(iter(export.unsupported_files.items()))
        return f'{export} holds no labels in a supported format: {file} is {format_name}. {advice}'
    options = {'--label-format': export.options.label_format, '--label-suffix': export.options.label_suffix}
    if selection := ' '.join(f'{option} {value}' for option, value in options.items() if value):
        return f'{export} holds no labels for {selection}. Its files are {format_truncated_list(export.files)}.'
    if all(export.is_image(export, file) for file in export.files):
        return f'{export} holds only the images. Pass the path of their labels, or select them with --label-suffix.'
    return f'{export} holds no labels in a known format: {format_truncated_list(export.files)}. {advice}'
