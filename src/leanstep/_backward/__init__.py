"""What happens during the backward pass: offloading gradients, and stepping."""
