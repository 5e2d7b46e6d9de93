"""Training and inference steps run no operator that synchronizes the host with the GPU."""

import pytest
import torch
from support import build_random_model, make_data_samples, make_random_batch, make_tiny_model_config
from torch.utils._python_dispatch import TorchDispatchMode

SYNCHRONIZING_OPERATORS = ('_local_scalar_dense', 'nonzero', 'bincount', 'masked_select', 'unique', 'equal')


class SyncRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operator_names = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.__name__
        is_mask_indexing = name.startswith('index.') and any(
            index is not None and index.dtype == torch.bool for index in args[1]
        )
        if is_mask_indexing or any(substring in name for substring in SYNCHRONIZING_OPERATORS):
            self.operator_names.append(name)
        return operator(*args, **(kwargs or {}))


def test_sync_recorder_detects_synchronizing_operators():
    x = torch.arange(3)
    with SyncRecorder() as recorder:
        bool(x.sum()), x[x > 0], x.bincount()
    assert len(recorder.operator_names) == 3


@pytest.mark.parametrize('adapter', ['OneShotAdapter', 'SelfTrainingAdapter', 'TestTimeAdapter', 'TwoViewAdapter'])
def test_adapter_step_does_not_synchronize(adapter, data, monkeypatch):
    options = dict(OneShotAdapter=dict(target=str(data / 'night' / 'images' / '000.png')), SelfTrainingAdapter={})
    model = build_random_model(dict(type=adapter, segmentor=make_tiny_model_config(), **options.get(adapter, {})))
    images, labels = make_random_batch()
    if adapter == 'SelfTrainingAdapter':  # Transforms are sampled on the CPU for every device.
        model.configure_losses([0.9] * 5, [0.2] * 5, None)
        transform = max(
            (model.transforms.sample_transform(*images.shape[2:]) for _ in range(200)),
            key=lambda candidate: len(candidate.names),
        )
        monkeypatch.setattr(model.transforms, 'sample_transform', lambda *size: transform)

    def run_step():
        if adapter in options:
            sum(model.train().loss(images, make_data_samples(labels)).values()).backward()
        else:
            model.eval().inference(images)

    run_step()  # A one-shot run's first step has a target pass, which synchronizes.
    with SyncRecorder() as recorder:
        run_step()
    assert not recorder.operator_names
