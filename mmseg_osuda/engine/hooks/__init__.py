"""The registered hooks."""

from . import (
    adaptation_hook,
    allocator_hook,
    average_norm_stats_hook,
    crop_budget_hook,
    divergence_hook,
    norm_stat_update_hook,
    progress_hook,
    source_blend_hook,
    strict_load_hook,
    visualization_hook,
)
