"""Stands in for `adb devices` and `adb -s SERIAL shell`, as Android documents them.

$PHONES is a folder. Each folder in it is a phone, with a file `state`, a `tmp` that stands for
/data/local/tmp, and a `bin` that is put on its PATH. This machine plays the phone's processor.
"""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

phones = {path.parent.name: path.read_text() for path in Path(os.environ["PHONES"]).glob("*/state")}
words = sys.argv[1:]
if words == ["devices"]:
    print("* daemon not running; starting now at tcp:5037", file=sys.stderr)
    print("List of devices attached")
    print(*(f"{serial}\t{state}" for serial, state in sorted(phones.items())), "", sep="\n")
    sys.exit()

serial = os.environ.get("ANDROID_SERIAL")
if words[0] == "-s":
    _, serial, *words = words
if serial is None and len(phones) != 1:
    sys.exit(f"adb: {'more than one device/emulator' if phones else 'no devices/emulators found'}")
serial = serial or next(iter(phones))
if serial not in phones:
    sys.exit(f"adb: device '{serial}' not found")
if phones[serial] != "device":
    sys.exit(f"adb: device {phones[serial]}")
if words[:2] != ["shell", "-T"]:
    sys.exit(f"The stand-in has no {words}")

# Like ssh, adb joins the words with spaces, escapes nothing, and passes no environment on.
phone = Path(os.environ["PHONES"], serial)
script = " ".join(words[2:]).replace("/data/local/tmp", str(phone / "tmp"))
with open(phone / "commands", "a") as log:
    print(script, file=log)
environment = dict(line.split("=", 1) for line in (phone / "environment").read_text().splitlines())
environment["PATH"] = f"{phone / 'bin'}:/usr/bin:/bin"
shell = subprocess.Popen(["sh", "-c", script], env=environment, cwd="/", start_new_session=True)
while shell.poll() is None:
    if not (phone / "state").exists():
        # The cable is pulled. adb then ends with no message.
        os.killpg(shell.pid, signal.SIGKILL)
        (phone / "unplugged").touch()
        sys.exit(255)
    time.sleep(0.01)
sys.exit(shell.returncode)
