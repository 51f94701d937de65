"""Structured pruning: removing whole neurons, filters and attention heads."""
