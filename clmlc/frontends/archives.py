"""Tells zip archives apart by their lists of files, without unpacking or unpickling any."""

import zipfile
from pathlib import Path

from clmlc.errors import ModelError

ZIP_MAGIC = b"PK\x03\x04"
_MOST_PADDING = 16
_EXPORT = "Pass the torch.nn.Module itself, or save it with torch.export.save"
_OTHER_CONTENTS = {
    ".so": f"is an AOTInductor package, which holds machine code. {_EXPORT}",
    "constants.pkl": f"is TorchScript, which has no exported program. {_EXPORT}",
    "/data.pkl": f"is a checkpoint from torch.save, which holds no graph. {_EXPORT}",
    ".tflite": "is a bundle of TFLite models. Unzip it, and compile each one",
}
_PROGRAM_MARKS = ("archive_format", "serialized_exported_program.json")


def check_exported_program(path: Path) -> None:
    """Raises unless the archive is a `.pt2`, in its content and in its name."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.namelist()
            # A truncated archive may end with a smaller one that it held.
            if all(entry.header_offset > _MOST_PADDING for entry in archive.infolist()):
                raise ValueError("its list of files is missing")
    except (zipfile.BadZipFile, NotImplementedError, OSError, ValueError) as error:
        raise ModelError(
            f"{path} is a damaged or truncated archive ({error}). Export or download it again."
        ) from error
    for ending, problem in _OTHER_CONTENTS.items():
        if any(member.endswith(ending) for member in members):
            raise ModelError(f"{path} {problem}.")
    if not any(member.endswith(_PROGRAM_MARKS) for member in members):
        raise ModelError(f"{path} is a zip archive, not a model. Unzip it.")
    # Otherwise a file that looks like harmless ONNX could reach the unpickler.
    if path.suffix.lower() != ".pt2":
        raise ModelError(
            f"{path} is a PyTorch program, and loading one can run any code in it. "
            "If you trust it, rename it to end in .pt2."
        )
