"""Finds the variables and files that a container gets from its spec and from ConfigMaps."""

import posixpath
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from moetune._planning.command_line import unknown
from moetune_operator._resource.names import Manifest
from moetune_operator._servers.shell_state import Budget

# Gives the data of a ConfigMap in the pod's namespace, or None if it cannot be read.
ConfigMaps = Callable[[str], Mapping[str, str] | None]
_KUBELET_VARIABLE = re.compile(r"\$\$|\$\(([-\w.]{1,253})\)")


@dataclass(frozen=True)
class Surroundings:
    """What a pod gives its containers."""

    volumes: Mapping[str, Manifest] = field(default_factory=dict)
    config_maps: ConfigMaps = lambda name: None

    def environment(self, container: Manifest, budget: Budget) -> tuple[dict[str, str], set[str]]:
        """Return a container's variables, and the kinds of `envFrom` that may hold others."""
        env: dict[str, str] = {}
        unread = set[str]()
        for source in container.get("envFrom") or ():
            if "secretRef" in source:
                unread.add("Secret")
            elif (data := self.config_maps(source.get("configMapRef", {}).get("name", ""))) is None:
                env, unread = {}, unread | {"ConfigMap"}
            else:
                budget.spend(len(data))
                env |= {source.get("prefix", "") + key: value for key, value in data.items()}
        for each in container.get("env") or ():
            name, source = each["name"], each.get("valueFrom")
            if source:
                key = source.get("configMapKeyRef")
                data = key and self.config_maps(key.get("name", ""))
                env[name] = data.get(key["key"], unknown(name)) if data else unknown(name)
            else:
                env[name] = expand(each.get("value") or "", env, budget, is_open=bool(unread))
        return env, unread

    def file(self, container: Manifest, budget: Budget, path: str) -> str | None:
        """Return the text that a ConfigMap puts at an absolute path."""
        mounts = {m["mountPath"].rstrip("/"): m for m in container.get("volumeMounts") or ()}
        budget.spend(len(mounts) // 4)
        root = max((m for m in mounts if f"{path}/".startswith(f"{m}/")), key=len, default=None)
        if root is None or mounts[root].get("subPathExpr"):
            return None
        inside = posixpath.normpath(f"./{mounts[root].get('subPath', '')}/{path[len(root) :]}")
        volume = self.volumes.get(mounts[root]["name"], {})
        for source in reversed([volume, *volume.get("projected", {}).get("sources", ())]):
            reference = source.get("configMap") or {}
            keys = {each["path"]: each["key"] for each in reference.get("items") or ()}
            budget.spend(1 + len(keys) // 4)
            if reference and (not keys or inside in keys):
                data = self.config_maps(reference.get("name", ""))
                if data is None or keys.get(inside, inside) in data:
                    return (data and data[keys.get(inside, inside)]) or None
        return None


def expand(text: str, env: Mapping[str, str], budget: Budget, *, is_open: bool) -> str:
    """Replace each `$(NAME)` as the kubelet does. It leaves those that it has no value for."""

    def value(found: re.Match[str]) -> str:
        other = unknown(found[1] or "") if is_open else found[0]
        result = env.get(found[1], other) if found[1] else "$"
        budget.spend(characters=len(result))
        return result

    budget.spend()
    return _KUBELET_VARIABLE.sub(value, text)
