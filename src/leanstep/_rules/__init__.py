"""Update rules: arithmetic on decoded values, with no dtype, device or pointer."""
