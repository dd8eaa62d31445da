"""The public classes: their options, validation and documentation."""
