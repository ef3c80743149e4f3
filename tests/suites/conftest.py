from tests.bench import bench, judge

__all__ = ["bench", "judge"]
