from types import SimpleNamespace

from moetune._base import kubernetes
from moetune._base.progress import Progress
from moetune._cli import task_reporter
from moetune._records.task import PlanWork, Task


def test_a_checkpoint_is_sent_until_it_is_stored_and_no_more(monkeypatch):
    stored, sent, failures = {}, [], []

    def request(verb, path, body, **options):
        sent.append(body["data"].get("checkpoint"))
        if failures:
            raise failures.pop()
        stored.update(body["data"])
        return SimpleNamespace(to_dict=lambda: {"data": stored})

    monkeypatch.setenv("KUBECONFIG", "unused")
    monkeypatch.setattr(kubernetes, "connect", lambda: SimpleNamespace(request=request))
    clock = iter(range(0, 10_000, 100))
    monkeypatch.setattr(task_reporter, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    reporter = task_reporter.Reporter(Task(namespace="a", report="b", work=PlanWork(model="c")))
    for checkpoint, fails in [("1", False), ("1", False), ("2", True), ("2", False), ("2", False)]:
        failures += [ConnectionError()] * fails
        reporter.write(checkpoint)
        reporter.progress(Progress(percent=1, text=""))
    assert sent == ["1", None, "2", "2", None]
