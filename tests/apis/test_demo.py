import json
from unittest import mock

import pytest

from mmseg_osuda.apis import demo
from mmseg_osuda.cli import main


@pytest.mark.parametrize('has_encoder', [True, False])
@pytest.mark.slow
def test_demo_runs_every_method_with_and_without_encoder(has_encoder, encoder, tmp_path, capsys):
    empty_directory = tmp_path / 'empty'
    empty_directory.mkdir()
    with mock.patch.object(demo, 'DEFAULT_ENCODER', str(encoder if has_encoder else empty_directory)):
        assert main(['demo', '--out', str(tmp_path / 'out'), '--max-iters', '3']) == 0
    stdout, stderr = capsys.readouterr()
    assert 'generated' in stderr
    assert ('runs without it' in stderr) != has_encoder
    expected_texts = 'Source model', 'Default recipe', 'One-shot', 'Source-free', 'Test-time', 'before_after.png'
    assert all(text in stdout for text in expected_texts)
    assert stdout.strip().endswith('report.html')
    assert 'are generated' in (tmp_path / 'out/source_free/report.html').read_text(encoding='utf-8')
    summary = json.loads((tmp_path / 'out/default/summary.json').read_text())
    assert summary['encoder'] == (str(encoder) if has_encoder else None)
