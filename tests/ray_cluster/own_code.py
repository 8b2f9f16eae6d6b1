"""A user's program: one shard on a private Ray, written to by a task. It ends with its stdin."""

import json
import os
import sys

import ray

from replaysvc.ray import start_shards


@ray.remote
def act(client):
    client.dataset("own").add_episode({"x": [1, 2, 3]}, id="from-a-task")
    return os.environ["HOME"]


with start_shards(sys.argv[1], 1) as shards:
    home = ray.get(act.remote(shards.connect()))
    facts = {
        "address": ray.get_runtime_context().gcs_address,
        "ray_token": os.environ["RAY_AUTH_TOKEN"],
        "url": shards.urls[0],
        "token": shards.token,
        "home": home,
    }
    print("Facts", json.dumps(facts), flush=True)
    sys.stdin.read()
