"""The wheel installs into a fresh virtual environment, and serves from there."""

import re
import shutil
import subprocess
import sys
import venv

from api_support import CPU, REPLY, complete, make_scripted_model
from support import BUILD, ROOT, serve


def test_pip_installs_the_program_and_removes_it(tmp_path):
    stage, environment = tmp_path / "stage", tmp_path / "an environment"
    subprocess.run(
        ["cmake", "--install", BUILD, "--prefix", stage, "--strip"], check=True, capture_output=True
    )
    (stage / "lib/lockstep").mkdir()
    (stage / "lib/lockstep/libbundled.so.1").write_text("a library")
    subprocess.run([sys.executable, ROOT / "packaging/wheels.py", stage, tmp_path, "2.17"], check=True)
    shutil.rmtree(stage)

    venv.create(environment)
    pip = [sys.executable, "-m", "pip", "--python", environment / "bin/python"]
    subprocess.run([*pip, "install", "--no-index", "--no-deps", *tmp_path.glob("*.whl")], check=True)
    installed = ["bin/lockstep", "lib/lockstep/libbundled.so.1", "share/doc/lockstep/docs/installing.md"]
    assert all((environment / name).is_file() for name in installed)
    with serve(make_scripted_model(tmp_path / "model"), *CPU, program=environment / "bin/lockstep") as server:
        assert complete(server, "\n")["text"] == REPLY

    (metadata,) = environment.glob("lib/*/site-packages/lockstep-*/METADATA")
    required = re.findall(r"^Requires-Dist: nvidia-([a-z]+)", metadata.read_text(), re.MULTILINE)
    has_cuda = "CUDA" in subprocess.check_output([environment / "bin/lockstep", "--version"], text=True)
    assert required == (["cublas", "nccl"] if has_cuda else [])

    subprocess.run([*pip, "uninstall", "--yes", "lockstep"], check=True)
    assert not any((environment / name).exists() for name in installed)
