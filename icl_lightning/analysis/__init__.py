"""Evaluation, metrics and figures."""
