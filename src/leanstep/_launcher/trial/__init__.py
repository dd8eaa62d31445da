"""Tries another library's optimizer against leanstep's, on small scratch tensors.

`scratch` builds the original without the script's tensors, and `recording` steps it. `candidates`
proposes options of leanstep's, `replay` measures how near they come, and `matching` chooses.
"""
