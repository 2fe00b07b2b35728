"""`android-library`."""

import os
import re
from pathlib import Path
from typing import Annotated

import typer

from clmlc.cli import common

# As Gradle looks for them.
_SETTINGS = ("settings.gradle", "settings.gradle.kts")
_PROJECT_NAME = re.compile(r'(?!\.)[^/\\:<>"?*|]+(?<!\.)')
_NO_COMPRESS = 'android { androidResources { noCompress += "clmlc" } }'


def _kotlin_text(text: str) -> str:
    """Groovy reads it the same."""
    escaped = re.sub(r'[\\"$]', r"\\\g<0>", text)
    letters = (c if c.isprintable() or c > "\uffff" else f"\\u{ord(c):04x}" for c in escaped)
    return f'"{"".join(letters)}"'


def _project(folder: Path, settings: Path | None) -> tuple[str, list[str]]:
    """Gradle's name for the module, as Kotlin text, and the lines that include it."""
    place = folder.relative_to(settings.parent) if settings else folder
    is_implied = settings and all(map(_PROJECT_NAME.fullmatch, place.parts))
    name = _kotlin_text(":" + (":".join(place.parts) if is_implied else "clmlc"))
    location = f"project({name}).projectDir = file({_kotlin_text(place.as_posix())})"
    return name, [f"include({name})", *([] if is_implied else [location])]


def android_library(
    folder: Annotated[
        Path, typer.Argument(metavar="FOLDER", help="The module's own, such as MyApp/clmlc.")
    ],
    as_json: common.Json = False,
) -> None:
    """Write the Android library as a Gradle module, or update it.

    Files that you made or edited are never replaced or deleted.
    """
    from clmlc.android_library import write_module

    edited = write_module(folder)
    # Gradle names a linked folder after the link, but ".." leaves the link's target.
    place = Path(os.path.realpath(folder) if ".." in folder.parts else folder.absolute())
    candidates = (parent / name for parent in place.parents for name in _SETTINGS)
    settings = next(filter(os.path.isfile, candidates), None)
    name, including = _project(place, settings)
    dependency = f"implementation(project({name}))"
    sections = {
        f"Add to {settings}"
        if settings
        else "No Gradle project lies above it. Add to your settings.gradle.kts": including,
        "Add to the app's dependencies": [dependency],
        "So that models in assets/ can be mapped, add to the app's build file": [_NO_COMPRESS],
        "Left as you edited them": edited,
    }
    text = f"Wrote {folder}." + "".join(
        "\n    ".join([f"\n\n{title}:", *lines]) for title, lines in sections.items() if lines
    )
    result = {
        "output": str(folder),
        "settings_file": settings and str(settings),
        "settings": including,
        "dependency": dependency,
        "no_compress": _NO_COMPRESS,
        "edited": edited,
    }
    common.report(as_json, result, text)
