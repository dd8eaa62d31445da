"""QAdam: its rule, its wire formats, its exchange between ranks and its class."""
