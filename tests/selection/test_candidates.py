from types import SimpleNamespace

import pytest

from mmseg_osuda.recipes.recipe import load_recipe
from mmseg_osuda.selection.candidates import list_source_fractions


@pytest.mark.parametrize(
    'image_count, labelled_input, source_fractions, expected',
    [
        (16, None, None, [0.75, 0.4]),
        (15, None, None, [0.75]),
        (16, 'source', None, [0, 0.25, 0.4, 0.75]),
        (15, 'source', None, [0.75, 0.4, 0.25]),
        (15, 'validation', None, [0.75, 0.4, 0.25, 0]),
        (16, 'annotated_files', None, [0.75, 0.4, 0.25, 0]),
        (16, None, [0.1, 0.2], [0.2]),  # All are below the minimum, and one student must remain.
        (16, 'validation', [0, 0.5], [0.5, 0]),
    ],
)
def test_list_source_fractions_orders_by_preference(image_count, labelled_input, source_fractions, expected):
    options = {'selection.source_fractions': source_fractions} if source_fractions else {}
    labels = {name: name == labelled_input for name in ('source', 'validation', 'annotated_files')}
    inputs = SimpleNamespace(usable_files=range(image_count), **labels)
    assert list_source_fractions(load_recipe('source-free', options).selection, inputs) == expected
