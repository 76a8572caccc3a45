"""Where the benchmarks find their data, their trained models and their peers."""

from pathlib import Path

from absl import flags

ROOT = Path(__file__).resolve().parents[1]

DATA = flags.DEFINE_string("data", str(ROOT.parent / "shared" / "data"), "The folder with the data sets.")
MODELS = flags.DEFINE_string("models", str(ROOT / "runs" / "accuracy"), "Where `make accuracy` keeps its runs.")
PEER_PYTHON = flags.DEFINE_string("peer_python", str(ROOT / ".venv-peers" / "bin" / "python"), "The peers' Python.")
