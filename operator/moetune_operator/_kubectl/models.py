"""Reads servers' models on the user's own machine, for the assessment that a policy would make."""

import logging
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from moetune._base.errors import DenseModelError, MoetuneError, NothingToTuneError
from moetune._base.files import parse_json
from moetune._planning.plan import estimate_server
from moetune._planning.source import QUANT_CONFIG, Description, check_hub, from_hub
from moetune_operator._jobs.tune.target import check_known
from moetune_operator._kubectl.survey import Row
from moetune_operator._policies.assessment import Assessment, assess, why_skipped
from moetune_operator._resource.model import Model

_THREADS = 16
_ON_A_CLAIM = "Its model is on a claim, which only a policy's pod can read."


def add_verdicts(rows: Sequence[Row]) -> None:
    """Give each row its assessment and its verdict. It must have its `gpu_types`."""
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)  # It would log each retry.
    # The pod's own endpoint is left out, since the user's token would be sent there.
    models = (row.container.model for row in rows if not why_skipped(row.container.server))
    names = list({(each.name, each.revision) for each in models if each and each.name})
    with ThreadPoolExecutor(_THREADS) as pool:
        hub: Future[Any] = pool.submit(check_hub if names else list)
        on_hub = {each: hub if hub.exception() else pool.submit(from_hub, *each) for each in names}
    for row in rows:
        try:
            found, unsure = _assess(row, on_hub)
        except (DenseModelError, NothingToTuneError) as error:
            found, unsure = Assessment(False, str(error)), ()
        except MoetuneError as error:
            found, unsure = Assessment(None, row.get("advice") or str(error)), ()
        row.update(vars(found), unsure=unsure, verdict=_verdict(row, found, unsure))


def _assess(
    row: Row, on_hub: Mapping[tuple[str, str | None], Future[Description]]
) -> tuple[Assessment, tuple[str, ...]]:
    """Return the assessment, and sentences that say where it may be wrong."""
    server, args, source = row.container.server, row.container.server.args, row.container.model
    if args is None:
        raise MoetuneError("It does not show which engine it runs.")
    if why := why_skipped(server):
        return Assessment(False, why), ()
    check_known(row.container, has_layout=args.parallelism() is not None, has_job=False)
    assert source is not None
    model = on_hub[source.name, source.revision].result() if source.name else _stored(row, source)
    shapes, doubts, family = estimate_server(model, str(source), args, lora=server.has_lora)
    return assess(server, shapes, row["gpu_types"], family), doubts


def _stored(row: Row, model: Model) -> Description:
    if (source := model.config_map_ref) is None:
        raise MoetuneError(_ON_A_CLAIM)
    data = (row.config_maps and row.config_maps(source.name)) or {}
    if source.key not in data:
        raise MoetuneError(f"{source.key} cannot be read from the ConfigMap {source.name}.")
    keys = filter(data.__contains__, (source.key, QUANT_CONFIG))
    return Description(*(parse_json(data[k].encode(errors="replace"), k) for k in keys))


def _verdict(row: Row, found: Assessment, unsure: Sequence[str]) -> str:
    if not found.tunable:
        return f"{'Unknown' if found.tunable is None else 'No gain'}: {found.reason}"
    if not found.helps:
        what = "is not one that moetune knows" if row["gpu_types"] else "is not named"
        return f"Unknown: Its GPU type {what}. Give --device-name."
    *first, last = found.helps
    means = f"{', '.join(first)} and {last}" if first else last
    return " Unsure: ".join([f"Could gain from {means}.", *unsure])
