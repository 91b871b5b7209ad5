"""The recipes that ship with the package, one folder per family."""
