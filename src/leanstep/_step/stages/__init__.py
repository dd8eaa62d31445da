"""The stages of a step that are more than one sweep over elements."""
