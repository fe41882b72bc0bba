"""The Python that each job runs in. A peer gets one of its own, with the same torch as kleash's."""

import subprocess
import sys
import venv
from importlib.metadata import version
from pathlib import Path

from benchmarks.job import Job
from benchmarks.places import HOME

_PACKAGES = {
    "trl-ppo": ["trl==1.12.0", "transformers==5.17.0", "peft"],  # The last TRL that has PPO.
    "trl-newest": ["trl", "peft"],
}


def python_for(job: Job) -> Path:
    if job.side == "kleash":
        return Path(sys.executable)
    name = "trl-ppo" if job.task == "ppo" else "trl-newest"
    folder = HOME / name
    python, installed = folder / "bin" / "python", folder / ".installed"
    packages = [f"torch=={version('torch').partition('+')[0]}", *_PACKAGES[name]]
    if not installed.exists() or installed.read_text(encoding="utf-8").split() != packages:
        print(f"Installing {' '.join(packages)} in {folder}", file=sys.stderr)
        venv.create(folder, with_pip=True, symlinks=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True)
        installed.write_text(" ".join(packages), encoding="utf-8")
    return python
