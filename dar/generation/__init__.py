"""Generating with any model on any suite of cases: options, planning, the resumable loop and several processes."""
