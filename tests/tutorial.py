"""Follows docs/tutorial.md in the working directory: ``python tutorial.py CONFIG CHECKPOINT DOMAIN ENCODER``."""

import io
import re
import shlex
import shutil
import sys
import zipfile
from contextlib import redirect_stdout
from itertools import groupby
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from PIL import Image
from support import META, ROOT

from mmseg_osuda.annotations.sparse_annotations import StoredAnnotations
from mmseg_osuda.cli import main
from mmseg_osuda.inference.onnx_network import import_onnx_runtime

CORRECTED_NAMES = '000.png', '001.png'


def read_array(path):
    return np.array(Image.open(path))


def correct_prelabels():
    """Keep two images of the CVAT file, and give them their true masks."""
    root = ElementTree.parse('prelabels/cvat/prelabels.xml').getroot()
    for image in root.findall('image'):
        if image.get('name') not in CORRECTED_NAMES:
            root.remove(image)
            continue
        image[:], label = [], read_array(Path('check/labels', image.get('name')))
        for index in np.unique(label):
            lengths = [len(list(run)) for _, run in groupby([False, *(label == index).flat])]
            lengths[0] -= 1
            box = dict(left='0', top='0', width=image.get('width'), height=image.get('height'))
            ElementTree.SubElement(image, 'mask', box, label=META['classes'][index], rle=', '.join(map(str, lengths)))
    with zipfile.ZipFile('corrected.zip', 'w') as archive:
        archive.writestr('annotations.xml', ElementTree.tostring(root))


def run_tutorial(config, checkpoint, domain, encoder):
    shutil.copy(config, 'config.py')
    shutil.copy(checkpoint, 'model.pth')
    shutil.copytree(Path(domain, 'images'), 'photos')
    shutil.copytree(domain, 'check')
    text = (ROOT / 'docs/tutorial.md').read_text()
    extra_arguments = dict(adapt=[f'--encoder={encoder}', '--max-iters=40'], label=[f'--encoder={encoder}'])
    with redirect_stdout(io.StringIO()) as output:
        for line in ''.join(re.findall(r'```bash\n(.*?)```', text, re.DOTALL)).splitlines():
            program, *arguments = shlex.split(line)
            assert program == 'mmseg-osuda'
            assert main(arguments + extra_arguments.get(arguments[0], [])) == 0, line
            if arguments[0] == 'label':
                correct_prelabels()
    assert 'Adapting is likely to help' in output.getvalue()
    before, after = map(float, re.findall(r'^mIoU (.*)', output.getvalue(), re.MULTILINE))
    assert after > before
    for name in re.findall(r'`((?:round\d|prelabels|predicted)/.*?)`', text):
        assert Path(name).exists(), name
    annotations = StoredAnnotations('round2/work/inputs/known.json')
    for name, entry in zip(CORRECTED_NAMES, annotations.entries.values(), strict=True):
        np.testing.assert_array_equal(annotations.load_mask(entry), read_array(Path('check/labels', name)))
    session = import_onnx_runtime().InferenceSession('model.onnx', providers=['CPUExecutionProvider'])
    for path in Path('photos').iterdir():
        [mask] = session.run(None, dict(image=read_array(path)))
        assert (mask != read_array(Path('predicted/masks', path.name))).sum() <= 2  # Rounding may decide a tie.


if __name__ == '__main__':
    run_tutorial(*sys.argv[1:])
