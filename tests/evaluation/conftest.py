from tests.bench import bench, judge
from tests.study import study

__all__ = ["bench", "judge", "study"]
