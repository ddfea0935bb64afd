"""Every patch that t5 0.9.4, Mesh-TF 0.1.21 and the estimator need on TensorFlow 2.15 and later.

None of them changes what a model computes: they put back names that those packages import.
"""

import functools
import importlib
import importlib.machinery
import importlib.util
import inspect
import os
import sys
import types
from typing import Any

_TPU_EMBEDDING_OPTIMIZERS = (
    "Adagrad",
    "Adam",
    "Ftrl",
    "Momentum",
    "ProximalAdagrad",
    "RMSProp",
    "StochasticGradientDescent",
)


@functools.cache
def apply() -> None:
    """Makes `import t5.models` work. Call it before that import; TensorFlow may be imported already."""
    import tensorflow as tf

    if not importlib.util.find_spec("tensorflow.python.tpu.tpu_estimator"):
        _restore_estimator(tf)
    _restore_tensor_conversion(tf)
    _restore_graph_writing()
    _defer_torch()
    _mend_gin_file_search()


def _restore_tensor_conversion(tf: Any) -> None:
    """Mesh-TF registers its TPU variables through a private alias of this public function."""
    from tensorflow.python.framework import ops

    if not hasattr(ops, "register_tensor_conversion_function"):
        ops.register_tensor_conversion_function = tf.register_tensor_conversion_function


def _restore_graph_writing() -> None:
    """Training writes graph.pbtxt with a `float_format` argument that protobuf 7 no longer takes."""
    from google.protobuf import text_format
    from tensorflow.python.framework import graph_io

    if "float_format" in inspect.signature(text_format.MessageToString).parameters:
        return

    def to_text(message: Any, float_format: str | None = None, **options: Any) -> str:
        return text_format.MessageToString(message, **options)

    graph_io.text_format = _module(text_format.__name__, MessageToString=to_text)


def _defer_torch() -> None:
    """`t5.models` imports its PyTorch model, and so torch, which Mesh-TF users need not have."""
    name = "t5.models.hf_model"
    if name in sys.modules:
        return

    def HfPyTorchModel(*arguments: Any, **keywords: Any) -> Any:
        if sys.modules.get(name) is stand_in:
            del sys.modules[name]
        return importlib.import_module(name).HfPyTorchModel(*arguments, **keywords)

    stand_in = sys.modules[name] = _module(name, HfPyTorchModel=HfPyTorchModel)


def _mend_gin_file_search() -> None:
    """Gin tries `models/x.gin` as a package's file, and fails if `models` is some plain directory."""
    from gin import resource_reader

    path_in_package = resource_reader._parse_config_path

    def path_in_a_real_package(config_path: str) -> str:
        try:
            return path_in_package(config_path)
        except TypeError as error:
            raise ValueError(f"{config_path} is in no package") from error

    resource_reader._parse_config_path = path_in_a_real_package


def _restore_estimator(tf: Any) -> None:
    """TensorFlow 2.16 dropped the estimator. Its last release still runs, given the names that it imports."""
    _use_keras_2()
    _restore_api_name()
    # Only multi-worker training through TF_CONFIG goes this way, which Mesh-TF does not use.
    _provide(
        "tensorflow.python.distribute.estimator_training",
        should_run_distribute_coordinator=lambda config: False,
        init_run_config=lambda config, tf_config: None,
    )
    # TPUEstimator imports these for TPU embeddings and the watchdog of TPU workers.
    _provide("tensorflow.python.tpu.session_support")
    _provide("tensorflow.python.tpu.tpu_embedding_gradient")
    classes = [f"{optimizer}Parameters" for optimizer in _TPU_EMBEDDING_OPTIMIZERS]
    _provide("tensorflow.python.tpu.tpu_embedding", **{name: type(name, (), {}) for name in classes})

    import tensorflow.compat.v1 as tf1

    estimator = "tensorflow_estimator.python.estimator"
    tf.estimator = importlib.import_module(f"{estimator}.api._v2.estimator")
    tf1.estimator = tf.compat.v1.estimator = importlib.import_module(f"{estimator}.api._v1.estimator")
    for name in ("tpu_config", "tpu_estimator"):
        _install(f"tensorflow.python.tpu.{name}", importlib.import_module(f"{estimator}.tpu.{name}"))


def _use_keras_2() -> None:
    """The estimator was written against Keras 2, which `tf.keras` is only when this is set."""
    os.environ.setdefault("TF_USE_LEGACY_KERAS", "1")


def _restore_api_name() -> None:
    """The estimator files its public names under an API that TensorFlow's registry no longer lists."""
    from tensorflow.python.util import tf_export

    name = tf_export.ESTIMATOR_API_NAME = "estimator"
    for registry, suffix in ((tf_export.API_ATTRS, ""), (tf_export.API_ATTRS_V1, "_v1")):
        attributes = type(registry[tf_export.TENSORFLOW_API_NAME])
        registry.setdefault(
            name, attributes(f"_estimator_api_names{suffix}", f"_estimator_api_constants{suffix}")
        )


def _module(name: str, **attributes: Any) -> types.ModuleType:
    module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, None))
    vars(module).update(attributes)
    return module


def _provide(name: str, **attributes: Any) -> None:
    """Stands in for a module, unless this release of TensorFlow still has it."""
    if not importlib.util.find_spec(name):
        _install(name, _module(name, **attributes))


def _install(name: str, module: types.ModuleType) -> None:
    package, _, attribute = name.rpartition(".")
    sys.modules[name] = module
    setattr(importlib.import_module(package), attribute, module)
