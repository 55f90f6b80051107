"""A server for which a flag, files and the plugin can be proven."""

from moetune_operator._injection.inject import annotated_files
from moetune_operator._resource.names import BACKEND_KEY, is_plugin_key
from tests.samples import FAST, against, verified, with_plugin
from tests.simulation.cluster import Cluster

SERVER = {"command": ["vllm", "serve", "acme/moe"]}
ALL = {"files", "flag", "plugin"}
EVERYTHING = {"model": None, "engine": None, "apply": {"backend": True, "kernels": True}}


def proven(winner=FAST, **proof):
    """A result in which the flag wins with the files, and by more with the plugin too."""
    tuned = verified(with_plugin(against(2, 2, winner=winner), "triton"), "triton", **proof)
    return verified(tuned, "triton", plugin=True, site_packages="/lib/site-packages", **proof)


def serving(container=(), gpus=8, **workload):
    cluster = Cluster(gpus, allow_kernels=True)
    cluster.tune = lambda work: proven(cluster.winner)
    cluster.deploy(container=SERVER | dict(container), **workload)
    return cluster


def kind_of(part):
    key = part.partition("=")[0]
    return "flag" if key == BACKEND_KEY else "plugin" if is_plugin_key(key) else "files"


def given(pod):
    return set(map(kind_of, annotated_files(pod)))
