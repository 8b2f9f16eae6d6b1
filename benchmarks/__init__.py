"""Measurements that are too slow or too noisy for the tests. Run them from the repository root."""

import sys
from pathlib import Path

# The tests' helpers are imported as `support`, since an installed package called `tests` would
# hide that folder. One comes with Crafter.
sys.path.append(str(Path(__file__).parents[1] / "tests"))
