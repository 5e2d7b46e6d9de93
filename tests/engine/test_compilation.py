"""``compile=True`` trains to the same weights."""

import pytest
import torch
import torch._dynamo
from support import (
    assert_same_weights,
    make_one_shot_config,
    make_self_training_config,
    make_tiny_model_config,
    run_training,
    save_random_checkpoint,
)

pytestmark = pytest.mark.skipif(torch.__version__ < '2.5', reason='adapters run uncompiled on this torch')


@pytest.fixture
def recompile_limit():
    """Self-training has two passes. A third compilation of any submodule is an error."""
    limits = dict(recompile_limit=2, fail_on_recompile_limit_hit=True)
    with torch._dynamo.config.patch({key: limits[key] for key in limits if hasattr(torch._dynamo.config, key)}):
        yield


@pytest.mark.parametrize(
    'make_config, with_cp',
    [(make_one_shot_config, False), (make_self_training_config, False), (make_one_shot_config, True)],
)
def test_compiled_training_matches_eager_training(make_config, with_cp, data, tmp_path, recompile_limit):
    # The head's pooled maps are too small for batch statistics.
    model = make_tiny_model_config(decode_head=dict(type='PSPHead', pool_scales=(1,), in_channels=16))
    model.backbone.update(num_stages=3, out_indices=(2,), strides=(1, 2, 1), dilations=(1, 1, 1), with_cp=with_cp)
    source, graphs, calls = save_random_checkpoint(tmp_path / 'source.pth', model), [], []

    def record_compilation(graph, inputs):
        graphs.append(len(calls))
        return lambda *args: calls.append(1) or graph(*args)

    torch._dynamo.register_backend(record_compilation, name := tmp_path.name)
    torch._dynamo.reset()
    weights = []
    for option in (False, dict(backend=name)):
        config = make_config(data, tmp_path / str(len(weights)), source, compile=option)
        config.model.segmentor, config.train_cfg.max_iters = model, 6
        if make_config is make_one_shot_config:
            config.model.target_interval = 2
        weights.append(run_training(config).model.state_dict())
    assert_same_weights(*weights, rtol=1e-4, atol=1e-5)
    assert graphs, 'Recompilation continued in the second half of the run.'
    assert max(graphs) < len(calls) / 2, 'Recompilation continued in the second half of the run.'
