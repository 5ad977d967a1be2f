"""One member's training, in plain JAX. A back end runs it for many."""
