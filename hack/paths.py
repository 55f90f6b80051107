"""Where the project and its downloaded programs are."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CHART = ROOT / "charts" / "moetune"
RECORDINGS = ROOT / "recordings"

TOOLS = ROOT / ".tools"
CLUSTER = TOOLS / "cluster"
VLLM = TOOLS / "vllm"
# Each of these goes before the newest vLLM on the path.
OLD_VLLMS = {version: TOOLS / f"vllm-{version}" for version in ("0.26", "0.35")}
SGLANG = TOOLS / "sglang"
PROMETHEUS, PROMTOOL = TOOLS / "prometheus", TOOLS / "promtool"
WHEELS = TOOLS / "wheels"
SANDBOX = TOOLS / "sandbox"


def prepared(path: Path) -> Path:
    if not path.exists():
        raise FileNotFoundError(f"{path} is missing. Run `make prepare` first.")
    return path
