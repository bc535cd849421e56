"""Wheels of lockstep. They hold no Python: pip puts the program and its folders under the environment.

scripts/package runs this file as `wheels.py STAGE FOLDER GLIBC`. For `pip install git+URL` it is the build
back end (PEP 517).
"""

import base64
import hashlib
import os
import platform
import re
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TOOLKIT = "cuda-toolkit[nvcc,crt,nvvm,cccl,cudart,cublas]==13.0.2"
# For each release of CUDA.
LIBRARIES = {
    "12": ["nvidia-cublas-cu12>=12.4", "nvidia-nccl-cu12"],
    "13": ["nvidia-cublas>=13,<14", "nvidia-nccl-cu13"],
}


def metadata(version: str, requirements: list[str]) -> str:
    lines = ["Metadata-Version: 2.1", "Name: lockstep", f"Version: {version}"]
    lines += ["Summary: A small LLM inference server, and a drop-in for vllm serve"]
    return "\n".join([*lines, *(f"Requires-Dist: {each}" for each in requirements), ""])


def identify(program: Path) -> tuple[str, list[str]]:
    """The wheel's version, such as 0.1.0+cuda13, and what it requires."""
    line = subprocess.check_output([program, "--version"], text=True)
    version, cuda = line.split()[1], re.search(r"CUDA (\d+)", line)
    return (f"{version}+cuda{cuda[1]}", LIBRARIES[cuda[1]]) if cuda else (f"{version}+cpu", [])


def write_wheel(stage: Path, folder: Path, system: str) -> str:
    """`stage` is as `cmake --install` fills it, and `system` is linux or manylinux_2_NN. Returns the name."""
    version, requirements = identify(stage / "bin/lockstep")
    stem, tag = f"lockstep-{version}", f"py3-none-{system}_{platform.machine()}"
    files = {f"{stem}.data/scripts/lockstep": (stage / "bin/lockstep").read_bytes()}
    for path in sorted([*stage.glob("lib/lockstep/*"), *stage.glob("share/**/*")]):
        if path.is_file():
            files[f"{stem}.data/data/{path.relative_to(stage)}"] = path.read_bytes()
    files[f"{stem}.dist-info/METADATA"] = metadata(version, requirements).encode()
    files[f"{stem}.dist-info/WHEEL"] = f"Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: {tag}\n".encode()

    record = f"{stem}.dist-info/RECORD,,\n"
    for name, content in files.items():
        digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
        record += f"{name},sha256={digest},{len(content)}\n"
    files[f"{stem}.dist-info/RECORD"] = record.encode()

    with zipfile.ZipFile(folder / f"{stem}-{tag}.whl", "w") as wheel:
        for name, content in files.items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = (0o100755 if "/scripts/" in name else 0o100644) << 16
            wheel.writestr(entry, content, zipfile.ZIP_DEFLATED)
    return f"{stem}-{tag}.whl"


def cuda_choice() -> str:
    """pip hides warnings, so a machine with a GPU gets an error rather than a build for the CPU alone."""
    return os.environ.get("LOCKSTEP_CUDA") or ("ON" if os.path.exists("/dev/nvidiactl") else "auto")


def get_requires_for_build_wheel(config_settings: object = None) -> list[str]:
    """pip's toolkit, if one is needed and missing. It is CUDA 13, which older drivers cannot run."""
    if cuda_choice() != "ON":
        return []
    ask = "source scripts/setup.sh && [[ ! $(find_nvcc) ]] && (($(driver_release) >= 580))"
    return [TOOLKIT] if subprocess.run(["bash", "-c", ask], cwd=ROOT).returncode == 0 else []


def build_wheel(
    wheel_directory: str, config_settings: object = None, metadata_directory: object = None
) -> str:
    """For this machine alone, since it uses the system's libraries."""
    with tempfile.TemporaryDirectory() as folder:
        build, stage = Path(folder, "build"), Path(folder, "stage")
        env = os.environ | {"LOCKSTEP_BUILD": str(build), "LOCKSTEP_CUDA": cuda_choice()}
        # An ordinary build would go on looking for libraries in the toolkit, which may be a temporary one.
        subprocess.run([ROOT / "scripts/build", "-DLOCKSTEP_PACKAGE=ON"], env=env, check=True)
        subprocess.run(["cmake", "--install", build, "--prefix", stage, "--strip"], check=True)
        return write_wheel(stage, Path(wheel_directory), "linux")


def build_sdist(sdist_directory: str, config_settings: object = None) -> str:
    """The last commit."""
    version = re.findall(r"project\(lockstep VERSION (\S+)", (ROOT / "CMakeLists.txt").read_text())[0]
    stem = f"lockstep-{version}"
    command = [
        "git",
        "archive",
        f"--prefix={stem}/",
        f"--output={os.path.abspath(sdist_directory)}/{stem}.tar.gz",
    ]
    subprocess.run(
        [*command, f"--add-virtual-file={stem}/PKG-INFO:{metadata(version, [])}", "HEAD"],
        cwd=ROOT,
        check=True,
    )
    return f"{stem}.tar.gz"


if __name__ == "__main__":
    print(write_wheel(Path(sys.argv[1]), Path(sys.argv[2]), "manylinux_" + sys.argv[3].replace(".", "_")))
