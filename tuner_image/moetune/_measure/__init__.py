"""Runs heats on Ray.

No Ray worker imports the engine. Each actor drives a child process that does, under the
engine's own Python and packages. So our packages and the image's never meet, and a candidate that
hangs or kills its CUDA context takes only that child with it.
"""
