"""`replaysvc train` for torchrun, which also notes each rank's batches and weights."""

import hashlib
import os
import sys

from replaysvc.cli import main
from replaysvc_dreamer._train.learner import Learner


def digest(tensors):
    return hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in tensors)).hexdigest()


def update_and_note(learner, batches, start=Learner.start):
    result = start(learner, batches)
    with open(os.path.join(os.environ["NOTES"], f"rank-{os.environ['RANK']}"), "a") as file:
        seen = digest(batch["position"] for batch in batches)
        print(seen, digest(learner.tensors().values()), file=file)
    return result


if __name__ == "__main__":
    Learner.start = update_and_note
    sys.exit(main())
