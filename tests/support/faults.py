"""Episodes with one fault of each kind that `problems` finds."""

import numpy as np

# By episode: the step, the kind, the field and, unless it has random numbers, the text.
PLANTED = {
    "nan": (7, "nan", "state", "state has NaN or infinity"),
    "infinite": (0, "nan", "action", "action has NaN or infinity"),
    "black": (12, "black", "image", "image is black"),
    "frozen": (10, "frozen", "image", "image froze for 25 frames"),
    "stuck": (1, "constant", "action", "action never changes"),
    "still": (0, "constant", "state", "state never changes"),
    "spike": (20, "outlier", "state", None),
    "jackpot": (30, "outlier", "reward", None),
    "short": (2, "length", None, "it has 2 steps, where 39 is usual"),
    "long": (399, "length", None, "it has 399 steps, where 39 is usual"),
}


def sound(seed, rows):
    random = np.random.default_rng(seed)
    return {
        "image": random.integers(0, 256, (rows, 16, 16, 3), np.uint8),
        "state": random.normal(size=(rows, 5)).astype(np.float32),
        "action": random.uniform(-1, 1, (rows, 2)).astype(np.float32),
        "reward": random.random(rows, np.float32),
    }


def plant(data):
    """Twelve sound episodes, and then those of PLANTED."""
    ids = [f"sound-{number}" for number in range(12)] + list(PLANTED)
    made = {id: sound(seed, {"short": 3, "long": 400}.get(id, 40)) for seed, id in enumerate(ids)}
    made["nan"]["state"][7, 3] = np.nan
    made["infinite"]["action"][0, 1] = -np.inf
    made["black"]["image"][12:] = 1
    made["frozen"]["image"][10:35] = made["frozen"]["image"][10]
    made["stuck"]["action"][1:] = 0.5
    made["still"]["state"][:] = made["still"]["state"][0]
    made["spike"]["state"][20, 4] = -500
    made["jackpot"]["reward"][30] = 1e6
    for id, rows in made.items():
        data.add_episode(rows, id=id)
