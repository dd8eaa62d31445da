"""``leanstep fit``: tells which options fit a model's training into a device's memory."""
