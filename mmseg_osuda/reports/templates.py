"""The Jinja environment of the HTML templates in this directory, which escapes every variable."""

import base64
import io

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

TEMPLATES = Environment(loader=PackageLoader(__package__, '.'), autoescape=True, undefined=StrictUndefined)


def encode_data_url(image: np.ndarray, quality: int = 85, chroma_subsampling: str = '4:2:0') -> str:
    """Encode an (H, W, 3) uint8 BGR image as a JPEG data URL."""
    jpeg = io.BytesIO()
    Image.fromarray(image[..., ::-1]).save(jpeg, 'JPEG', quality=quality, subsampling=chroma_subsampling)
    return f'data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}'
