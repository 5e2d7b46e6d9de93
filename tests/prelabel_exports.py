"""Turns pre-labels into the export of a labelling tool in which they were accepted unchanged."""

from mmseg_osuda.utils.files import read_json, write_json

FORMATS = ['cvat', 'label-studio', 'coco', 'geojson']


def accept_prelabels(output_directory, format_name):
    """Return the path of the export. Only Label Studio's differs from what it imports."""
    if format_name != 'label-studio':
        return output_directory / format_name
    tasks = read_json(output_directory / 'label-studio/tasks.json')
    export = [dict(data=task['data'], annotations=task['predictions']) for task in tasks]
    write_json(path := output_directory.with_name(f'{output_directory.name}-export.json'), export)
    return path
