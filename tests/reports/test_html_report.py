import json
import shutil

import pytest
from browser import launch_chromium
from support import make_labelled_arguments

from mmseg_osuda import adapt
from mmseg_osuda.io.checkpoints.checkpoint_reader import read_checkpoint
from mmseg_osuda.io.checkpoints.checkpoint_writer import save_inference_checkpoint
from mmseg_osuda.io.config_files import read_config


@pytest.fixture(scope='module')
def browser():
    with launch_chromium() as browser:
        yield browser


@pytest.fixture
def open_report(browser, user_config, data, tmp_path):
    """A function that runs `adapt` on a domain's images, opens the report, and returns the result."""

    def open_report(checkpoint, domain, **arguments):
        result = adapt(user_config, checkpoint, data / domain / 'images', tmp_path, encoder='none', **arguments)
        browser.open(result.report)
        return result

    yield open_report
    assert not browser.get_logged_errors()


def check_first_screen(browser, result, heading, panel_titles):
    """Check the decision, the model's path, the next step and the panels, and return the panels' URLs."""
    images = browser.find_all('#first-example img')
    assert all(map(browser.is_in_viewport, [*browser.find_all('h1, #model-path, #next-step'), *images]))
    assert browser.find('h1').text == heading
    assert browser.find('#model-path code').text == str(result.model)
    assert [image.get_attribute('alt') for image in images] == panel_titles
    assert f'Method: {result.summary["method"]}' in browser.find_all('section')[-1].text
    return [image.get_attribute('src') for image in images]


def answer_spot_check(browser):
    """Answer every question with the student's prediction."""
    disagreements = json.loads(browser.find('#spot-data').get_property('textContent'))['disagreements']
    browser.find_part('overview').click()
    browser.press_keys(*(str(disagreement['adapted'] + 1) for disagreement in disagreements))


def test_report_names_saved_model_of_method_without_selection(browser, open_report, source):
    result = open_report(source, 'night', method='self-training', max_iters=2)
    assert result.summary['selection']['chosen_by'] == 'recipe'
    check_first_screen(browser, result, 'Kept the adapted model', ['Image', 'Before', 'After'])


@pytest.mark.slow
def test_report_has_one_consistency_per_model_and_shows_verdict_at_top(browser, open_report, source):
    result = open_report(source, 'night', max_iters=2)
    check_first_screen(browser, result, 'Kept the adapted model', ['Image', 'Before', 'After'])
    [table] = [table for table in browser.find_all('table') if 'View consistency' in table.text]
    assert 'proxy' in table.text
    for score in (f'{result.summary["guard"][key]:.1f}' for key in ('before', 'after')):
        assert score in table.text
        assert score in browser.find('header').text

    answer_spot_check(browser)
    assert browser.is_in_viewport(browser.find('#spot-result'))
    browser.driver.get('about:blank')
    browser.open(result.report)
    assert browser.is_in_viewport(browser.find('#spot-summary'))
    assert browser.find('#spot-summary').text == f'Spot check: The adapted model is better. Use {result.model}.'
    assert not browser.find('#next-step').is_displayed()


@pytest.mark.slow
def test_report_compares_rejected_student_if_source_model_is_saved(browser, open_report, source, data, tmp_path):
    day = make_labelled_arguments('val', data / 'day')
    result = open_report(source, 'night', method='self-training', max_iters=20, **day)
    urls = check_first_screen(browser, result, 'Kept the source model', ['Image', 'Source', 'Rejected'])
    assert len(set(urls)) == 3
    assert 'mmseg-osuda ask' in browser.find('#next-step').text
    summary, rejected = result.summary, result.summary['rejected']
    assert summary['proxies']['changed_pixels'] == 0 < rejected['proxies']['changed_pixels']
    assert summary['proxies']['class_shares']['after'] == rejected['proxies']['class_shares']['before']
    before, student = (summary['validation'][key]['miou'] for key in ('before', 'adapted'))
    assert browser.find('.figure').text.startswith(f'{before:.1f} → {student:.1f} −')

    answer_spot_check(browser)
    expected = f'The rejected model is better. Use {tmp_path / "adapted.pth"} instead of the saved model.'
    assert expected in browser.find('#spot-summary').text


def test_report_compares_nothing_if_source_model_is_saved_without_training(browser, open_report, settled_source):
    result = open_report(settled_source, 'day')
    check_first_screen(browser, result, 'Kept the source model', ['Image', 'Source model'])
    assert result.summary['rejected'] is None
    assert 'No domain shift' in browser.find('header').text
    assert 'mmseg-osuda ask' in browser.find('#next-step').text
    assert 'changed' not in browser.find('body').text
    assert f'{result.summary["teachers"][0]["agreement"]:.1f}' in browser.find('table').text


def test_report_and_config_escape_special_characters_in_names(user_config, source, data, tmp_path):
    special_name = '<b>it\'s {{ fileDirname }} {{{$HOME:x}} "&" \\n é'
    images = shutil.copytree(data / 'night' / 'images', tmp_path / special_name)
    shutil.move(images / '000.png', images / f'{special_name}.png')
    weights, meta = read_checkpoint(source)
    save_inference_checkpoint(
        tmp_path / 'a.pth', weights, dict(meta, classes=[f'{special_name}{index}' for index in range(5)])
    )
    result = adapt(
        user_config, tmp_path / 'a.pth', images, tmp_path / f'{special_name} out', max_iters=2, method='self-training'
    )
    assert read_config(result.config).model.sources[0].classes[0] == f'{special_name}0'
    page = result.report.read_text(encoding='utf-8')
    assert '<b>it' not in page
    assert '&lt;b&gt;it&#39;s {{ fileDirname }}' in page
