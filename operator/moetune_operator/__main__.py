"""The commands `moetune-operator` and `kubectl moetune`."""

import argparse
import json
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from io import TextIOWrapper

from moetune._base.errors import errors_as_messages

# Imported on use, so that each part loads only what it needs.
_PARTS = {
    "controller": "moetune_operator._controller.handlers",
    "webhook": "moetune_operator._injection.webhook",
    "patch": "moetune_operator._injection.patch_command",
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="moetune-operator")
    parts = parser.add_subparsers(dest="part", required=True)
    parts.add_parser("controller", help="tune the cluster's MoeTuningJobs")
    parts.add_parser("webhook", help="mount their files into labelled pods")
    patch = parts.add_parser(
        "patch", help="print the webhook's change, for kubectl patch --type=json"
    )
    patch.add_argument("workload", help="such as deployment/qwen3")
    patch.add_argument("--job", help="default: the one in its pods' label")
    patch.add_argument("-n", "--namespace", help="default: the current context's")
    args = parser.parse_args()
    # Without POD_ID, kopf looks up its user, and crashes under a UID that has no passwd entry.
    os.environ.setdefault("POD_ID", socket.gethostname())
    with _errors_as_messages("moetune-operator"):
        part = import_module(_PARTS[args.part])
        if args.part == "patch":
            print(json.dumps(part.patch_for(args.workload, args.job, args.namespace), indent=1))
        else:
            import_module("moetune_operator._runtime.kopf_setup").run(part.register)


def kubectl_plugin() -> None:
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A manifest's names need not fit the locale.
    with _errors_as_messages("kubectl moetune"):
        import_module("moetune_operator._kubectl.commands").app(prog_name="kubectl moetune")


@contextmanager
def _errors_as_messages(program: str) -> Iterator[None]:
    try:
        with errors_as_messages(program):
            yield
    except ModuleNotFoundError as error:
        sys.exit(f"{program} needs {error.name}: install moetune with the extra 'operator'.")


if __name__ == "__main__":
    main()
