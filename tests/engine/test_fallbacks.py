"""The precision and the worker count are selected at run time."""

import multiprocessing
from unittest import mock

import pytest
import torch
from geo import read_mask
from mmengine.runner import IterBasedTrainLoop
from mmseg.models import FCNHead
from support import TEST_PIPELINE, make_self_training_config, run_training

from mmseg_osuda import InputError, adapt, predict
from mmseg_osuda.apis.demo_scenes import write_scenes
from mmseg_osuda.datasets.pseudo_labelled import PseudoLabelDataset
from mmseg_osuda.datasets.target_images import TargetImages
from mmseg_osuda.engine.seeded_batches import compute_worker_count
from mmseg_osuda.io.checkpoints.checkpoint_reader import read_checkpoint
from mmseg_osuda.io.config_files import read_config
from mmseg_osuda.models.layers.preprocessing import normalize_images


@pytest.fixture
def head_dtypes():
    """The dtypes of the head's inputs, with native bfloat16 support mocked."""
    dtypes, forward = [], FCNHead.forward

    def record_dtype(self, inputs):
        dtypes.append(inputs[-1].dtype)
        return forward(self, inputs)

    with (
        mock.patch('mmseg_osuda.utils.precision.has_native_bf16', return_value=True),
        mock.patch('mmseg_osuda.inference.acceleration.has_native_bf16', return_value=True),
        mock.patch.object(FCNHead, 'forward', record_dtype),
    ):
        yield dtypes


def test_missing_bfloat16_kernel_falls_back_to_float32(head_dtypes, user_config, source, data, encoder, tmp_path):
    model, forward = (user_config, source, data / 'night/images'), FCNHead.forward
    expected = predict(*model, tmp_path / 'float32', adapt=True, float32=True)

    def forward_float32_only(self, inputs):
        output = forward(self, inputs)
        if inputs[-1].dtype == torch.bfloat16:
            raise RuntimeError('"deform_attn" not implemented for \'BFloat16\'')
        return output

    with mock.patch.object(FCNHead, 'forward', forward_float32_only):
        head_dtypes.clear()
        masks = predict(*model, tmp_path / 'adapting', adapt=True)
        assert head_dtypes.count(torch.bfloat16) == 2  # Once for each copy of the model, not for each image.
        options = {'model.labelling.only_refined': False}
        assert adapt(*model, tmp_path / 'run', encoder=encoder, max_iters=2, options=options).summary['iterations'] == 2
    for mask_path, expected_path in zip(masks, expected, strict=True):
        assert mask_path.read_bytes() == expected_path.read_bytes()


@pytest.mark.parametrize('is_bf16_exact', [True, False])
def test_predict_uses_bfloat16_only_if_masks_are_unchanged(is_bf16_exact, head_dtypes, user_config, source, tmp_path):
    write_scenes(tmp_path, 16, seed=0, night=False)
    forward = FCNHead.forward

    def forward_by_dtype(self, inputs):
        """Predict class 1 in float32, and in bfloat16 only if ``is_bf16_exact``."""
        output = forward(self, inputs) * 0
        output[:, 1 if is_bf16_exact or inputs[-1].dtype == torch.float32 else 2] = 1
        return output

    with mock.patch.object(FCNHead, 'forward', forward_by_dtype):
        masks = predict(user_config, source, tmp_path / 'images', tmp_path / 'out')
    assert head_dtypes[-2:] == [torch.bfloat16 if is_bf16_exact else torch.float32] * 2  # Two batches of 8.
    assert all((read_mask(path) == 1).all() for path in masks)


def test_resume_supports_different_precision(head_dtypes, user_config, source, data, tmp_path):
    run_iter, step_dtypes = IterBasedTrainLoop.run_iter, []

    def interrupt_first_step(loop, batch):
        run_iter(loop, batch)
        step_dtypes.append(head_dtypes[-1])
        if len(step_dtypes) == 1:
            raise KeyboardInterrupt

    def run_adapt(**options):
        options['default_hooks.checkpoint.interval'] = 1
        adapt(
            user_config,
            source,
            data / 'night/images',
            tmp_path,
            encoder='none',
            max_iters=2,
            options=options,
            resume=True,
        )

    with mock.patch.object(IterBasedTrainLoop, 'run_iter', interrupt_first_step):
        with pytest.raises(KeyboardInterrupt):
            run_adapt()
        run_adapt(**{'optim_wrapper.dtype': 'float32'})
    assert step_dtypes == [torch.bfloat16, torch.float32]
    assert read_config(tmp_path / 'config.py').train_dataloader.num_workers == 'auto'


@pytest.mark.parametrize(
    'device, system, cores, count',
    [('cpu', 'linux', 8, 0), ('cuda', 'linux', 8, 7), ('cuda', 'linux', 64, 12), ('cuda', 'win32', 8, 0)],
)
def test_worker_count_depends_on_device_platform_and_cores(device, system, cores, count):
    with (
        mock.patch('mmengine.device.utils.DEVICE', device),
        mock.patch('sys.platform', system),
        mock.patch('os.sched_getaffinity', return_value=range(cores)),
    ):
        assert compute_worker_count() == count


def test_worker_input_error_is_raised_without_traceback(data, source, tmp_path):
    config = make_self_training_config(data, tmp_path, source, **{'train_dataloader.num_workers': 1})
    failure_patch = mock.patch.object(PseudoLabelDataset, '__getitem__', side_effect=InputError('a.png has changed.'))
    with failure_patch, pytest.raises(InputError, match=r'^a.png has changed.$'):
        run_training(config)


def test_workers_stop_when_training_ends(data, source, tmp_path):
    other_children = set(multiprocessing.active_children())  # Such as those of torch.compile.
    runner = run_training(make_self_training_config(data, tmp_path, source, **{'train_dataloader.num_workers': 2}))
    assert runner.iter == 2
    assert set(multiprocessing.active_children()) <= other_children


def test_student_is_initialized_with_updated_norm_statistics(data, source, tmp_path):
    student = run_training(make_self_training_config(data, tmp_path, source, **{'model.norm_stats': 'frozen'})).model
    samples = TargetImages(data / 'night/images', TEST_PIPELINE)
    images = [normalize_images(student.data_preprocessor, samples[index].inputs[None]) for index in range(len(samples))]
    activations = torch.conv2d(
        torch.cat(images), read_checkpoint(source).weights['backbone.conv1.weight'], stride=2, padding=3
    )
    torch.testing.assert_close(student.backbone.bn1.running_mean, activations.mean((0, 2, 3)), atol=1e-4, rtol=1e-4)
