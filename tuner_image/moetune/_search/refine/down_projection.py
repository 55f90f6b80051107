"""Looks for a config of the down projection's own, to go with each token count's leader.

Its tile is as high as the leader's, which leaves so few choices that a short walk will do.
"""

from moetune._kernel.setup import DownFile
from moetune._search.refine.neighbours import neighbours
from moetune._search.timings import Findings, Trial

STEPS = 3
_CLOSE = 1.04  # Further behind the leader than this, no neighbour catches up.
AXES: dict[str, tuple[int, ...]] = {
    "BLOCK_SIZE_N": (32, 64, 128, 256),
    "GROUP_SIZE_M": (1, 64),
    "num_warps": (4, 8),
    "num_stages": (2, 3, 4, 5),
}


def down_trials(findings: Findings, file: DownFile) -> list[Trial]:
    """The next step. Some of it may be timed already."""
    trials = []
    for tokens in file.tokens:
        ranking, times = findings.ranking(tokens), findings.times[tokens]
        if not ranking:
            continue
        main = ranking[0].with_down(None)
        # The engine gives the down projection the main config's height in any case.
        theirs = file.baseline.at(tokens)
        theirs = theirs if theirs == file.off else theirs._replace(block_m=main.block_m)
        own = main._replace(extra=file.switch_on)
        downs = [file.off, own, own._replace(block_n=128, group_m=64, warps=4, stages=3)]
        close = (c for c in ranking if times[c] <= times[ranking[0]] * _CLOSE)
        for config in close:
            best = config.down_config or theirs
            if config.with_down(None) == main and best != file.off:
                downs += neighbours(best, AXES)
                break
        trials += [(main.with_down(down), tokens) for down in downs if down != theirs]
    return trials
