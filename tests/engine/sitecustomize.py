"""Collects garbage rarely in this folder's scripts. That is a third of an engine's import."""

import atexit
import gc

gc.set_threshold(10**6)
atexit.register(gc.freeze)
