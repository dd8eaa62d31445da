"""From rules and formats to the stages of a step."""
