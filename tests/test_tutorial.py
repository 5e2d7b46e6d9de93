"""Runs the commands in docs/tutorial.md, and checks the links in every page."""

import re

import pytest
from support import ROOT
from tutorial import run_tutorial

PAGES = [*ROOT.glob('*.md'), *ROOT.glob('docs/*.md'), *ROOT.glob('configs/**/*.md')]


def test_tutorial_improves_miou_and_exports_equal_masks(user_config, source, data, encoder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_tutorial(user_config, source, data / 'night', encoder)


def list_anchors(page):
    headings = re.findall(r'^#+ (.*)', page.read_text(), re.MULTILINE)
    return {re.sub(r'[^\w\- ]', '', heading.lower()).replace(' ', '-') for heading in headings}


@pytest.mark.parametrize('page', PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_page_links_resolve(page):
    for path, anchor in re.findall(r'\]\((?!http)([^)#]*)#?([^)]*)\)', page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in list_anchors(target), f'{path}#{anchor}'
