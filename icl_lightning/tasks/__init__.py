"""Tasks: seeded streams of prompts, as LightningDataModules."""
