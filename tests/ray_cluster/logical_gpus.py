"""Starts two ranks on a private Ray's logical GPUs. Each rank prints what it was told."""

import os
import sys
import time
from pathlib import Path

if "RANK" in os.environ:
    print(os.environ["CUDA_VISIBLE_DEVICES"], os.environ["LOCAL_RANK"])
    sys.exit()

import ray
from ray.core.generated.autoscaler_pb2 import ClusterConfig

from replaysvc.ray._cluster import offers_gpus, session
from replaysvc.ray._training import Learners
from replaysvc.ray._worker import Worker

with session(None):
    if offers_gpus():
        other_job = Worker("other", {"CPU": 0, "GPU": 1})
        print("Taken", *other_job.gpus())
        ranks = Learners(Path(sys.argv[1]), 2, {"CPU": 0, "GPU": 1})
        ranks.place(None)
        ranks.start(["logical_gpus"], {})
        while not ranks.finished():
            time.sleep(0.1)
        ranks.stop()
    else:
        # What an autoscaler tells Ray of a group of GPU nodes that has none running.
        config = ClusterConfig(node_group_configs=[{"resources": {"GPU": 4}, "max_count": 2}])
        ray._private.worker.global_worker.gcs_client.report_cluster_config(
            config.SerializeToString()
        )
        print("Could scale up:", offers_gpus())
