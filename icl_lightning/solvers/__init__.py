"""Reference algorithms, scored beside the models on the same prompts."""
