"""A real Hindsight server and its Postgres, on loopback and with no keys. `make test-hindsight` installs them."""

import os
import shutil
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.request import urlopen

from tests.processes import free_port, running


@contextmanager
def postgres(programs):
    """Gives its URL. It refuses to be root's, so root runs it as nobody."""
    user = {"user": "nobody", "cwd": "/"} if os.geteuid() == 0 else {}
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, "nobody")
        subprocess.run([programs / "initdb", "-NU", "test", "-EUTF8", folder], check=True, capture_output=True, **user)
        control, port = [programs / "pg_ctl", "-sD", folder], free_port()
        options = f"-h 127.0.0.1 -p {port} -k {folder}"
        subprocess.run([*control, "-l", f"{folder}/log", "-o", options, "start"], check=True, **user)
        try:
            yield f"postgresql://test@127.0.0.1:{port}/postgres"
        finally:
            subprocess.run([*control, "-m", "immediate", "stop"], check=True, **user)


@contextmanager
def hindsight_server(venv: Path, log: Path):
    """Gives its process and its URL."""
    with postgres(venv / "postgres" / "bin") as database, log.open("w") as sink:
        settings = {
            "HOST": "127.0.0.1",
            "PORT": str(port := free_port()),
            "DATABASE_URL": database,
            "LLM_PROVIDER": "none",
            "RERANKER_PROVIDER": "rrf",
            "EMBEDDINGS_PROVIDER": "onnx",
            "EMBEDDINGS_ONNX_MODEL_ID": "Xenova/all-MiniLM-L6-v2",
            "EMBEDDINGS_ONNX_QUERY_PREFIX": "",
            "EMBEDDINGS_ONNX_PASSAGE_PREFIX": "",
        }
        env = os.environ | {f"HINDSIGHT_API_{name}": value for name, value in settings.items()}
        env["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"  # Or it fetches a price list.
        url = f"http://127.0.0.1:{port}"
        with running([venv / "bin" / "hindsight-api"], env=env, stdout=sink, stderr=sink, cwd=log.parent) as process:
            while True:
                assert process.poll() is None, log.read_text()
                with suppress(OSError), urlopen(f"{url}/health"):
                    break
                time.sleep(0.2)
            yield process, url
