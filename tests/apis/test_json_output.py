"""With ``--json``, a command prints one JSON object and nothing else."""

import json
from pathlib import Path

import pytest

from mmseg_osuda.cli import build_parser, main


def test_every_command_accepts_json():
    commands = next(action for action in build_parser()._actions if action.dest == 'command').choices
    assert all('--json' in parser.format_usage() for parser in commands.values())


@pytest.mark.parametrize(
    'command, options, key',
    [
        ('adapt', ['--encoder=none', '--max-iters=2'], 'model'),
        ('label', ['--encoder=none'], 'masks'),
        ('predict', [], 'masks'),
        ('ask', ['--encoder=none', '--questions=2'], 'page'),
        ('configs', None, 'files'),
    ],
)
def test_json_names_the_written_files(command, options, key, user_config, source, data, tmp_path, capsys):
    inputs = [] if options is None else [*map(str, (user_config, source, data / 'night/images')), *options]
    assert main([command, *inputs, f'--out={tmp_path}/out', '--json']) == 0
    content = json.loads(capsys.readouterr().out)
    paths = content[key] if isinstance(content[key], list) else [content[key]]
    assert paths
    assert all(Path(path).exists() for path in paths)
    assert command != 'adapt' or content['summary'] == json.loads((tmp_path / 'out/summary.json').read_text())


def test_labels_may_follow_an_option(user_config, source, data, capsys):
    assert (
        main(['evaluate', *map(str, (user_config, source, data / 'day/images')), '--json', str(data / 'day/labels')])
        == 0
    )
    assert 0 < json.loads(capsys.readouterr().out)['miou'] <= 100
