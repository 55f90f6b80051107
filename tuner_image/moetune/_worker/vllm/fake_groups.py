"""Makes this process the first of many ranks, in groups that never communicate."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch.testing._internal.distributed.fake_pg import FakeStore
from vllm.distributed import parallel_state


@contextmanager
def fake_groups(ranks: int, *, communicators: bool) -> Iterator[None]:
    """Set up the world's group. With `communicators`, later groups get the platform's own."""
    distributed = torch.distributed
    new_group, coordinate = distributed.new_group, parallel_state.GroupCoordinator.__init__

    def fake_group(ranks: Any, **ignored: Any) -> Any:
        return new_group(ranks, backend="fake")

    def alone(group: Any, group_ranks: Any, local_rank: int, *_: Any, **options: Any) -> None:
        kept = {name: options[name] for name in options.keys() & {"group_name", "use_all2all"}}
        wanted = communicators and options.get("use_device_communicator", False)
        coordinate(group, group_ranks, local_rank, "fake", wanted, False, **kept)

    with ExitStack() as stack:
        distributed.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
        stack.callback(parallel_state.destroy_distributed_environment)
        stack.callback(parallel_state.destroy_model_parallel)
        stack.enter_context(patch.object(distributed, "new_group", fake_group))
        stack.enter_context(patch.object(parallel_state.GroupCoordinator, "__init__", alone))
        parallel_state._WORLD = parallel_state.init_world_group(list(range(ranks)), 0, "fake")
        parallel_state._NODE_COUNT = 1
        yield
