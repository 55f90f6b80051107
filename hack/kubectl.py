"""Talks to a cluster as a user does: with kubectl and Helm."""

import json
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

Manifest = dict[str, Any]


class CommandError(Exception):
    pass


class Kubectl:
    def __init__(self, env: Mapping[str, str], prefix: Sequence[str | Path] = ()) -> None:
        self.env, self._prefix = env, prefix

    def run(self, *command: str | Path, stdin: str = "") -> subprocess.CompletedProcess[str]:
        done = subprocess.run(
            [*self._prefix, *command], env=self.env, input=stdin, capture_output=True, text=True
        )
        if done.returncode:
            raise CommandError(done.stderr or done.stdout)
        return done

    def __call__(self, *args: str | Path) -> str:
        return self.run("kubectl", *args).stdout

    def get(self, *args: str) -> Manifest:
        return dict(json.loads(self("get", *args, "-o", "json")))

    def items(self, *args: str) -> list[Manifest]:
        return list(self.get(*args)["items"])

    def apply(self, manifest: Manifest, *args: str) -> subprocess.CompletedProcess[str]:
        return self.run("kubectl", "apply", "-f", "-", *args, stdin=json.dumps(manifest))

    def patch(self, *target: str, patch: Manifest) -> None:
        self("patch", *target, "--type=merge", "-p", json.dumps(patch))
