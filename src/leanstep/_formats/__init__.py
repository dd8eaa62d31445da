"""Storage formats of weights and moments: their buffers, and how to decode and encode them."""
