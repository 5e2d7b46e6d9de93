"""Maps SceneNet's instance ids to WordNet ids (from its protobufs), and those to classes (from its toolkit)."""

import ast
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from ..ops.cross_entropy import IGNORE_INDEX
from ..utils.errors import InputError
from .sun import SUN_ID_TABLE

_BACKGROUND_TYPE = 1


def read_wordnet_table(toolkit: Path) -> dict[str, int]:
    """Return WordNet id -> SUN label id. The toolkit is GPL-3, so the table is parsed from the user's copy."""
    script = toolkit / 'convert_instance2class.py'
    for node in ast.parse(script.read_bytes()).body if script.is_file() else ():
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == 'NYU_WNID_TO_CLASS':
            return ast.literal_eval(node.value)
    raise InputError(
        f'No NYU_WNID_TO_CLASS in {script}. Run: git clone https://github.com/jmccormac/pySceneNetRGBD {toolkit}'
    )


@cache
def _build_message_class() -> Any:
    """Build a protobuf message class with only the required fields, so that users need not run protoc."""
    try:
        from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
    except ImportError as error:
        raise InputError('SceneNet stores its classes in protobuf files. Run: pip install protobuf') from error
    schema = descriptor_pb2.FileDescriptorProto(name='scenenet')
    message_names = 'Instance', 'Trajectory', 'Trajectories'
    instance, trajectory, root = (schema.message_type.add(name=name).field for name in message_names)
    instance.add(name='id', number=1, type='TYPE_INT32')
    instance.add(name='wordnet_id', number=2, type='TYPE_STRING')
    instance.add(name='instance_type', number=4, type='TYPE_INT32')
    trajectory.add(name='instances', number=2, type='TYPE_MESSAGE', type_name='Instance', label='LABEL_REPEATED')
    trajectory.add(name='render_path', number=4, type='TYPE_STRING')
    root.add(name='trajectories', number=1, type='TYPE_MESSAGE', type_name='Trajectory', label='LABEL_REPEATED')
    pool = descriptor_pool.DescriptorPool()
    pool.Add(schema)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName('Trajectories'))


def read_instance_tables(protobuf_path: Path, wordnet_table: Mapping[str, int]) -> Iterator[tuple[str, bytes]]:
    """Yield each trajectory's directory, and its table from instance id to class index."""
    message_class = _build_message_class()
    from google.protobuf.message import DecodeError

    try:
        trajectories = message_class.FromString(protobuf_path.read_bytes()).trajectories
    except DecodeError as error:
        raise InputError(f'{protobuf_path} is corrupt ({error}). Download it again.') from error
    for trajectory in trajectories:
        table = bytearray([IGNORE_INDEX] * (1 + max((instance.id for instance in trajectory.instances), default=0)))
        for instance in trajectory.instances:
            if instance.instance_type != _BACKGROUND_TYPE:
                table[instance.id] = SUN_ID_TABLE[wordnet_table.get(instance.wordnet_id, 0)]
        yield trajectory.render_path, bytes(table)
