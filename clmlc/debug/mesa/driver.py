"""Unpacks Mesa's OpenCL driver into the cache, and runs Python with it posing as an Adreno."""

import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from clmlc.errors import Error
from clmlc.files import cache_directory
from clmlc.runtime import cache

_PACKAGES = ("mesa-opencl-icd", "mesa-drm-shim")
_SUITES = ("trixie", "trixie-backports")
_KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")
_LIBRARIES = "usr/lib/x86_64-linux-gnu"
_DRIVER = "libRusticlOpenCL.so.1"


def mesa_root() -> Path:
    return Path(os.environ.get("CLMLC_MESA_DIR") or cache_directory() / "mesa").absolute()


def is_installed() -> bool:
    return (mesa_root() / _LIBRARIES / _DRIVER).exists()


def install(mirror: str | None = None) -> Path:
    """Downloads Debian 13's packages and unpacks them. It changes nothing outside the cache."""
    root = mesa_root()
    if is_installed():
        return _private_root()
    if platform.machine() != "x86_64" or not shutil.which("apt-get") or not _KEYRING.exists():
        raise Error(
            "Mesa's Adreno compiler is set up from Debian's packages. That needs x86-64 Linux with "
            "apt-get and the package debian-archive-keyring."
        )
    try:
        root = cache.private_folder(root)
        with tempfile.TemporaryDirectory(dir=root.parent) as folder:
            unpacked = Path(folder, "root")
            for package in _download(Path(folder), mirror or _configured_mirror()):
                _run("dpkg-deb", "--extract", str(package), str(unpacked))
            _make_paths_relative((unpacked / _LIBRARIES / _DRIVER).resolve())
            _run("chmod", "-R", "go=", str(unpacked))
            unpacked.rename(root)
    except OSError as error:
        if not is_installed():
            raise Error(f"Cannot unpack Mesa into {root}: {error}. It needs 1 GB.") from error
    return _private_root()


def _private_root() -> Path:
    root = cache.private_folder(mesa_root())
    for path in root.rglob("*"):
        if not cache.is_private(path):
            raise Error(
                f"Other users can write to {path}, so clmlc does not run it. Delete {root}, and "
                "run `clmlc adreno-setup` again."
            )
    return root


def run_python(gpu: str, script: Path, stdin: str) -> subprocess.CompletedProcess[str]:
    """Runs a script whose only OpenCL device is the Adreno `gpu`, with the compiler's log on."""
    if not is_installed():
        raise Error("Mesa's Adreno compiler is not set up. Run `clmlc adreno-setup` (400 MB).")
    root = _private_root()
    libraries = root / _LIBRARIES
    environment = {name: value for name, value in os.environ.items() if "OCL_ICD" not in name}
    with tempfile.TemporaryDirectory() as vendors:
        Path(vendors, "mesa.icd").write_text(f"{libraries / _DRIVER}\n")
        environment.update(
            FD_GPU_ID=gpu,
            IR3_SHADER_DEBUG="cs",
            MESA_SHADER_CACHE_DISABLE="true",
            OCL_ICD_VENDORS=vendors,
            RUSTICL_ENABLE="freedreno",
        )
        # The libraries need their own C library, and so their own loader. The shim stands in for
        # the kernel's GPU driver.
        shim = next(root.rglob("libfreedreno_noop_drm_shim.so")).relative_to(root)
        loader = [
            libraries / "ld-linux-x86-64.so.2",
            "--library-path",
            libraries,
            "--preload",
            shim,
        ]
        return subprocess.run(
            [*map(str, loader), sys.executable, "-P", str(script), str(libraries / _DRIVER)],
            input=stdin,
            env=environment,
            cwd=root,
            capture_output=True,
            text=True,
            check=False,
        )


def _configured_mirror() -> str:
    listed = _run("apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)")
    for address in listed.split():
        if address.rstrip("/").endswith("/debian"):
            return address
    raise Error("This system's apt lists no Debian mirror. Give one with --mirror URL.")


def _download(folder: Path, mirror: str) -> list[Path]:
    """With an apt state of its own, in which nothing is installed yet."""
    for name in ("lists/partial", "archives/partial", "none"):
        (folder / name).mkdir(parents=True)
    (folder / "status").touch()
    sources = (f"deb [signed-by={_KEYRING}] {mirror} {suite} main\n" for suite in _SUITES)
    (folder / "sources.list").write_text("".join(sources))
    settings = {
        "Dir::Cache": folder,
        "Dir::Etc::SourceList": folder / "sources.list",
        "Dir::Etc::SourceParts": folder / "none",
        "Dir::State::Lists": folder / "lists",
        "Dir::State::status": folder / "status",
        "Debug::NoLocking": "true",
    }
    apt = ["apt-get", "-qq", *(f"-o{name}={value}" for name, value in settings.items())]
    _run(*apt, "update")
    _run(
        *apt, "install", "--download-only", "--no-install-recommends", "-t", _SUITES[1], *_PACKAGES
    )
    return sorted((folder / "archives").glob("*.deb"))


def _make_paths_relative(driver: Path) -> None:
    """The driver has two system folders built in. Paths of equal length spare us root's rights."""
    content = driver.read_bytes()
    for folder in (b"clc", b"llvm-"):
        content = content.replace(b"/usr/lib/" + folder, b"usr//lib/" + folder)
    driver.write_bytes(content)


def _run(*command: str) -> str:
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        raise Error(f"{command[0]} failed: {result.stderr.strip()[-600:]} Check the network.")
    return result.stdout
