import time


def wait_until(condition, process, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert process.poll() is None, "the process ended too early"
        assert time.monotonic() < deadline
        time.sleep(0.005)


def batches_done(output):
    journal = output.with_name(f".{output.name}.resume")
    return journal.read_bytes().count(b"\n") - 1 if journal.exists() else -1


def numbered_table(path, rows):
    path.write_text("id,text\n" + "".join(f"{row:05},the {row} house of {row % 7}\n" for row in range(rows)))
    return path
