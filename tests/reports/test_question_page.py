import json
import weakref
from contextlib import nullcontext

import cv2
import numpy as np
import pytest
from browser import SKIP, answer_questions, launch_chromium, launch_firefox
from selenium.webdriver import ActionChains, Keys

from mmseg_osuda.reports.question_page import Question, write_questions

CLASSES = ['road', 'sky', 'car']
QUESTIONS = [Question('a/b.jpg', 10, 20), Question('c.png', 5, 6), Question('a/b.jpg', 70, 3), Question('c.png', 0, 0)]


def load_grey_image(image):
    return np.full((60, 80, 3), 128, np.uint8)


def make_point(question, answer):
    return {'image': question.image, 'x': question.x, 'y': question.y, 'class': answer}


def make_class_names(count):
    return [f'class {index}' for index in range(count)]


@pytest.fixture(scope='module')
def browser():
    with launch_chromium() as browser:
        yield browser


@pytest.fixture
def open_questions(browser, tmp_path):
    """A function that writes and opens a question page. localStorage is cleared after the test."""

    def open_questions(questions=QUESTIONS, classes=CLASSES, load_image=load_grey_image, previous_answers=()):
        write_questions(tmp_path, questions, classes, load_image, previous_answers)
        browser.open(tmp_path / 'questions.html')

    yield open_questions
    browser.driver.execute_script('localStorage.clear()')
    assert not browser.get_logged_errors()


@pytest.fixture
def download_points(browser, tmp_path):
    return lambda: json.loads(browser.download_answers(tmp_path).read_bytes())['points']


def test_questions_file_lists_unanswered_points_once(tmp_path):
    from_numpy = Question('d.png', np.int64(1), np.int32(2))
    write_questions(
        tmp_path, [*QUESTIONS[:2], from_numpy, QUESTIONS[0]], CLASSES, load_grey_image, [make_point(QUESTIONS[1], None)]
    )
    points = [dict(image='a/b.jpg', x=10, y=20), dict(image='d.png', x=1, y=2)]
    assert json.loads((tmp_path / 'questions.json').read_bytes()) == dict(format=1, classes=CLASSES, points=points)


@pytest.mark.parametrize('x, y', [(80, 0), (0, 60), (-1, 0), (0, -1)])
def test_write_questions_rejects_point_outside_image(tmp_path, x, y):
    with pytest.raises(ValueError, match='outside c.png, which is 80 x 60'):
        write_questions(tmp_path, [Question('c.png', x, y)], CLASSES, load_grey_image)
    assert not list(tmp_path.iterdir())


def test_write_questions_loads_one_image_at_a_time(tmp_path):
    loaded = []

    def load_image(image):
        assert all(pixels() is None for _, pixels in loaded)
        pixels = load_grey_image(image)
        loaded.append((image, weakref.ref(pixels)))
        return pixels

    write_questions(tmp_path, QUESTIONS, CLASSES, load_image)
    assert [image for image, _ in loaded] == ['a/b.jpg', 'c.png']


def test_page_size_is_bounded_for_large_images(tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (150, 200, 3), np.uint8)
    pixels = cv2.resize(noise, (4000, 3000))
    questions = [Question(f'{index % 10}.jpg', 200 + 35 * index, 200 + 25 * index) for index in range(100)]
    write_questions(tmp_path, questions, CLASSES, lambda image: pixels)
    assert (tmp_path / 'questions.html').stat().st_size < 4e6


def test_download_appends_clicked_answers_to_previous_answers(tmp_path):
    previous_answers = [make_point(Question('old.png', 1, 2), 'sky'), make_point(Question('old.png', 3, 4), None)]
    write_questions(tmp_path, QUESTIONS, CLASSES, load_grey_image, previous_answers)
    answers = {10: 'road', 5: SKIP, 70: None, 0: 'car'}
    file = answer_questions(tmp_path, lambda point: answers[point['x']])
    new = [make_point(QUESTIONS[0], 'road'), make_point(QUESTIONS[2], None), make_point(QUESTIONS[3], 'car')]
    assert json.loads(file.read_bytes()) == dict(format=1, classes=CLASSES, points=previous_answers + new)


