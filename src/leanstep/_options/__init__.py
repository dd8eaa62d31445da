"""The options that all optimizers share."""
