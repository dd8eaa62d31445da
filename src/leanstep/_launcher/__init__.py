"""``leanstep run``, which replaces the optimizer of a script that was not edited."""
