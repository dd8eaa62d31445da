"""Parameters that lie on several ranks, and what those ranks tell each other."""
