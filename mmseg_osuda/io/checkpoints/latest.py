"""Finds the checkpoint that a run resumes from."""

from pathlib import Path


def find_resume_checkpoint(work_dir: str | Path) -> str | None:
    """Return the checkpoint named in MMEngine's ``last_checkpoint`` file or, if that is truncated, the newest one."""
    pointer_file = Path(work_dir, 'last_checkpoint')
    recorded_path = pointer_file.read_text().strip() if pointer_file.exists() else ''
    if recorded_path:
        local_path, external_path = Path(work_dir, Path(recorded_path).name), Path(recorded_path)
        if local_path.is_file():
            return str(local_path)
        # CheckpointHook's out_dir may be external. A directory with a pointer file is the original of a copied run.
        if external_path.is_file() and not external_path.with_name(pointer_file.name).exists():
            return recorded_path
    checkpoints = [file for stem in ('iter', 'epoch') for file in Path(work_dir).glob(f'{stem}_*.pth')]
    return str(max(checkpoints, key=lambda file: file.stat().st_mtime_ns)) if checkpoints else None
