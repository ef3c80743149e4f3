"""Run from the repository root, as `python -m benchmarks.kernel`. docs/performance.md explains each one."""
