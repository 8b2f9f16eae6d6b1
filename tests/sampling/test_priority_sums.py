"""The priority selector's sums against a recount, on more episodes than a store test can afford."""

import numpy as np
import pytest

from replaysvc.engine.state.catalog import Catalog
from replaysvc.storage.manifest import Counters
from replaysvc.storage.records import UpdateSteps
from replaysvc_core.info import StoredSettings
from replaysvc_core.sampling.pool import Pool
from replaysvc_core.sampling.selectors import Prioritised
from replaysvc_core.schema import Schema
from support.catalogs import append


@pytest.mark.parametrize("window", [None, 70])
def test_through_growth_trimming_erasure_and_missed_updates(window):
    random = np.random.default_rng(0)
    catalog = Catalog(StoredSettings(max_steps=20_000), Schema(), Counters())
    table, pool = catalog.table, Pool(catalog.table, window, None)
    catalog.priorities.column()
    selector = Prioritised(pool, catalog.priorities, 0.7, None)
    for turn in range(150):
        for number in range(3):
            append(catalog, [f"endless-{number}"], random.integers(1, 150, 1), False)
        for number in range(random.integers(60)):
            append(
                catalog, [f"{turn}-{number}"], random.choice([1, 2, 5, 9, 130], 1, p=_SIZES), True
            )
        for _ in range(300 if turn % 50 == 49 else turn % 3):
            steps = random.choice(catalog.marks.held()[0], 200, replace=False)
            values = (random.random(200) < 0.7) * 10 ** random.uniform(-6, 6, 200)
            catalog.apply(UpdateSteps(steps, values.astype("f4"), {}, 0))
        pool.refresh()
        selector.refresh()
        steps, positions = catalog.marks.held()
        _, slots, rows = table.locate(steps)
        priorities = catalog.priorities.at(positions).astype(float)
        weights = priorities**0.7 * (rows <= table.stop[slots] - (window or 2))
        assert selector.total == pytest.approx(weights.sum(), rel=1e-12)
        if turn % 10 == 9:
            draws = np.concatenate([random.random((20_000, 5)), [[0] * 5, [1 - 2**-53] * 5]])
            drawn_slots = selector.episodes(draws)
            drawn_rows = selector.rows(drawn_slots, draws)
            drawn = steps.searchsorted(table.serial[drawn_slots] << 32 | drawn_rows)
            assert weights[drawn].all()
            # The Kolmogorov-Smirnov distance, at a significance of about 1e-5.
            found = np.bincount(drawn, minlength=len(steps)).cumsum() / len(drawn)
            assert abs(found - weights.cumsum() / weights.sum()).max() < 2.5 / len(drawn) ** 0.5
    assert table.layout > 1 and table.first[table.slots["endless-0"]] > 1000


_SIZES = [0.1, 0.3, 0.3, 0.27, 0.03]
