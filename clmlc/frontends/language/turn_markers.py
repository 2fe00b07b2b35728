"""The attachment by which an app chats. A template is a stranger's program, which may never end or
may fill the memory, so a child process studies it."""

import os
import pickle
import subprocess
import sys
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

from clmlc.errors import ClmlcWarning
from clmlc.frontends.language import protocol
from clmlc.plan.blobs import Blob

PATIENCE_SECONDS = 20
_UNFINISHED = " If the machine was busy, compile the model again.\0"
_TEXTS = (protocol.TOKENIZER, protocol.TEMPLATE, protocol.SPECIAL_TOKENS)


def turn_markers_of(text: Mapping[str, bytes], stop_tokens: Sequence[int]) -> dict[str, bytes]:
    """Empty for a model with no template. A failure is kept as its reason, for the app to show."""
    if protocol.TEMPLATE not in text:
        return {}
    markers = _from_a_child(text, stop_tokens)
    key, value, *_ = markers.decode().split("\0")
    if key == "error":
        message = f"An app cannot chat with this model, for want of turn markers. {value}"
        warnings.warn(message, ClmlcWarning, stacklevel=1)
    return {protocol.TURN_MARKERS: markers}


def are_unfinished(attachments: Mapping[str, Blob]) -> bool:
    """Whether the child failed, as it may on a busy machine, so that another try is worth it."""
    markers = attachments.get(protocol.TURN_MARKERS)
    return markers is not None and bytes(markers.read()).endswith(_UNFINISHED.encode())


def _from_a_child(text: Mapping[str, bytes], stop_tokens: Sequence[int]) -> bytes:
    home = [str(Path(__file__).parents[3]), os.environ.get("PYTHONPATH", "")]
    try:
        child = subprocess.run(
            [sys.executable, "-P", "-m", "clmlc.prompts.attachment"],
            input=pickle.dumps((*(text[name] for name in _TEXTS), list(map(int, stop_tokens)))),
            env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, home))},
            capture_output=True,
            timeout=PATIENCE_SECONDS,
            check=True,
        )
    except subprocess.TimeoutExpired:
        reason = f"It was still running after {PATIENCE_SECONDS} seconds."
    except subprocess.CalledProcessError as error:
        last = error.stderr.decode(errors="replace").replace("\0", "").strip().rpartition("\n")[2]
        reason = f"The process that ran it ended with the status {error.returncode}. {last}"
    except OSError as error:
        reason = f"Python could not be started to run it: {error.strerror}."
    else:
        return child.stdout
    return f"error\0{reason.strip()}{_UNFINISHED}".encode()
