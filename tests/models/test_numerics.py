"""Degenerate inputs give finite losses and gradients, in every precision."""

import pytest
import torch
from PIL import Image
from support import build_random_model, make_data_samples, make_random_batch, make_tiny_model_config


def is_autocast_supported(dtype):
    try:
        with torch.autocast('cpu', dtype):
            return torch.conv2d(torch.ones(1, 1, 1, 1), torch.ones(1, 1, 1, 1)).dtype == dtype
    except RuntimeError:
        return False


@pytest.mark.parametrize('dtype', [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize('case', ['all ignored', 'constant image', 'class never predicted', 'nothing confident'])
@pytest.mark.parametrize('adapter', ['OneShotAdapter', 'SelfTrainingAdapter', 'TestTimeAdapter', 'TwoViewAdapter'])
def test_adapter_is_finite_for_degenerate_input(adapter, case, dtype, data, tmp_path):
    if not is_autocast_supported(dtype):
        pytest.skip('this torch has no such autocast on the CPU')
    images, labels = make_random_batch()
    target = data / 'night' / 'images' / '000.png'
    if case == 'constant image':
        images, target = torch.zeros_like(images), tmp_path / 'grey.png'
        Image.new('RGB', (48, 32), 'grey').save(target)
    options = dict(OneShotAdapter=dict(target=str(target)), SelfTrainingAdapter=dict(class_balance=0.3))
    model = build_random_model(dict(type=adapter, segmentor=make_tiny_model_config(), **options.get(adapter, {})))
    classifier = model.decode_head.conv_seg
    if case == 'all ignored':
        labels.fill_(255)
    if case == 'class never predicted':
        classifier.bias.data[0] = -1e4
    if case == 'nothing confident':
        classifier.weight.data.zero_(), classifier.bias.data.zero_()
    if adapter == 'SelfTrainingAdapter':
        model.configure_losses([0.9] * 5, [0, 0.25, 0.25, 0.25, 0.25], None)
    with torch.autocast('cpu', dtype, enabled=dtype != torch.float32):
        if adapter not in options:  # A gradient that is not finite would reach the output through the update.
            assert model.eval().adapt_and_infer(images[:1]).isfinite().all()
            return
        loss = sum(model.train().loss(images, make_data_samples(labels)).values())
    loss.backward()
    gradients = [weight.grad for weight in model.parameters() if weight.requires_grad]
    assert loss.isfinite()
    assert all(gradient.isfinite().all() for gradient in gradients)
