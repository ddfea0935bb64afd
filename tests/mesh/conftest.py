import shutil

import pytest

from t5_export import gin_syntax, sources
from t5_export.sources.request import SourceRequest
from tests.builders import mesh


@pytest.fixture
def copied(tmp_path):
    """Makes a copy of a tiny model's directory that a test may damage."""
    return lambda name="t5.1.1": shutil.copytree(mesh.model_dir(name), tmp_path / f"my {name}")


def read(location, gin="", **options):
    bindings = tuple(gin_syntax.parse(gin, "the test"))
    return sources.read(SourceRequest(str(location), upstream_bindings=bindings, **options))


def append(directory, text):
    with open(directory / "operative_config.gin", "a") as config:
        config.write(f"\n{text}\n")


def rewrite_checkpoint(directory, change, step=mesh.STEP, shards=1):
    """Writes the checkpoint's variables again at `step`, after `change` has had its way with them."""
    import tensorflow as tf

    reader = tf.train.load_checkpoint(str(directory / f"model.ckpt-{mesh.STEP}"))
    tensors = {name: reader.get_tensor(name) for name in sorted(reader.get_variable_to_shape_map())}
    change(tensors)
    for stale in directory.glob(f"model.ckpt-{step}.*"):
        stale.unlink()
    parts = [str(directory / f"part-{index}") for index in range(shards)]
    for index, part in enumerate(parts):
        names = list(tensors)[index::shards]
        values = [tensors[name] for name in names]
        tf.raw_ops.SaveV2(prefix=part, tensor_names=names, shape_and_slices=[""] * len(names), tensors=values)
    prefix = str(directory / f"model.ckpt-{step}")
    tf.raw_ops.MergeV2Checkpoints(checkpoint_prefixes=parts, destination_prefix=prefix, delete_old_dirs=False)
