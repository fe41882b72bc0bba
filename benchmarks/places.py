"""Where the benchmark keeps what it makes. git ignores all of it."""

from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
HOME = ROOT / ".bench"
MODELS = HOME / "models"
LOGS = HOME / "logs"
RESULTS = HOME / "results.jsonl"
DATA = ROOT.parent / "shared" / "data"
