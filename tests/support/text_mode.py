"""Runs a command with its standard streams in the text mode of Windows' C library.

Input ends at 0x1A and loses the CR of each CRLF. Output gains a CR before each LF.
"""

import contextlib
import os
import subprocess
import sys
import threading


def feed():
    held = b""
    with contextlib.suppress(OSError), child.stdin:
        while chunk := os.read(0, 4096):
            text, end, _ = (held + chunk).partition(b"\x1a")
            # A last CR waits for the byte after it.
            held = b"\r" if text.endswith(b"\r") and not end else b""
            child.stdin.write(text.removesuffix(held).replace(b"\r\n", b"\n"))
            child.stdin.flush()
            if end:
                return
        child.stdin.write(held)


def drain(source, sink):
    while chunk := source.read1():
        sink.write(chunk.replace(b"\n", b"\r\n"))
        sink.flush()


pipe = subprocess.PIPE
child = subprocess.Popen(sys.argv[1:], stdin=pipe, stdout=pipe, stderr=pipe)
threading.Thread(target=feed, daemon=True).start()
errors = threading.Thread(target=drain, args=(child.stderr, sys.stderr.buffer), daemon=True)
errors.start()
with contextlib.suppress(OSError):
    drain(child.stdout, sys.stdout.buffer)
    errors.join()
    os._exit(child.wait())
os._exit(1)