def test_keyboard_answers_and_navigates(browser, open_questions, download_points):
    open_questions(classes=make_class_names(12))
    # The first Left and the unassigned key z have no effect.
    browser.press_keys(Keys.LEFT, '1', 'z', '2', Keys.LEFT)
    assert browser.find('[data-part=classes] [aria-pressed=true]') == browser.find_class_button('class 1')
    browser.press_keys('B', Keys.RIGHT, '?', '3')  # The key 3 has no effect after the last question.
    assert browser.find_part('count').text == '3 of 4 answered'
    assert browser.find_part('endText').text == '1 still unanswered'
    assert download_points() == [
        make_point(QUESTIONS[0], 'class 0'),
        make_point(QUESTIONS[1], 'class 11'),
        make_point(QUESTIONS[3], None),
    ]
    browser.find_part('resume').click()
    browser.press_keys('0')
    assert download_points()[2] == make_point(QUESTIONS[2], 'class 9')


def test_keyboard_ignores_modifiers_and_repeat_but_accepts_non_latin_keys(browser, open_questions, download_points):
    open_questions(classes=make_class_names(12))
    control_modifier = 2
    for event in (
        dict(key='1', modifiers=control_modifier),
        dict(key='2', autoRepeat=True),
        dict(key='ф', code='KeyA'),
    ):
        browser.driver.execute_cdp_cmd('Input.dispatchKeyEvent', dict(type='keyDown', **event))
    assert download_points() == [make_point(QUESTIONS[0], 'class 10')]


def test_search_replaces_shortcuts_for_many_classes(browser, open_questions, download_points):
    open_questions(classes=['streetcar', 'carpet', 'Car', *make_class_names(147)])
    browser.press_keys('car')
    assert [button.text for button in browser.find_all('[data-part=classes] button')] == ['Car', 'carpet', 'streetcar']
    browser.press_keys(Keys.ENTER, Keys.ENTER, 'car', Keys.DOWN, Keys.DOWN, Keys.DOWN, Keys.UP, Keys.ENTER)
    browser.press_keys('zebra', Keys.ENTER)
    assert browser.find_part('classes').text == 'No such class.'
    browser.press_keys(Keys.ESCAPE, '?')
    browser.click_answers('class 146')
    assert [entry['class'] for entry in download_points()] == ['Car', 'carpet', None, 'class 146']


def test_search_matches_words_regardless_of_separators_accents_and_order(browser, open_questions):
    names = ['object--traffic-sign', 'TrafficLight', 'Forêt_dense', 'łąka', 'Straße', 'carpet', 'vehicle--car']
    open_questions(classes=[*names, 'B', 'B+', '道路', *map(str, range(40))])
    for text, expected in {
        'traffic sign': ['object--traffic-sign'],
        'sign_traf': ['object--traffic-sign'],
        'traffic light': ['TrafficLight'],
        'foret dense': ['Forêt_dense'],
        'cár': ['vehicle--car', 'carpet'],
        'laka': ['łąka'],
        'strasse': ['Straße'],
        'b+': ['B+', 'B', 'object--traffic-sign'],
        '路': ['道路'],
    }.items():
        browser.find_part('search').send_keys(text)
        assert browser.find_part('classes').text.splitlines() == expected
        browser.press_keys(Keys.ESCAPE)


@pytest.mark.parametrize('count', [3, 150])
def test_buttons_show_whole_class_names(browser, open_questions, count):
    open_questions(classes=['x' * 300, *(f'vehicle--emergency--ambulance-{index}' for index in range(count - 1))])
    is_clipped = 'box => box.scrollWidth > box.clientWidth || box.scrollHeight > box.clientHeight'
    script = f'return arguments[0].filter({is_clipped})'
    assert not browser.driver.execute_script(script, browser.find_all('html, [data-part=classes] button'))


def test_double_click_answers_one_question_and_shows_the_answer(browser, open_questions, download_points):
    open_questions()
    for button in browser.find_class_button('sky'), browser.find_part('cantTell'):
        ActionChains(browser.driver, duration=0).double_click(button).perform()
    assert download_points() == [make_point(QUESTIONS[0], 'sky'), make_point(QUESTIONS[1], None)]
    assert browser.find_part('lastAnswer').text == 'Last answer: Can’t tell (question 2)'
    browser.press_keys('3')
    assert browser.find_part('lastAnswer').text == 'Last answer: car (question 3)'


