"""Other libraries: their checkpoints, and their ways of building an optimizer."""
