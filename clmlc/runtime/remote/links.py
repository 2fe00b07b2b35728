"""How to start the runner: here, through `adb shell` or through `ssh`."""

import hashlib
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from urllib.parse import urlsplit

from attrs import frozen

from clmlc.errors import OptionError, UnreachableError
from clmlc.files import cache_directory
from clmlc.runtime import devices
from clmlc.runtime.clml.build import choose_shim
from clmlc.runtime.remote import building, remote_address

EXIT_NOTICE = "clmlc-runner exited with "
"""A remote shell prints it, which tells a runner that crashed from a connection that broke."""
_FORWARDED = (
    "CLMLC_ARENA",
    "CLMLC_POISON",
    "CLMLC_PROGRAM_CACHE",
    "CLMLC_CLML_RECORD",
    "CLMLC_CLML_ON_CHIP",
    "CLMLC_SIMULATOR",
    "CLML_TUNING_CACHE",
    "CLML_IS_TUNING_RUN",
)
_ANSWER = "clmlc-answer:"
_PATIENCE_SECONDS = 120
_SSH_OPTIONS = ("BatchMode=yes", "ConnectTimeout=20", "ServerAliveInterval=10")
_ANDROID_ABI = '"$(getprop ro.product.cpu.abi 2>/dev/null)"'
_PHONE_ADVICE = {
    "unauthorized": "Unlock it, and accept the prompt 'Allow USB debugging?'.",
    "no permissions": "Add a udev rule for it (`apt install android-sdk-platform-tools-common`).",
}


@frozen
class Link:
    name: str
    commands: tuple[tuple[str, ...], ...]
    """Ways to start the runner. The next is tried if one finds no OpenCL."""
    environment: Mapping[str, str] | None = None
    """Of a runner on this machine; None for one elsewhere."""


def open_link(address: str) -> Link:
    scheme, _, rest = address.partition(":")
    return {"native": _native, "adb": _adb, "ssh": _ssh}[scheme.lower()](rest)


def _native(device: str) -> Link:
    runner = building.build_runner(building.host_compiler())
    environment = {**devices.opencl_environment(), **os.environ}
    environment["CLMLC_CACHE_DIR"] = str(cache_directory())
    environment["CLMLC_CLML_SHIM"] = str(choose_shim())
    if device or remote_address(None):
        environment["CLMLC_DEVICE"] = device
    return Link("native", ((str(runner), "serve"),), environment)


def _adb(serial: str) -> Link:
    tools = Path(os.environ.get("ANDROID_HOME", ""), "platform-tools")
    adb = shutil.which("adb") or (shutil.which("adb", path=tools) if tools.is_absolute() else None)
    if not adb:
        raise UnreachableError("adb was not found. Install Android's platform-tools, on your PATH.")
    listing = _call([adb, "devices"], "adb could not list the phones", "Try `adb kill-server`.")
    phones = dict(re.findall(r"^(\S[^\t\n]*)\t([^\r\n]+)", listing, re.MULTILINE))
    serial = _choose_phone(phones, serial or os.environ.get("ANDROID_SERIAL", ""))
    client = (adb, "-s", serial, "shell", "-T")
    advice = "Check the cable, and that `adb shell` works; Android 7 or later is needed."
    return _Shell(f"adb:{serial}", client, "/data/local/tmp/clmlc", advice).link()


def _choose_phone(phones: Mapping[str, str], serial: str) -> str:
    choices = ", ".join(f"adb:{name}" for name in phones)
    if not phones:
        raise UnreachableError(
            "No phone is connected. Plug one in, turn on USB debugging in its developer options, "
            "and check that `adb devices` lists it."
        )
    if not serial and len(phones) > 1:
        raise UnreachableError(f"{len(phones)} phones are connected. Choose a device: {choices}.")
    serial = serial or next(iter(phones))
    if serial not in phones:
        raise UnreachableError(f"The phone {serial!r} is not connected. Choose one of {choices}.")
    state = phones[serial].partition(" (")[0].partition(";")[0]
    if state != "device":
        advice = _PHONE_ADVICE.get(state, "Let it finish starting, or plug it in again.")
        raise UnreachableError(f"adb lists the phone {serial!r} as {state!r}. {advice}")
    return serial


