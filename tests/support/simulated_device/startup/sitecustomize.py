"""Python runs this as it starts, if the folder is on its path."""

from support import simulated_device

simulated_device.install()
