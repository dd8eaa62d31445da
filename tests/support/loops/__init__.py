"""Random training loops, each run with torch's optimizer and with ours in every mode.

- `training` has the model and the skeleton of a loop.
- `fragments` has what a loop may do besides, and the refusals that each fragment explains.
- `modes` has the ways to run a loop.
- `checking` draws a loop from a seed, compares its runs, and shrinks a loop that fails.
- `__main__` runs loops for some minutes, or replays a seed.
"""
