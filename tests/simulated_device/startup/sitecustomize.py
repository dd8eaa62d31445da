"""Python runs this as it starts, if the folder is on its path."""

import simulated_device

simulated_device.install()
