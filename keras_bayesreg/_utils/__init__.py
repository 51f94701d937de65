"""Helpers that depend on no model: validation, tensor operations, autodiff, seeds and file I/O."""
