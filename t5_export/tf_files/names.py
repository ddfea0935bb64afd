"""The files of a SavedModel, as TensorFlow and its server name them."""

import os

from t5_export.system import files

GRAPH = "saved_model.pb"
GRAPHS = (GRAPH, "saved_model.pbtxt")  # The second is the same message as text.
FINGERPRINT = "fingerprint.pb"
EXTRA_ASSETS = "assets.extra"
WARM_UP_REQUESTS = f"{EXTRA_ASSETS}/tf_serving_warmup_requests"


def graph_in(directory: str) -> str | None:
    """The name of its graph file, if the directory is a SavedModel."""
    return next((name for name in GRAPHS if files.exists(os.path.join(directory, name))), None)


# Scalars that a native graph has outside its signatures. Each has a default, and only a session can feed
# them: TensorFlow Serving has no optional inputs. `generate` reads the first three from its `options`.
REQUEST_FEEDS = {
    name: f"request/{name}:0" for name in ("truncate", "source_language", "target_language", "row_errors")
}


def detail(signature: str, name: str) -> str:
    """What a native graph knows of each row beyond a signature's outputs, such as its `errors`."""
    return f"request/{signature}_{name}:0"
