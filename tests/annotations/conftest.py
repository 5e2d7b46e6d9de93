import pytest
from annotation_files import write_images


@pytest.fixture
def image_directory(tmp_path, monkeypatch):
    """Change to a directory with ``images/{a,b,c}.jpg``."""
    monkeypatch.chdir(tmp_path)
    write_images('a.jpg', 'b.jpg', 'c.jpg')
