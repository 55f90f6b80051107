"""Estimates the sizes of a server's steps from its /metrics page.

vLLM has no histogram of them. A sample of `vllm:iteration_tokens_total` is what one API server got
from one step of one rank: the tokens that its requests emitted, and the whole prompt of each
request that gave its first token. So the largest samples are taken for prompts, and are cut into
chunks again. The others are scaled up by the API servers that share a step and by rejected drafts.
"""

import math
import re
from bisect import bisect_left
from collections import Counter

from moetune._records.options import MAX_TOKENS
from moetune._records.traffic import LARGEST_DECODE, MAX_BUCKETS

METRIC = "vllm:iteration_tokens_total"
_DEFAULT_LIMIT = 8192  # vLLM's --max-num-batched-tokens on an H100
_SAMPLE = re.compile(r"^vllm:(\w{1,60})\{(.*)\}[ \t]+(\S+)", re.MULTILINE)
_LABEL = re.compile(r'(?:^|,)(le|engine)="([^"]{1,32})"')
# Half an octave apart, with each power of two in the middle of a bucket.
_BOUNDS = sorted({min(int(2 ** (n / 2 + 0.25)), MAX_TOKENS) for n in range(42)})
_Buckets = list[tuple[int, int, float]]  # the least and most tokens of each, and its samples
_Steps = list[tuple[float, float]]  # sizes, each with a count


def steps_in(
    page: str, *, ranks: int = 1, token_limit: int | None = None, api_servers: int | None = None
) -> dict[int, float]:
    """Return how many steps of a rank had at most each number of tokens, and more than the last.

    With several data-parallel `ranks`, a step's tokens are the mean over them. By default there is
    an API server for each engine on the page. A ValueError says why a page is of no use.
    """
    totals, buckets, engines = _read(page)
    if not (samples := sum(n for *_, n in buckets)):
        return {}
    tokens, emitted = totals["iteration_tokens_total_sum"], totals["generation_tokens_total"]
    requests = totals["time_to_first_token_seconds_count"] or samples
    plain, prompted = _split(buckets, requests, 2 * emitted / samples or LARGEST_DECODE)
    with_prompt = sum(n for *_, n in prompted)
    beside_prompts = emitted / samples * with_prompt

    # In a step, a request runs one token and its draft, and emits one and those that are accepted.
    accepted = totals["spec_decode_num_accepted_tokens_total"] / max(emitted, 1)
    drafted = totals["spec_decode_num_draft_tokens_total"] / max(emitted, 1)
    servers, decode = api_servers or engines, _Steps()
    for size, n in _evened(
        _sized(plain, emitted - beside_prompts if prompted else tokens), servers
    ):
        parts = _busy(servers, size * (1 - accepted))
        decode.append((parts * size * max(1 - accepted + drafted, 1), n / parts))
    alone = sum(n for _, n in decode)
    usual = sum(size * n for size, n in decode) / alone if emitted and alone else 0
    steps = alone * samples / max(samples - with_prompt, 1)

    room, chunks = max((token_limit or _DEFAULT_LIMIT) - usual, usual, 1), _Steps()
    for size, n in _sized(prompted, tokens - emitted + beside_prompts if emitted else 0):
        whole, rest = divmod(max(size - emitted / samples, 1), room)
        chunks += [(room, whole * n), (rest, n if rest else 0)]
    # The ranks step together, so a chunk on one of them makes the step of all larger.
    chance = min(sum(n for _, n in chunks) / max(steps, 1), 1) if alone else 1
    without = (1 - chance) ** ranks
    share = chance / (1 - without) if without < 1 else 1
    mixed = [(usual + size * share, n / share) for size, n in chunks]
    return _in_buckets(mixed + [(size, n * steps / alone * without) for size, n in decode])


def _read(page: str) -> tuple[Counter[str], _Buckets, int]:
    """Return each metric's total, the histogram's buckets, and the number of engines."""
    totals, below, engines = Counter[str](), Counter[int](), set[str]()
    for name, text, value in _SAMPLE.findall(page):
        labels = dict(_LABEL.findall(text)) if f"vllm:{name}" == f"{METRIC}_bucket" else None
        try:
            number, limit = float(value), 1.0 if labels is None else float(labels.get("le", ""))
        except ValueError:
            number = limit = math.nan
        is_count = limit >= 0 and 0 <= number < 2**63
        if labels is None:
            totals[name] += int(number) if is_count else 0
        elif not is_count:
            raise ValueError(f"its {METRIC} has a bucket that is no number")
        elif limit >= 1 and (limit < MAX_TOKENS or math.isinf(limit)):
            below[int(min(limit, MAX_TOKENS))] += int(number)
            engines.add(labels.get("engine", ""))
        if len(below) > MAX_BUCKETS:
            raise ValueError(f"its {METRIC} has over {MAX_BUCKETS} buckets")
    if not below:
        raise ValueError(f"it has no {METRIC}")
    pairs = zip([0, *sorted(below)], sorted(below), strict=False)
    counts = ((low + 1, min(high, 8 * low + 8), below[high] - below[low]) for low, high in pairs)
    return totals, [each for each in counts if each[2] > 0], len(engines)


def _split(buckets: _Buckets, requests: float, usual: float) -> tuple[_Buckets, _Buckets]:
    """Take the largest samples for those with a prompt, if they are above the `usual` size."""
    plain, prompted = list(buckets), _Buckets()
    while plain and requests > 0 and plain[-1][1] > usual:
        low, high, count = plain.pop()
        prompted.append((low, high, min(count, requests)))
        plain += [(low, high, count - requests)] if count > requests else []
        requests -= count
    return plain, prompted


def _sized(buckets: _Buckets, total: float) -> _Steps:
    """Give each bucket's samples one size, so that they add up to the total if they can."""
    least, most = (sum(each[end] * each[2] for each in buckets) for end in (0, 1))
    where = min(max((total - least) / max(most - least, 1), 0), 1) if total > 0 else 0.5
    return [(low + where * (high - low), count) for low, high, count in buckets]


def _evened(samples: _Steps, api_servers: int) -> _Steps:
    """Take away the spread that comes only from requests going to API servers at random."""
    count = sum(n for _, n in samples) or 1
    mean = sum(size * n for size, n in samples) / count
    variance = sum((size - mean) ** 2 * n for size, n in samples) / count
    kept = max(1 - (mean - 1) * (1 - 1 / api_servers) / (variance or 1), 0)
    return [(mean + (size - mean) * kept, n) for size, n in samples]


def _busy(api_servers: int, requests: float) -> float:
    """Return how many API servers have a request in a step, if each that has any has so many."""
    busy = 1.0
    for _ in range(300):
        busy = api_servers * (1 - (1 - 1 / api_servers) ** (busy * max(requests, 1)))
    return busy


def _in_buckets(steps: _Steps) -> dict[int, float]:
    found: dict[int, float] = {}
    for size, count in (each for each in steps if each[1] > 0):
        at = min(bisect_left(_BOUNDS, round(size)), len(_BOUNDS) - 1)
        found.setdefault(_BOUNDS[max(at - 1, 0)], 0)  # Its bound is where this bucket starts.
        found[_BOUNDS[at]] = found.get(_BOUNDS[at], 0) + count
    return dict(sorted(found.items()))
