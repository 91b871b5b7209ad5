"""The plain torch modules that models are made of."""
