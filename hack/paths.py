"""Where the project and its downloaded programs are."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CHART = ROOT / "charts" / "moetune"
RECORDINGS = ROOT / "recordings"

TOOLS = ROOT / ".tools"
CLUSTER = TOOLS / "cluster"
VLLM = TOOLS / "vllm"
OLD_VLLM = TOOLS / "old-vllm"  # goes before the other on the path
SGLANG = TOOLS / "sglang"  # likewise
WHEELS = TOOLS / "wheels"
SANDBOX = TOOLS / "sandbox"


def prepared(path: Path) -> Path:
    if not path.exists():
        raise FileNotFoundError(f"{path} is missing. Run `make prepare` first.")
    return path
