"""The release, for the build, the package and the command."""

VERSION = "0.2.0"
