"""Architectures as LightningModules, with their optimisers and schedules."""
