"""A parameter's state tensors: making them, recognizing their format and converting them."""
