"""The base class of all optimizers, and the ways to build one."""
