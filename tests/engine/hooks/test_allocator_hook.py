import platform
import resource

import pytest
import torch
from mmengine.hooks import Hook
from mmengine.runner import Runner
from support import make_one_shot_config


def count_reallocation_page_faults():
    """Return the page faults of allocating 512 MB of tensors after the same amount has been freed."""
    counts = []
    for _ in range(6):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        [torch.ones(4 << 20) for _ in range(32)]
        counts.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
    return sorted(counts)[2]


@pytest.mark.skipif(platform.libc_ver()[0] != 'glibc' or torch.cuda.is_available(), reason='for glibc and the CPU')
def test_hook_caches_freed_memory_during_training(data, source, tmp_path):
    fault_counts = []

    class PageFaultRecorder(Hook):
        def after_train_iter(self, *args, **kwargs):
            fault_counts.append(count_reallocation_page_faults())

    runner = Runner.from_cfg(make_one_shot_config(data, tmp_path, source, max_iters=1))
    runner.register_hook(PageFaultRecorder())
    runner.train()
    assert (
        fault_counts[0] < 32 * 4096 / 2
    )  # Without the hook every page faults. With it, the heap may still grow a little.
