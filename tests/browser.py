"""Drives the question pages in headless Chromium or Firefox."""

import json
import os
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait

SKIP = object()  # Leaves the question unanswered.
SMALL_VIEWPORT = dict(width=1280, height=640, deviceScaleFactor=1, mobile=False)

_FLAGS = [
    '--headless',
    '--disable-gpu',
    '--disable-quic',
    '--no-first-run',
    '--disable-background-networking',
    '--disable-component-update',
    '--disable-sync',
]


class Browser:
    """A page object for pages with the question widget. ``driver`` saves files in ``download_directory``."""

    def __init__(self, driver, download_directory):
        self.driver, self.download_directory = driver, Path(download_directory)

    def open(self, page):
        self.driver.get(Path(page).resolve().as_uri())

    def find(self, selector):
        return self.driver.find_element(By.CSS_SELECTOR, selector)

    def find_all(self, selector):
        return self.driver.find_elements(By.CSS_SELECTOR, selector)

    def find_part(self, name):
        return self.find(f'[data-part={name}]')

    def press_keys(self, *keys):
        webdriver.ActionChains(self.driver).send_keys(*keys).perform()

    def find_class_button(self, name):
        script = 'return [...arguments[0].children].find(button => button.lastChild.data === arguments[1])'
        return self.driver.execute_script(script, self.find_part('classes'), name)

    def is_in_viewport(self, element):
        script = 'const box = arguments[0].getBoundingClientRect(); return box.top >= 0 && box.bottom <= innerHeight'
        return element.is_displayed() and self.driver.execute_script(script, element)

    def click_answers(self, *answers):
        """Answer consecutive questions. An answer is a class name, None for "can't tell", or SKIP."""
        for answer in answers:
            if answer is SKIP:
                self.find_part('skip').click()
            elif answer is None:
                self.find_part('cantTell').click()
            else:
                self.find_class_button(answer).click()

    def download_answers(self, directory):
        """Click the save button, and return the path of the download, in a new directory under ``directory``."""
        self.find('#save').click()
        file = self.download_directory / 'answers.json'
        WebDriverWait(self.driver, 60, 0.05).until(lambda _: file.exists() and file.stat().st_size)
        return Path(shutil.move(file, tempfile.mkdtemp(prefix='downloads-', dir=directory))).resolve()

    def get_logged_errors(self):
        """Return the errors that pages have logged since the last call. Only Chromium records them."""
        return [entry['message'] for entry in self.driver.get_log('browser') if entry['level'] == 'SEVERE']


@contextmanager
def launch_chromium(*, storage=True):
    """Yield a browser with a new profile and a 1280 x 640 viewport. Skip the test if Chromium is not installed."""
    binary, driver_binary = shutil.which('chromium') or shutil.which('chromium-browser'), shutil.which('chromedriver')
    if not binary or not driver_binary:
        pytest.skip('needs chromium and chromedriver on PATH (Debian: apt-get install chromium chromium-driver)')
    options = webdriver.ChromeOptions()
    options.binary_location = binary
    for flag in _FLAGS:
        options.add_argument(flag)
    if hasattr(os, 'geteuid') and os.geteuid() == 0:
        options.add_argument('--no-sandbox')
    if not storage:  # The setting "Don't allow sites to save data".
        options.add_experimental_option('prefs', {'profile.default_content_setting_values.cookies': 2})
    options.set_capability('goog:loggingPrefs', dict(browser='ALL', performance='ALL'))
    service = webdriver.ChromeService(driver_binary)
    with tempfile.TemporaryDirectory() as downloads, webdriver.Chrome(options, service) as driver:
        driver.execute_cdp_cmd('Emulation.setDeviceMetricsOverride', SMALL_VIEWPORT)
        driver.execute_cdp_cmd('Browser.setDownloadBehavior', dict(behavior='allow', downloadPath=downloads))
        yield Browser(driver, downloads)


@contextmanager
def launch_firefox():
    """Yield a browser with a new profile. Skip the test if Firefox is not installed."""
    binary, driver_binary = shutil.which('firefox-esr') or shutil.which('firefox'), shutil.which('geckodriver')
    if not binary or not driver_binary:
        pytest.skip('needs Firefox (Debian: apt-get install firefox-esr) and geckodriver (conda-forge) on PATH')
    options = webdriver.FirefoxOptions()
    options.binary_location = binary
    options.add_argument('--headless')
    with tempfile.TemporaryDirectory() as downloads:
        options.set_preference('browser.download.folderList', 2)  # 2 selects `browser.download.dir`.
        options.set_preference('browser.download.dir', downloads)
        # geckodriver disables this default, which gives each file:// page its own origin and localStorage.
        options.set_preference('security.fileuri.strict_origin_policy', True)
        with webdriver.Firefox(options, webdriver.FirefoxService(driver_binary)) as driver:
            yield Browser(driver, downloads)


def answer_questions(directory, get_answer):
    """Click through ``directory``'s questions.html, and return the path of the answers.json that it saves.

    ``get_answer`` maps a point of questions.json to a class name, None for "can't tell", or SKIP.
    """
    points = json.loads((directory / 'questions.json').read_bytes())['points']
    with launch_chromium() as browser:
        browser.open(directory / 'questions.html')
        for point in points:
            assert browser.find_part('name').get_property('textContent') == '{image} ({x}, {y})'.format(**point)
            browser.click_answers(get_answer(point))
        file = browser.download_answers(directory)
        assert not browser.get_logged_errors()
        return file
