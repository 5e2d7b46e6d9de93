"""An adapter can hold an EMA teacher, which checkpoints store beside the weights."""

import copy

import torch
import torch.nn.functional as F
from mmseg.registry import MODELS
from support import assert_same_weights, build_random_model, make_run_config, make_tiny_model_config, run_training

from mmseg_osuda.io.checkpoints.checkpoint_reader import load_checkpoint_safely
from mmseg_osuda.models.adapters.base import TrainingAdapter
from mmseg_osuda.models.layers.logits import compute_whole_logits


@MODELS.register_module(force=True)
class EmaTestAdapter(TrainingAdapter):
    def __init__(self, segmentor, **kwargs):
        super().__init__(segmentor, **kwargs)
        self.register_teacher('ema', copy.deepcopy(self.segmentor))

    def adaptation_loss(self, inputs, labels, samples):
        teacher = self.teachers['ema']
        for average, parameter in zip(teacher.parameters(), self.parameters(), strict=True):
            average.lerp_(parameter.detach(), 0.5 if self.step else 1)
        student_logits, teacher_logits = (compute_whole_logits(model, inputs) for model in (self.segmentor, teacher))
        return dict(loss_distillation=F.mse_loss(student_logits, teacher_logits))


def test_teacher_is_stored_beside_the_weights_and_resumes(data, source, tmp_path):
    def train(name, max_iters):
        model = dict(type='EmaTestAdapter', segmentor=make_tiny_model_config())
        config = make_run_config(data, tmp_path / name, model, max_iters=max_iters, load_from=str(source), resume=True)
        return run_training(config).model

    train('interrupted', 2)
    resumed, expected = train('interrupted', 4), train('uninterrupted', 4)
    assert_same_weights(resumed.state_dict(), expected.state_dict())
    assert not resumed.teachers['ema'].training
    checkpoint = load_checkpoint_safely(tmp_path / 'interrupted/iter_4.pth')
    assert list(checkpoint['state_dict']) == list(build_random_model(make_tiny_model_config()).state_dict())
    stored_teacher = checkpoint['osuda']['teachers']['ema']
    assert_same_weights(stored_teacher, expected.teachers['ema'].cpu().state_dict())
    assert not stored_teacher['backbone.conv1.weight'].equal(checkpoint['state_dict']['backbone.conv1.weight'])


def test_teacher_follows_the_adapter_and_is_not_optimised():
    adapter = build_random_model(dict(type='EmaTestAdapter', segmentor=make_tiny_model_config())).double().train()
    teacher_parameters = set(adapter.teachers['ema'].parameters())
    assert {parameter.dtype for parameter in teacher_parameters} == {torch.float64}
    assert not teacher_parameters & set(adapter.parameters())
