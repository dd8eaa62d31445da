"""What a step does around any rule: to the gradient before it, and to the weight after it."""
