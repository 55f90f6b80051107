"""An API server in memory, with the methods of the operator's client."""

import json
from itertools import count

from moetune_operator._resource.status import timestamp


def copy(body):
    return json.loads(json.dumps(body))


def merge(body, patch):
    if not isinstance(patch, dict):
        return patch
    whole = (body or {}) | {key: merge((body or {}).get(key), each) for key, each in patch.items()}
    whole["annotations"] = whole.get("annotations") or None
    return {key: value for key, value in whole.items() if value is not None}


class Api:
    def __init__(self, clock, admit):
        self._clock, self._admit, self._numbers = clock, admit, count(1)
        self.objects, self.writes = {}, 0  # The objects are by kind and name.

    def all(self, kind):
        """The stored objects themselves, the oldest first."""
        return [body for key, body in self.objects.items() if key[0] == kind]

    def get(self, kind, namespace, name):
        return copy(self.objects.get((kind, name)))

    def select(self, kind, namespace, labels, fields="", *, cached=""):
        key, _, value = labels.partition("=")
        return [each for each in self.all(kind) if each["metadata"]["labels"].get(key) == value]

    def scan(self, kind, namespace, label=""):
        return [each for each in self.all(kind) if label in ("", *each["metadata"]["labels"])]

    def create(self, body, dry_run=""):
        body, number = copy(body), next(self._numbers)
        metadata = body["metadata"]
        metadata |= {"uid": f"{number:08}", "creationTimestamp": timestamp(self._clock())}
        given = {"name": f"{metadata.get('generateName')}{number}", "namespace": "ml", "labels": {}}
        body["metadata"] = given | metadata | {"generation": 1}
        if (body["kind"], body["metadata"]["name"]) in self.objects:
            return None
        if body["kind"] == "Pod":
            self._admit(body)
        return body if dry_run else self._store(body)

    def replace(self, body):
        old = self.objects[body["kind"], body["metadata"]["name"]]
        assert not old.get("immutable") or old["data"] == body["data"]
        generation = old["metadata"]["generation"] + (old.get("spec") != body.get("spec"))
        return self._store(copy(merge(body, {"metadata": {"generation": generation}})))

    def patch(self, kind, namespace, name, patch):
        return self.replace(merge(self.objects[kind, name], patch))

    def write_status(self, body, status):
        return self.replace(body | {"status": status})

    def delete(self, kind, namespace, name, uid=""):
        if (body := self.objects.get((kind, name))) and uid in ("", body["metadata"]["uid"]):
            del self.objects[kind, name]
            self.writes += 1

    def evict(self, namespace, name, uid, *, dry_run):
        if not dry_run:
            self.delete("Pod", namespace, name, uid)

    def collect_garbage(self):
        uids = {body["metadata"]["uid"] for body in self.objects.values()}
        for (kind, name), body in list(self.objects.items()):
            owners = {each["uid"] for each in body["metadata"].get("ownerReferences", ())}
            if owners and not owners & uids:
                self.delete(kind, "", name)

    def _store(self, body):
        self.writes += 1
        body["metadata"]["resourceVersion"] = str(self.writes)
        self.objects[body["kind"], body["metadata"]["name"]] = body
        return copy(body)
