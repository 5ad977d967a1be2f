"""One network, in plain JAX: its parameters, activations, objectives, backward pass and Jacobian."""
