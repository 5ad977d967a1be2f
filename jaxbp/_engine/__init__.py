"""The private machinery behind `train`. docs/architecture.md follows one call through it."""
