"""Inspecting, cloning and running a Keras model without modifying it."""
