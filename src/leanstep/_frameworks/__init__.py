"""All that must know another framework, in one file for each."""
