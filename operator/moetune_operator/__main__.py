"""The `moetune-operator` command."""

import argparse
import os
import socket
import sys
from importlib import import_module


def main() -> None:
    parser = argparse.ArgumentParser(prog="moetune-operator")
    parser.add_argument("part", choices=["controller", "webhook"])
    part = parser.parse_args().part
    # Without it, kopf looks its user up, and crashes under a UID that has no passwd entry.
    os.environ.setdefault("POD_ID", socket.gethostname())
    try:
        runner = import_module("moetune_operator._kopf")
    except ModuleNotFoundError as error:
        sys.exit(f"The operator needs {error.name}: install moetune with the extra 'operator'.")
    runner.run(import_module(f"moetune_operator._{part}").register)


if __name__ == "__main__":
    main()
