"""State dicts: what they hold, and how they are checked, loaded and exported."""
