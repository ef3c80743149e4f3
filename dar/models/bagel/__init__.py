"""BAGEL (ByteDance-Seed/BAGEL-7B-MoT), from the official checkpoint's files."""
