import cv2
import numpy as np
import pytest
from geo import read_mask

from mmseg_osuda import InputError, Predictor, adapt, ask, label, predict
from mmseg_osuda.apis.demo_scenes import draw_scene
from mmseg_osuda.datasets.target_images import TargetImages
from mmseg_osuda.io.config_files import read_config
from mmseg_osuda.utils.files import read_json

SCENE_COUNT, FRAMES_PER_SCENE = 20, 3


def read_frames(path):
    capture = cv2.VideoCapture(str(path))
    return [capture.retrieve()[1] for _ in iter(capture.grab, False)]


@pytest.fixture(scope='module')
def video(tmp_path_factory):
    """A video in which each scene lasts several frames."""
    path, rng = tmp_path_factory.mktemp('video') / 'my clip.MP4', np.random.default_rng(0)
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter_fourcc(*'mp4v'), 10, (128, 96))
    for _ in range(SCENE_COUNT):
        scene = draw_scene(rng, night=False)[0][..., ::-1].copy()
        for _ in range(FRAMES_PER_SCENE):
            writer.write(scene)
    writer.release()
    return path


def test_predict_writes_mask_for_every_frame(video, user_config, source, tmp_path):
    masks, frames, predictor = (
        predict(user_config, source, video, tmp_path, float32=True),
        read_frames(video),
        Predictor(user_config, source),
    )
    assert masks == [tmp_path / f'masks/{index:06d}.png' for index in range(SCENE_COUNT * FRAMES_PER_SCENE)]
    for index in (0, 31, 59):
        assert np.array_equal(read_mask(masks[index]), predictor(frames[index][..., ::-1]))
    overlay = tmp_path / 'overlays/my clip.mp4'
    first = np.array(read_frames(overlay))
    assert first.shape == np.shape(frames)
    assert cv2.VideoCapture(str(overlay)).get(cv2.CAP_PROP_FPS) == 10
    for path in (overlay, *masks[40:]):
        path.unlink()
    assert predict(user_config, source, video, tmp_path, resume=True, float32=True) == masks
    assert np.array_equal(read_frames(overlay), first)


def test_commands_sample_distinct_frames(video, user_config, source, encoder, tmp_path):
    model, expected = (user_config, source, video), list(range(0, SCENE_COUNT * FRAMES_PER_SCENE, FRAMES_PER_SCENE))
    assert [int(path.stem) for path in label(*model, tmp_path / 'label', encoder=encoder)] == expected
    ask(*model, tmp_path / 'ask', encoder=encoder, questions=5)
    assert {int(point['image']) for point in read_json(tmp_path / 'ask/questions.json')['points']} <= set(expected)
    result = adapt(*model, tmp_path / 'run', encoder=encoder, max_iters=1)
    assert result.summary['files']['usable_count'] == SCENE_COUNT
    dataset = read_config(result.config).train_dataloader.dataset  # As another process reads them.
    assert np.array_equal(
        TargetImages(dataset.images, dataset.load_pipeline)[7].display_image, read_frames(video)[expected[7]]
    )


@pytest.mark.parametrize('command', [predict, label])
def test_format_is_rejected_before_the_model_is_read(command, video, tmp_path):
    with pytest.raises(InputError, match='my clip.MP4 is a video'):
        command('absent.py', 'absent.pth', video, tmp_path / 'out', format='cvat')


def test_predict_writes_confidence_for_every_frame(video, user_config, source, tmp_path):
    masks = predict(user_config, source, video, tmp_path, confidence=True)
    assert [path.name for path in sorted((tmp_path / 'confidence').iterdir())] == [path.name for path in masks]


def test_predict_rejects_invalid_video(user_config, source, tmp_path):
    (tmp_path / 'a.mp4').write_bytes(bytes(100))
    with pytest.raises(InputError, match='a.mp4 cannot be read as a video'):
        predict(user_config, source, tmp_path / 'a.mp4', tmp_path / 'out')


def test_label_uses_annotated_frame_that_was_not_sampled(video, user_config, source, tmp_path):
    annotation = np.full((96, 128), 255, np.uint8)
    annotation[10:40, 10:40], annotation[50:80, 10:40] = 0, 3
    (tmp_path / 'labels').mkdir()
    cv2.imwrite(str(tmp_path / 'labels/000031.png'), annotation)
    paths = label(user_config, source, video, tmp_path / 'out', encoder='none', target_labels=tmp_path / 'labels')
    assert len(paths) == SCENE_COUNT + 1
    assert (read_mask(tmp_path / 'out/masks/000031.png') == annotation)[annotation != 255].all()
