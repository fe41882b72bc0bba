"""A live trainer's weights at the steps that `watch` may need again: its start, and the guard's finalists."""

from collections.abc import Collection, Mapping
from pathlib import Path

from safetensors.torch import load_file, save_file
from torch import Tensor

from kleash.runs.files import atomic
from kleash.world import rank0_only


class KeptWeights:
    """Only the trained parameters. They are on disk, so they take no memory, and outlast a resume."""

    def __init__(self, out: Path) -> None:
        self._folder = out / "kept"

    @property
    @rank0_only
    def steps(self) -> set[int]:
        return {int(path.stem.removeprefix("step-")) for path in self._folder.glob("step-*.safetensors")}

    @rank0_only
    def save(self, step: int, weights: Mapping[str, Tensor]) -> None:
        with atomic(self._path(step)) as partial:
            save_file({name: weight.contiguous() for name, weight in weights.items()}, partial)

    def load(self, step: int) -> dict[str, Tensor]:
        """On the host, mapped from their file."""
        return load_file(self._path(step))

    @rank0_only
    def keep_only(self, steps: Collection[int]) -> None:
        for step in self.steps - {*steps}:
            self._path(step).unlink()

    def _path(self, step: int) -> Path:
        return self._folder / f"step-{step:06d}.safetensors"
