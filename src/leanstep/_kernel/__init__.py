"""From rules and formats to launches: the traced passes, and the plan that runs them."""
