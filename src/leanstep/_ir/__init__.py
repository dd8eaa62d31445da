"""The language of rules and formats: values, operations, buffers and programs."""
