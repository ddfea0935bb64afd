"""A real Dask scheduler and real workers, and a real Spark, all on 127.0.0.1."""

import json
import os
import shutil
import signal
import subprocess
import sys
import types

import pytest

from t5_export.artifacts.references import Reference
from t5_export.bulk import worker
from t5_export.errors import InputError
from t5_export.runtime.api.calls import Placement
from tests.bulk.conftest import TEXTS, command_line
from tests.bulk.processes import batches_done, numbered_table, wait_until

DASK = [sys.executable, "-m", "dask"]
LOCAL = ["--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"]
WITHOUT_THE_PACKAGE = "import sys; sys.modules['t5_export'] = None"
WITH_ANOTHER_VERSION = "from t5_export.bulk import worker; worker.VERSION = '0.0.1'"


@pytest.fixture
def cluster(spawn, tmp_path):
    """A scheduler, which has no t5_export, its address, and a way to start workers."""
    contact = tmp_path / "scheduler.json"
    flags = [*LOCAL, "--port=0", f"--scheduler-file={contact}", f"--preload={WITHOUT_THE_PACKAGE}"]
    scheduler = spawn([*DASK, "scheduler", *flags])
    wait_until(lambda: contact.exists() and contact.read_text().strip().endswith("}"), scheduler)
    address = json.loads(contact.read_text())["address"]
    alone = ["--no-nanny", "--nthreads=1", "--memory-limit=1.0", f"--local-directory={tmp_path}"]
    return scheduler, address, lambda *more: spawn([*DASK, "worker", address, *LOCAL, *alone, *more])


def test_every_worker_is_checked_first(cluster, predict, t5, exports, tmp_path):
    distributed = pytest.importorskip("distributed")
    _, address, start_worker = cluster
    start_worker()

    def refusal(change):
        client.run(exec, change, {})
        done = predict(f"--scheduler={address}", stdin=b"a")
        assert (done.status, done.out) == (2, b"") and "the worker at tcp://127.0.0.1" in done.err
        return done.err

    with distributed.Client(address, set_as_default=False) as client:
        client.wait_for_workers(1, timeout=120)
        assert "lacks that version" in refusal(WITHOUT_THE_PACKAGE)
        assert "has t5-export 0.0.1" in refusal(
            f"import sys; del sys.modules['t5_export']; {WITH_ANOTHER_VERSION}"
        )
        mend = "from t5_export.bulk import worker; worker.VERSION = worker.packages.own_version()"
        client.run(exec, mend, {})
        copy = shutil.copytree(exports["onnx"].path, tmp_path / "1")
        (copy / "vocabulary.json").write_text((copy / "vocabulary.json").read_text() + "\n")
        done = t5("predict", copy, f"--scheduler={address}", stdin=b"a")
        assert done.status == 2 and "vocabulary.json has changed" in done.err
        hide = "from t5_export.artifacts import layout; layout.is_complete = lambda _: False"
        assert "found no export" in refusal(hide)


def test_a_worker_whose_memory_limit_cannot_hold_the_export_is_refused(exports):
    small = types.SimpleNamespace(memory_manager=types.SimpleNamespace(memory_limit=exports["onnx"].size))
    with pytest.raises(InputError, match="--memory-limit"):
        worker.check(Reference.to(exports["onnx"].path, Placement()), small)


def test_each_worker_takes_a_gpu_of_its_own(tmp_path):
    (first, lock), (second, _kept) = (worker.claim_gpu(["0", "1"], tmp_path) for _ in range(2))
    assert (first, second) == (0, 1)
    with pytest.raises(InputError, match="one worker for each GPU"):
        worker.claim_gpu(["1", "0"], tmp_path)
    lock.release()  # As when that worker dies.
    assert worker.claim_gpu(["1", "0"], tmp_path)[0] == 1


def test_a_cluster_that_loses_a_worker_gives_the_local_output(cluster, spawn, t5, predict, exports, tmp_path):
    distributed = pytest.importorskip("distributed")
    scheduler, address, start_worker = cluster
    workers = [start_worker() for _ in range(2)]
    source, output = numbered_table(tmp_path / "in.csv", 4096), tmp_path / "out.csv"
    flags = [f"--input_file={source}", "--column=text", "--threads=1", "--max_decode_length=4"]
    with distributed.Client(address, set_as_default=False) as client:
        client.wait_for_workers(2, timeout=120)
        translate = ("translate", exports["onnx"].path, "--max_decode_length=4")
        document = "\n\n".join(TEXTS).encode()
        assert (
            t5(*translate, f"--scheduler={address}", stdin=document).lines
            == t5(*translate, stdin=document).lines
        )
        remote = [*flags, f"--scheduler={address}", f"--output_file={output}"]
        process = spawn(
            command_line("predict", exports["onnx"].path, *remote), stderr=subprocess.PIPE, text=True
        )
        wait_until(lambda: batches_done(output) >= 6, process)
        workers[0].kill()
        assert not output.exists()
        messages = process.communicate(timeout=300)[1]
        assert process.returncode == 0 and len(client.nthreads()) == 1, messages
    expected = predict(*flags)
    assert output.read_bytes() == expected.out and expected.err in messages
    assert "beam_size must be" in predict(*remote, "--beam_size=99").err

    process = spawn(command_line("predict", exports["onnx"].path, *remote), stderr=subprocess.PIPE, text=True)
    wait_until(lambda: batches_done(output) >= 1, process)
    scheduler.send_signal(signal.SIGTERM)
    messages = process.communicate(timeout=300)[1]
    assert process.returncode == 2 and "stopped answering" in messages and "--resume" in messages
    assert predict(*flags, f"--output_file={output}", "--resume").status == 0
    assert output.read_bytes() == expected.out


@pytest.mark.thorough
def test_a_pandas_udf_of_spark_can_call_a_model(exports, answers, tmp_path):
    pytest.importorskip("pyspark", reason="pyspark is too large for the test extra")
    if not shutil.which("java"):
        pytest.skip("Spark needs Java")
    script = f"""
import json
import pandas as pd
import t5_export
from pyspark.sql import SparkSession
from pyspark.sql.functions import pandas_udf
builder = SparkSession.builder.master("local[2]").config("spark.ui.enabled", "false")
builder = builder.config("spark.driver.host", "127.0.0.1").config("spark.driver.bindAddress", "127.0.0.1")
spark = builder.getOrCreate()
table = spark.createDataFrame(list(enumerate({[*TEXTS, None]!r})), "id int, text string").repartition(2)
model = t5_export.load({exports["onnx"].path!r}, threads=1)
@pandas_udf("string")
def answer(texts: pd.Series) -> pd.Series:
    filled = texts[texts.fillna("").str.strip() != ""]
    return pd.Series(model.predict(filled.tolist()), filled.index, "string").reindex(texts.index)
table = table.withColumn("output", answer("text"))
print(json.dumps([row.output for row in table.orderBy("id").collect()]))
"""
    environment = os.environ | {"SPARK_LOCAL_IP": "127.0.0.1", "PYSPARK_PYTHON": sys.executable}
    done = subprocess.run(
        [sys.executable, "-c", script], env=environment, cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    assert json.loads(done.stdout.splitlines()[-1]) == [*answers, None]