def test_dark_close_up_is_brightened_by_default_and_key_toggles_it(browser, open_questions):
    dark, beside_no_data = np.full((60, 80, 3), 20, np.uint8), load_grey_image(None)
    beside_no_data[:, 36:] = 0
    images = {'dark.png': dark, 'light.png': beside_no_data}
    open_questions([Question(name, 40, 30) for name in images], load_image=images.get)

    def measure_intensity():
        screenshot = take_screenshot(browser.find_part('closeUp'))
        return screenshot[len(screenshot) // 8, len(screenshot) // 8].mean()

    assert measure_intensity() > 80
    browser.press_keys('*')
    assert measure_intensity() == pytest.approx(20, abs=3)
    browser.press_keys(Keys.RIGHT)
    assert measure_intensity() == pytest.approx(128, abs=3)
    browser.press_keys('*')
    assert measure_intensity() > 150
    browser.press_keys(Keys.LEFT)
    assert measure_intensity() == pytest.approx(20, abs=3)


@pytest.mark.parametrize('name', ['chromium', pytest.param('firefox', marks=pytest.mark.slow)])
def test_reload_restores_answers_and_position(name, request, tmp_path):
    questions = [Question('a.png', x, 0) for x in range(13)]
    write_questions(tmp_path, questions, CLASSES, load_grey_image)
    with launch_firefox() if name == 'firefox' else nullcontext(request.getfixturevalue('browser')) as browser:
        browser.open(tmp_path / 'questions.html')
        browser.press_keys(Keys.RIGHT, '1' * 10)
        browser.driver.refresh()
        browser.press_keys('2', Keys.RIGHT)
        browser.driver.get('about:blank')
        browser.open(tmp_path / 'questions.html')
        assert browser.find_part('endText').text == '2 still unanswered'
        assert not browser.find_part('storageWarning').is_displayed()
        points = json.loads(browser.download_answers(tmp_path).read_bytes())['points']
    assert points == [*(make_point(question, 'road') for question in questions[1:11]), make_point(questions[11], 'sky')]


def test_pages_with_equal_questions_keep_and_clear_their_own_answers(
    browser, open_questions, download_points, tmp_path
):
    open_questions()
    browser.click_answers('sky', None)
    first_page = (tmp_path / 'questions.html').rename(tmp_path / 'first.html')
    previous_answers = [make_point(Question('old.png', 1, 2), 'car')]
    open_questions(previous_answers=previous_answers)
    assert browser.find_part('count').text == '0 of 4 answered'
    browser.click_answers('road')
    browser.find_part('clear').click()
    browser.driver.switch_to.alert.dismiss()
    assert browser.find_part('count').text == '1 of 4 answered'
    browser.find_part('clear').click()
    browser.driver.switch_to.alert.accept()
    browser.driver.refresh()
    assert browser.find_part('position').text.startswith('Question 1')
    assert download_points() == previous_answers
    browser.open(first_page)
    assert download_points() == [make_point(QUESTIONS[0], 'sky'), make_point(QUESTIONS[1], None)]


def test_answers_are_synchronized_between_tabs(browser, open_questions, download_points, tmp_path):
    open_questions()
    first = browser.driver.current_window_handle
    browser.driver.switch_to.new_window('tab')
    browser.open(tmp_path / 'questions.html')
    browser.click_answers(SKIP, 'sky')
    browser.driver.close()
    browser.driver.switch_to.window(first)
    browser.click_answers('car')
    assert download_points() == [make_point(QUESTIONS[0], 'car'), make_point(QUESTIONS[1], 'sky')]


@pytest.mark.parametrize('stored', ['{', '[0]', '[0, 1, 2, 3]', '"abcd"', '1.5'])
def test_invalid_storage_is_ignored(browser, open_questions, stored):
    open_questions()
    browser.click_answers('sky')
    browser.driver.execute_script(
        'for (const key of Object.keys(localStorage)) localStorage[key] = arguments[0]', stored
    )
    browser.driver.refresh()
    assert browser.find_part('position').text.startswith('Question 1')
    assert browser.find_part('count').text == '0 of 4 answered'


def test_page_works_and_warns_if_storage_is_blocked(tmp_path):
    write_questions(tmp_path, QUESTIONS, CLASSES, load_grey_image)
    with launch_chromium(storage=False) as browser:
        browser.open(tmp_path / 'questions.html')
        browser.click_answers('car')
        assert browser.find_part('storageWarning').is_displayed()
        assert json.loads(browser.download_answers(tmp_path).read_bytes())['points'] == [
            make_point(QUESTIONS[0], 'car')
        ]


def test_previous_answers_download_without_new_questions(browser, open_questions, download_points):
    previous_answers = [make_point(QUESTIONS[0], 'sky')]
    open_questions(QUESTIONS[:1], previous_answers=previous_answers)
    assert browser.find_part('endText').text == 'All answered'
    assert download_points() == previous_answers


def test_page_escapes_class_and_image_names(browser, open_questions, download_points):
    names = ['</script><b id="injected">', '<!--<script>', '"it\'s" \\ &amp;', '道路 дорога', '__proto__', '{{ 1 }}']
    questions = [Question(name, 1, 2) for name in names]
    previous_answers = [
        make_point(Question(names[0], 3, 4), names[0]),
        make_point(Question('latin-1 \udce9.png', 3, 4), None),
    ]
    open_questions(questions, names, previous_answers=previous_answers)
    for name in names:
        assert browser.find_part('name').text == f'{name} (1, 2)'
        assert not browser.find_all('#injected')
        browser.click_answers(name)
    assert download_points() == previous_answers + [make_point(question, question.image) for question in questions]


def test_page_requests_no_other_file(browser, open_questions, tmp_path):
    browser.driver.get('about:blank')
    browser.driver.get_log('performance')
    open_questions()
    browser.click_answers('car', 'sky')
    events = [json.loads(entry['message'])['message'] for entry in browser.driver.get_log('performance')]
    urls = {event['params']['request']['url'] for event in events if event['method'] == 'Network.requestWillBeSent'}
    assert {url for url in urls if not url.startswith('data:')} == {(tmp_path / 'questions.html').as_uri()}


def take_screenshot(element):
    return cv2.imdecode(np.frombuffer(element.screenshot_as_png, np.uint8), cv2.IMREAD_COLOR).astype(int)


def get_relative_centre(element):
    """Return the element's midpoint as fractions of its parent's width and height."""
    box = 'const box = arguments[0].getBoundingClientRect(), frame = arguments[0].parentNode.getBoundingClientRect();'
    x_expression, y_expression = (
        '(box.x + box.width / 2 - frame.x) / frame.width',
        '(box.y + box.height / 2 - frame.y) / frame.height',
    )
    return element.parent.execute_script(f'{box} return [{x_expression}, {y_expression}]', element)


@pytest.mark.parametrize(
    'width, height, x, y',
    [(4000, 3000, 2801, 977), (4000, 3000, 3999, 0), (90, 200, 0, 199), (3, 2, 2, 1), (1, 1, 0, 0), (3000, 2, 7, 1)],
)
def test_marker_is_centred_on_pixel_and_does_not_cover_it(browser, open_questions, width, height, x, y):
    pixels = np.zeros((height, width, 3), np.uint8)
    pixels[y, x] = (0, 0, 255)
    open_questions([Question('a.png', x, y)], load_image=lambda image: pixels)
    areas = []
    for _ in ('default', 'zoomed'):
        screenshot = take_screenshot(browser.find_part('closeUp'))
        red = np.argwhere(screenshot[..., 2] - screenshot[..., :2].max(axis=2) > 120)
        middle, side = (np.array(screenshot.shape[:2]) - 1) / 2, np.ptp(red, axis=0) + 1
        assert red.mean(axis=0) == pytest.approx(middle, abs=1.1)
        assert len(red) == side.prod()  # A full square: nothing is drawn over it.
        areas.append(len(red))
        browser.press_keys('+')
    assert areas[1] > 4 * areas[0]
    assert get_relative_centre(browser.find('[data-part=closeUp] .question-marker')) == pytest.approx(
        [0.5, 0.5], abs=0.001
    )
    overview_centre = get_relative_centre(browser.find('[data-part=overview] .question-marker'))
    assert overview_centre[0] == pytest.approx((x + 0.5) / width, abs=0.002)
    assert overview_centre[1] == pytest.approx((y + 0.5) / height, abs=0.05 if height == 2 else 0.002)


@pytest.mark.parametrize(
    'count, shape', [(2, (900, 300)), (36, (300, 900)), (150, (600, 800)), (3, (100, 900)), (3, (1, 1))]
)
def test_page_fits_small_viewport(browser, open_questions, count, shape):
    classes = [name if count == 36 else f'{name} with a very long description' for name in make_class_names(count)]
    corner = Question('long/' * 60 + 'a.png', shape[1] - 1, shape[0] - 1)
    open_questions([corner], classes, lambda image: np.zeros((*shape, 3), np.uint8))
    size_script = 'return [arguments[0].scrollWidth, arguments[0].scrollHeight]'
    assert browser.driver.execute_script(size_script, browser.find('html')) == [1280, 640]
    close_up, overview, buttons = (browser.find_part(name).rect for name in ('closeUp', 'overview', 'classes'))
    assert close_up['height'] > 300
    assert close_up['x'] + close_up['width'] <= overview['x']
    browser.click_answers(None)  # The marker covers no button, at any size.
    if count <= 36:
        assert browser.driver.execute_script(size_script, browser.find_part('classes'))[1] <= buttons['height']
