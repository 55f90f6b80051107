"""Writes the config of one tensor-parallel rank of a model, as a model of its own.

    python -m benchmarks.one_rank MODEL --tp 8 --out FOLDER

`moetune verify FOLDER` then times that rank's whole step on one GPU, without communication.
"""

import argparse
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from moetune._planning.source import CONFIG, describe

_DIVIDED = ("num_attention_heads", "num_key_value_heads", "moe_intermediate_size", "vocab_size")


def one_rank(config: Mapping[str, Any], ranks: int) -> dict[str, Any]:
    """Divide the heads, the experts' width and the vocabulary among the ranks."""
    head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    # Ranks beyond the number of key-value heads each hold a copy of one.
    divided = {key: max(1, config[key] // ranks) for key in _DIVIDED}
    return {**config, **divided, "head_dim": head_dim, "bos_token_id": 0, "eos_token_id": 0}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--tp", type=int, required=True)
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    config = describe(args.model).config
    if missing := [key for key in _DIVIDED if key not in config]:
        parser.error(f"the model's config has no {missing[0]}")
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / CONFIG).write_text(json.dumps(one_rank(config, args.tp), indent=2))


if __name__ == "__main__":
    main()
