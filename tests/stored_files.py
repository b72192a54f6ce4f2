"""A DAG that passes files in many ways, for the tests on each executor and on S3."""

from rayflow import Client

HELPERS = """
import hashlib, shutil

def digest(folder):
    files = sorted(path for path in Path(folder).rglob("*") if path.is_file())
    return hashlib.sha256(b"".join(bytes(path.relative_to(folder)) + path.read_bytes() for path in files)).hexdigest()
"""
# The options WRITER and READER say where those tasks run.
BODY = """
@task(multiple_outputs=True, **WRITER)
def train():
    (model := Path("outputs/final")).mkdir(parents=True)
    (model / "empty").mkdir()
    (model / "weights.bin").write_bytes(os.urandom(9 * 2**20))
    for number in range(60):
        (model / f"shard {number}").write_text(str(number))
    (model / os.fsdecode(b'<img src=x>"\\n\\xff')).write_text("odd")
    (model / "run.sh").write_text("#!/bin/sh\\necho ran")
    (model / "run.sh").chmod(0o755)
    (model / "latest").symlink_to("weights.bin")
    Path("notes.txt").write_text("notes")
    return {"model": model, "digest": digest(model), "notes": File("notes.txt")}

@task(**READER)
def spoil(model, expected, number):
    is_whole = digest(model) == expected
    with (model / "weights.bin").open("r+b") as weights:
        weights.write(b"spoiled")
    shutil.rmtree(model)
    return is_whole

@task(**READER)
def relay(model):
    return model

made = train()
spoil.partial(model=made["model"], expected=made["digest"]).expand(number=[0, 1])
relay(made["model"])
"""


def client_of(rayflow):
    return Client(rayflow.url, token=rayflow.http.headers["Authorization"].split()[1])


def check_readers(rayflow, run):
    """Return the folder that `run.result` gives."""
    assert run.wait() == "success", [(one["task_id"], one["error"]) for one in run.instances()]
    with client_of(rayflow) as client:
        attached = client.attach(run.dag_id, run.run_id)
        assert attached.result("spoil") == [True, True]
        model = attached.result("relay")
    exec(f"from pathlib import Path\n{HELPERS}", helpers := {})
    assert (model.name, helpers["digest"](model)) == ("final", run.value("train", "digest"))
    assert run.value("relay") == run.value("train", "model")
    return model
