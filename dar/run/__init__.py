"""Generating with any model: opening it, the resumable loop, and several processes."""
