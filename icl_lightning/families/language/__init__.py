"""Language models from Hugging Face on our tasks, and under our analyses. Only loading one imports `transformers`."""
