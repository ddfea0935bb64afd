"""A real Dask scheduler and real workers, and a real Spark, all on 127.0.0.1."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys

import pytest

from tests.bulk.conftest import TEXTS, command_line
from tests.bulk.processes import batches_done, numbered_table, wait_until
from tests.conftest import ROOT

DASK = [sys.executable, "-m", "dask"]


def test_a_cluster_that_loses_a_worker_gives_the_local_output(
    spawn, predict, exports, runtimes, answers, tmp_path
):
    distributed = pytest.importorskip("distributed")
    local = ["--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"]
    contact = tmp_path / "scheduler.json"
    scheduler = spawn([*DASK, "scheduler", *local, "--port=0", f"--scheduler-file={contact}"])
    wait_until(lambda: contact.exists() and contact.read_text().strip().endswith("}"), scheduler)
    address = json.loads(contact.read_text())["address"]
    alone = ["--no-nanny", "--nthreads=1", f"--local-directory={tmp_path}"]
    workers = [spawn([*DASK, "worker", address, *local, *alone]) for _ in range(2)]
    source, output = numbered_table(tmp_path / "in.csv", 4096), tmp_path / "out.csv"
    flags = [f"--input_file={source}", "--column=text", "--threads=1", "--max_decode_length=4"]
    with distributed.Client(address, set_as_default=False) as client:
        client.wait_for_workers(2, timeout=120)
        assert client.submit(runtimes["onnx"].predict, TEXTS).result() == answers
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
def test_the_documented_spark_recipe(exports, answers, tmp_path):
    pytest.importorskip("pyspark", reason="pyspark is too large for the test extra")
    if not shutil.which("java"):
        pytest.skip("Spark needs Java")
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "predict.md").read_text(), re.DOTALL)
    (recipe,) = (block for block in blocks if "pyspark" in block)
    script = f"""
import json
from pyspark.sql import SparkSession
builder = SparkSession.builder.master("local[2]").config("spark.ui.enabled", "false")
builder = builder.config("spark.driver.host", "127.0.0.1").config("spark.driver.bindAddress", "127.0.0.1")
spark = builder.getOrCreate()
table = spark.createDataFrame(list(enumerate({[*TEXTS, None]!r})), "id int, text string").repartition(2)
{recipe.replace('"/shared/exports/t5"', repr(exports["onnx"].path))}
print(json.dumps([row.output for row in table.orderBy("id").collect()]))
"""
    environment = os.environ | {"SPARK_LOCAL_IP": "127.0.0.1", "PYSPARK_PYTHON": sys.executable}
    done = subprocess.run(
        [sys.executable, "-c", script], env=environment, cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    assert json.loads(done.stdout.splitlines()[-1])[:-1] == answers
