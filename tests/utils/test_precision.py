"""Tests the float32 fallback after a failed bfloat16 forward pass."""

from unittest import mock

import pytest
import torch
from torch import nn

from mmseg_osuda.utils.precision import run_in_bf16

FLOAT32_OPERATIONS = dict(
    missing_kernel=torch.fft.rfft,
    dtype_mismatch=lambda x: torch.zeros(2, 4).index_put_((torch.arange(2),), x),
    numpy_conversion=lambda x: x.detach().numpy(),
)


@pytest.fixture
def print_log():
    with (
        mock.patch('mmseg_osuda.utils.precision.has_native_bf16', return_value=True),
        mock.patch('mmseg_osuda.utils.precision.print_log') as print_log,
    ):
        yield print_log


@pytest.mark.parametrize('name', FLOAT32_OPERATIONS)
def test_run_in_bf16_retries_precision_error_and_logs_once(name, print_log):
    model, dtypes = nn.Linear(4, 4), []

    def run():
        output = model(torch.ones(2, 4))
        dtypes.append(output.dtype)
        with torch.autocast('cpu', enabled=False):
            return FLOAT32_OPERATIONS[name](output)

    for _ in range(2):
        run_in_bf16(model, run)
    assert dtypes == [torch.bfloat16, torch.float32, torch.float32]
    assert print_log.call_count == 1
    assert 'runs in float32' in print_log.call_args.args[0]


def test_run_in_bf16_raises_other_error_without_retry(print_log):
    model = nn.Linear(4, 4)
    run = mock.Mock(side_effect=lambda: model(torch.ones(2, 5)))
    with pytest.raises(RuntimeError, match='cannot be multiplied'):
        run_in_bf16(model, run)
    assert run.call_count == 1
    assert not print_log.called
