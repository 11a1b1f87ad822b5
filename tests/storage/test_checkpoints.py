import contextlib

import numpy as np

from transformer.storage.checkpoints import CheckpointWriter, read_item


def test_an_optimizer_with_no_state_is_saved(tmp_path):
    with contextlib.closing(CheckpointWriter(tmp_path, keep_latest=1)) as writer:
        writer.save(1, {"params": {"weight": np.ones(2)}, "optimizer": {}}, {})
    assert read_item(tmp_path, 1, "optimizer") == {}
    assert read_item(tmp_path, 1, "params")["weight"].tolist() == [1, 1]
