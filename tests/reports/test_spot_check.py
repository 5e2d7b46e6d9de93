import numpy as np
import pytest
from browser import launch_chromium
from jinja2 import Environment, PackageLoader, StrictUndefined
from selenium.webdriver import Keys

from mmseg_osuda.reports.question_page import Question
from mmseg_osuda.reports.spot_check import Disagreement, build_spot_check_data, decide_verdict

CLASSES = ['road', '</script><b>sky', '__proto__']
ROAD, SKY, OTHER = CLASSES
ESTIMATES = (6.0, -4.0, 1.0)
HOST_TEMPLATE = """<!doctype html><meta charset="utf-8">
<input id="other"><p id="next-step"></p><p id="spot-summary"></p>{% include "spot_check.html" %}"""
REPORT_VARIABLES = dict(
    baseline_name='source model',
    candidate_name='adapted model',
    model_path='<b>model.pth',
    improvement_step='ask',
    rejected=None,
    validation=None,
)


def load_grey_image(image):
    return np.full((60, 80, 3), 128, np.uint8)


def render_page(spot_check):
    loader = PackageLoader('mmseg_osuda.reports', '.')
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    return environment.from_string(HOST_TEMPLATE).render(REPORT_VARIABLES, spot_check=spot_check)


@pytest.fixture(scope='module')
def browser():
    with launch_chromium() as browser:
        yield browser


@pytest.fixture
def open_spot_check(browser, tmp_path):
    """A function that opens a spot check for a list of (source, adapted) predictions."""

    def open_spot_check(predictions):
        disagreements = [Disagreement(Question('a.png', x, 5), *pair, ESTIMATES) for x, pair in enumerate(predictions)]
        page = render_page(build_spot_check_data(disagreements, CLASSES, load_grey_image))
        (tmp_path / 'report.html').write_text(page, encoding='utf-8')
        browser.open(tmp_path / 'report.html')

    yield open_spot_check
    browser.driver.execute_script('localStorage.clear()')
    assert not browser.get_logged_errors()


@pytest.mark.parametrize(
    'estimates, expected',
    [
        ([], 'close'),
        ([1, 1], 'close'),  # 2 < 1.645 * sqrt(2)
        ([1, 1, 1], 'adapted'),  # 3 > 1.645 * sqrt(3)
        ([-1] * 9 + [1] * 3, 'source'),  # 6 > 1.645 * sqrt(12)
        ([-1] * 9 + [1] * 4, 'close'),
        ([-1] * 16 + [3] * 14, 'adapted'),  # The minority of answers has the larger effect.
    ],
)
def test_verdict_requires_interval_to_exclude_zero(estimates, expected):
    assert decide_verdict(estimates) == expected


def test_card_is_omitted_without_disagreements():
    assert '<section' not in render_page(build_spot_check_data([], CLASSES, load_grey_image))


def test_verdict_and_interval_update_with_answers(browser, open_spot_check):
    open_spot_check([(0, 1)] * 8)
    heading, counts, summary = (browser.find(f'#spot-{name}') for name in ('verdict', 'counts', 'summary'))
    browser.find_part('overview').click()
    browser.press_keys(Keys.RIGHT * 8)
    assert heading.text == 'No answers yet'
    browser.press_keys(Keys.LEFT * 8, '22?3')
    assert not summary.is_displayed()
    browser.press_keys(Keys.RIGHT * 4)
    assert heading.text == 'Too close to tell, so far'
    assert decide_verdict([6, 6, 1]) == 'close'
    browser.press_keys(Keys.LEFT * 4, '2', Keys.RIGHT * 3)
    assert summary.text == 'Spot check: The adapted model is better, so far. Use <b>model.pth.'
    assert decide_verdict([6, 6, 1, 6]) == 'adapted'
    browser.press_keys(Keys.LEFT * 3, '211')
    assert summary.text.startswith('Spot check: Too close to tell. To decide, label a few images')
    assert 'right at 4 pixel(s) and the source model at 2' in counts.text
    assert '+2.4 (90% interval: −0.7 to +5.6)' in counts.text  # 17 / 7, and 1.645 * sqrt(177) / 7 = 3.13.

    browser.press_keys(Keys.LEFT * 8, '1' * 8)
    browser.driver.refresh()
    assert browser.find('#spot-verdict').text == 'The source model is better'
    assert browser.find('#spot-action').text.startswith('Keep using the source model, not the saved one.')
    assert '−4.0 (90% interval: −6.3 to −1.7)' in browser.find('#spot-counts').text


def test_class_table_lists_classes_with_three_decisive_answers(browser, open_spot_check):
    open_spot_check([(0, 1)] * 6 + [(2, 0)] * 2)
    browser.click_answers(SKY, SKY)
    assert not browser.find('#spot-classes').is_displayed()
    browser.click_answers(SKY, ROAD, ROAD, OTHER, ROAD, OTHER)
    rows = [[cell.text for cell in row.find_elements('tag name', 'td')] for row in browser.find_all('tbody tr')]
    assert rows == [[ROAD, '1', '2'], [SKY, '3', '0']]


def test_questions_do_not_reveal_predictions(browser, open_spot_check):
    rendered = []
    for predictions in [(0, 1)] * 2, [(1, 2)] * 2:
        open_spot_check(predictions)
        rendered.append((browser.find('.question-widget').get_property('outerHTML'), browser.find('#spot-check').text))
    assert rendered[0] == rendered[1]


def test_shortcuts_require_widget_focus(browser, open_spot_check):
    open_spot_check([(0, 1)] * 4)
    browser.press_keys('1')
    browser.find('#other').send_keys('2?')
    assert browser.find('#other').get_property('value') == '2?'
    assert browser.find_part('count').text == '0 of 4 answered'
    browser.find_part('overview').click()
    browser.press_keys('1')
    browser.find_part('back').click()  # It is disabled by this click, and must not keep the focus.
    browser.press_keys('2', '2')
    assert browser.find_part('count').text == '2 of 4 answered'