def _ssh(rest: str) -> Link:
    address = f"ssh:{rest}"
    # ssh may paste the user and the host into a ProxyCommand, which a shell runs.
    shape = r"//(\w[\w.@-]*@)?(\w[\w.-]*|\[[\w:.%]+\])(:\d{1,5})?/?"
    try:
        url = urlsplit(address)
        port, found = url.port, re.fullmatch(shape, rest, re.ASCII)
    except ValueError:
        found = None
    if not found:
        raise OptionError(f"Cannot read the device {address!r}. Write ssh://[USER@]HOST[:PORT].")
    if not (ssh := shutil.which("ssh")):
        raise UnreachableError("ssh was not found. Install OpenSSH's client, on your PATH.")
    client = [ssh, "-T", *(word for option in _SSH_OPTIONS for word in ("-o", option))]
    client += ["-p", str(port)] if port else []
    client += ["-l", url.username] if url.username else []
    client += ["--", found[2].strip("[]")]
    advice = f"Check that `ssh {address}` logs in with no prompt; `ssh-copy-id` sets that up."
    return _Shell(address, tuple(client), "${XDG_CACHE_HOME:-$HOME/.cache}/clmlc", advice).link()


@frozen
class _Shell:
    """A POSIX shell on the other side."""

    name: str
    client: tuple[str, ...]
    folder: str
    advice: str

    def link(self) -> Link:
        listing = f'"$(uname -s)" "$(uname -m)" {_ANDROID_ABI} "$folder"/bin/*'
        system, machine, abi, *paths = self._ask(f'printf "{_ANSWER}%s\\n" {listing}', least=3)
        if system != "Linux":
            raise UnreachableError(f"{self.name} runs {system!r}. Use a Linux or Android device.")
        present = {path.rpartition("/")[2] for path in paths}
        compiler = building.android_compiler(abi) if abi else building.linux_compiler(machine)
        runner = self._install(building.build_runner(compiler), present)
        settings = [f"{n}={shlex.quote(os.environ[n])}" for n in _FORWARDED if n in os.environ]
        settings.append('CLMLC_CACHE_DIR="$folder"')
        if shim := building.remote_shim(compiler):
            settings.append(f"CLMLC_CLML_SHIM={self._install(shim, present)}")
        # Some phones resolve the driver's own libraries only with its folder on the path.
        paths = ["", f"LD_LIBRARY_PATH=/vendor/lib{'64' if '64' in abi else ''}"] if abi else [""]
        serve = f'{" ".join(settings)} {runner} serve; echo "{EXIT_NOTICE}$?" >&2'
        return Link(self.name, tuple(self._command(f"{path} {serve}") for path in paths))

    def _install(self, file: Path, present: set[str]) -> str:
        """Pushes the file unless it is there. Returns the shell's word for it."""
        try:
            content = file.read_bytes()
        except OSError as error:
            raise UnreachableError(
                f"Cannot read {file}: {error.strerror}. Check the path."
            ) from error
        name = hashlib.sha256(content).hexdigest()[:32]
        path = f'"$folder"/bin/{name}'
        if name not in present:
            # A broken connection looks like the end of the input, hence the count.
            self._ask(
                f'umask 077 && mkdir -p "$folder"/bin && part={path}.$$ && cat >"$part" && '
                f'[ $(wc -c <"$part") -eq {len(content)} ] && chmod 700 "$part" && '
                f'mv "$part" {path} && echo {_ANSWER} || {{ rm -f "$part"; exit 1; }}',
                least=1,
                content=content,
            )
        return path

    def _command(self, script: str) -> tuple[str, ...]:
        # The client hands one string to the login shell, which need not be a POSIX one.
        return (*self.client, shlex.join(["sh", "-c", f'folder="{self.folder}"; {script}']))

    def _ask(self, script: str, least: int, content: bytes = b"") -> list[str]:
        failure = f"Cannot {'write to' if content else 'reach'} {self.name}"
        output = _call(self._command(script), failure, self.advice, content)
        answers = re.findall(rf"{_ANSWER}([^\r\n]*)", output)
        if len(answers) < least:
            raise UnreachableError(f"{failure}: it answered {output[-200:]!r}. {self.advice}")
        return answers


def _call(command: Sequence[str], failure: str, advice: str, content: bytes = b"") -> str:
    try:
        done = subprocess.run(
            command, input=content, capture_output=True, timeout=_PATIENCE_SECONDS
        )
    except subprocess.TimeoutExpired as error:
        raise UnreachableError(f"{failure}: it does not answer. {advice}") from error
    except OSError as error:
        raise UnreachableError(f"{failure}: {error}. {advice}") from error
    if done.returncode:
        cause = printable_tail(done.stderr) or f"exit status {done.returncode}"
        raise UnreachableError(f"{failure}: {cause}\n{advice}")
    return done.stdout.decode(errors="replace")


def printable_tail(output: bytes) -> str:
    text = output[-2000:].decode(errors="replace").strip()
    return "".join(letter for letter in text if letter.isprintable() or letter == "\n")
