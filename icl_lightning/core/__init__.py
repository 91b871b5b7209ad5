"""What every family builds on: the contracts, the base classes, and evaluation."""
