"""Runs benchmarks on Ray. This is the tuner's side of the boundary to the engine's process.

No Ray worker imports the engine. Each actor drives a child process that does, under the engine's
own Python and packages. So the tuner's packages and the image's never meet, and a config that
hangs or breaks its CUDA context takes only that child with it.
"""
