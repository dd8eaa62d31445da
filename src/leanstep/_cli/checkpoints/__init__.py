"""The commands that work on saved files: ``inspect``, ``convert`` and ``export``."""
