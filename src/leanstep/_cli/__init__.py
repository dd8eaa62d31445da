"""The ``leanstep`` command."""
