"""GeoJSON: features in map coordinates, or in pixels if the image is not georeferenced, as QuPath writes them."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

from rasterio import Affine, warp
from rasterio.crs import CRS
from rasterio.features import shapes as trace_polygons

from ...io.geotiff import is_georeferenced
from ...utils.errors import InputError
from ...utils.progress import track_progress
from ...utils.virtual_paths import Window
from ..annotation import Annotation, Shape
from ..export import Export
from ..geometry import Geometry, make_points, make_polygon, parse_points
from ..georeferencing import Grid, read_grid
from ..prelabels import Prelabel, ToolClass, ToolClasses, open_document, write_json_array

FORMAT_NAME = 'GeoJSON'
_CLASS_PROPERTIES = ('class', 'class_name', 'classname', 'classification', 'label', 'category', 'class_id')
_UNNAMED_CLASS = 'feature'
_AUTHORITIES = ('EPSG', 'ESRI', 'OGC')
_BLOCK_SIDE = 2048  # Polygons end at the edges of these blocks, which bounds the memory and the size of a polygon.


def read_document(file: Path, content: Any, export: Export) -> list[Annotation] | None:
    if not isinstance(content, dict) or content.get('type') not in ('FeatureCollection', 'Feature'):
        return None
    features = content['features'] if content['type'] == 'FeatureCollection' else [content]
    names = _read_class_names(file, [feature.get('properties') or {} for feature in features], export)
    shapes = [
        Shape(name, geometry)
        for name, feature in zip(names, features, strict=True)
        for geometry in _parse_geometries(feature['geometry'])
    ]
    return [Annotation(file, FORMAT_NAME, shapes=shapes, is_spatial=True, crs=_parse_crs(content.get('crs')))]


def _parse_crs(member: Any) -> str | None:
    """Return the authority and code. GDAL would take any other text for a file or URL to open."""
    if not member:
        return None
    name = member['properties']['name']
    if not (match := re.search(rf'({"|".join(_AUTHORITIES)})[:/](?:[\d.]*[:/])?(\w+)$', name, re.IGNORECASE)):
        raise ValueError(f'its crs {name!r} is not a code such as EPSG:32633')
    return f'{match[1].upper()}:{match[2]}'


def _read_class_names(file: Path, properties: Sequence[Mapping[str, Any]], export: Export) -> list[str]:
    """Use the property whose values all name classes; else one called "class" or the like; else the file's name."""
    columns = {}
    for key in dict.fromkeys(key for row in properties for key in row):
        values = [value.get('name') if isinstance(value := row.get(key), dict) else value for row in properties]
        columns[key] = [_UNNAMED_CLASS if value is None else str(value) for value in values]
    match_name = cache(export.class_map.match_name)
    indices = {key: tuple(map(match_name, names)) for key, names in columns.items()}
    class_count = len(export.class_map.classes)
    keys = [key for key, column in indices.items() if None not in column and min(column) < class_count]  # type: ignore[type-var,operator]
    conventional_keys = [key for key in columns if key.casefold() in _CLASS_PROPERTIES]
    keys = [key for key in keys if key in conventional_keys] or keys
    if len({indices[key] for key in keys}) > 1:
        raise InputError(f'The properties {" and ".join(keys)} in {file} name different classes. Keep one of them.')
    if keys or conventional_keys:
        return columns[(keys or conventional_keys)[0]]
    return [_UNNAMED_CLASS if export.class_map.match_name(file.stem) is None else file.stem] * len(properties)


def _parse_geometries(geometry: Any) -> Iterator[Geometry | None]:
    if geometry is None:
        yield None
    elif geometry['type'] == 'GeometryCollection':
        for member in geometry['geometries']:
            yield from _parse_geometries(member)
    else:
        part_type = geometry['type'].removeprefix('Multi')
        for part in [geometry['coordinates']] if part_type == geometry['type'] else geometry['coordinates']:
            sequences = dict(Point=[[part]], LineString=[part], Polygon=part)[part_type]
            rings = [parse_points([position[:2] for position in sequence]) for sequence in sequences]
            yield make_polygon(*rings) if part_type == 'Polygon' else make_points(rings[0], part_type == 'LineString')


def check_prelabels(prelabels: Sequence[Prelabel], classes: ToolClasses) -> None:
    for image in (prelabel.image for prelabel in prelabels):
        if is_georeferenced(image) and not read_grid(image):
            raise InputError(
                f'{image} is georeferenced without a geotransform, which --format geojson needs. Warp it with '
                'gdalwarp, or pass another --format.'
            )


def write_prelabels(directory: Path, prelabels: Sequence[Prelabel], classes: ToolClasses) -> None:
    """Write each image's regions as polygons along pixel edges. An existing file is kept: a GIS edits it in place."""
    for prelabel in track_progress(prelabels, f'Writing {FORMAT_NAME}', len(prelabels)):
        if not (path := directory / f'{prelabel.output_name}.geojson').exists():
            _write_collection(path, prelabel, classes)


def _write_collection(path: Path, prelabel: Prelabel, classes: ToolClasses) -> None:
    """Coordinates are in the image's CRS if the file can declare it, which takes a code, and otherwise in WGS 84."""
    grid = read_grid(prelabel.image)
    code = grid.crs.to_authority(confidence_threshold=100) if grid and grid.crs else None
    crs_name = f'urn:ogc:def:crs:{code[0]}::{code[1]}' if code and code[0] in _AUTHORITIES else None
    properties = {index: json.dumps(_build_properties(entry, grid)) for index, entry in classes.items()}
    features = (
        f'{{"type":"Feature","properties":{properties[index]},"geometry":{json.dumps(polygon, separators=(",", ":"))}}}'
        for polygon, index in _trace_regions(prelabel, grid, reproject=not crs_name)
    )
    with open_document(path) as stream:
        stream.write('{"type":"FeatureCollection",')
        if crs_name and code != ('EPSG', '4326'):  # That is the default, and its code implies latitude first.
            stream.write(f'"crs":{json.dumps(dict(type="name", properties=dict(name=crs_name)))},')
        stream.write('"features":')
        write_json_array(stream, features)
        stream.write('}\n')


def _build_properties(entry: ToolClass, grid: Grid | None) -> dict[str, Any]:
    """Return a text field for a GIS or, in pixel coordinates, what QuPath reads. Two class fields could diverge."""
    if grid:
        return {'class': entry.name}
    return dict(objectType='annotation', classification=dict(name=entry.name, color=entry.colour))


def _trace_regions(prelabel: Prelabel, grid: Grid | None, reproject: bool) -> Iterator[tuple[dict, int]]:
    read, (height, width) = prelabel.open_mask(), prelabel.size
    for top, left in product(range(0, height, _BLOCK_SIDE), range(0, width, _BLOCK_SIDE)):
        block = read(Window(top, left, min(_BLOCK_SIDE, height - top), min(_BLOCK_SIDE, width - left)))
        transform = (grid.transform if grid else Affine.identity()) * Affine.translation(left, top)
        regions = trace_polygons(block, transform=transform)
        if reproject and grid and grid.crs:
            polygons, indices = zip(*regions, strict=True)
            regions = zip(warp.transform_geom(grid.crs, CRS.from_epsg(4326), polygons), indices, strict=True)
        yield from ((polygon, int(index)) for polygon, index in regions)
