"""Puts leanstep's optimizer in place of that of a script that was not edited.

``leanstep run``, ``leanstep compare``, `replace_optimizers` and `configure_trainer` all build it
through `replacer.Replacer`.
"""
