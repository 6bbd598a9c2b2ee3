"""Check the paths that users give, without changing anything on the disk."""

import os
from pathlib import Path

from graft.errors import GraftError
from graft.settings import SETTINGS, Settings, flag


def require_writable(text: str, flag: str, makes_folders: bool = False) -> None:
    """Refuse a file that the server cannot write, or with `makes_folders`, make a folder for."""
    path = Path(os.path.abspath(os.path.expanduser(text)))
    folder = path.parent
    while makes_folders and not os.path.lexists(folder):
        folder = folder.parent
    if path.is_dir():
        cause = "it is a folder"
    elif not folder.is_dir():
        cause = f"there is no folder {folder}"
    elif makes_folders and folder == path.parent:  # The folder may be read-only, as a ConfigMap is.
        return
    elif not os.access(path if path.exists() and not makes_folders else folder, os.W_OK):
        cause = "it is read-only"
    else:
        return
    raise GraftError(f"{flag} cannot write {text}: {cause}.")


def require_model(name: str, role: str) -> None:
    """Refuse a model that is a local path, and does not exist."""
    # A Hugging Face name has at most one slash, and starts with a letter or a digit.
    is_path = name.startswith(("/", ".", "~")) or (name.count("/") > 1 and "://" not in name)
    # A GGUF file of a Hugging Face model is named OWNER/MODEL/FILE.gguf.
    if is_path and not name.endswith(".gguf") and not os.path.exists(name):
        raise GraftError(f"{role} {name} does not exist.")


def check_settings(settings: Settings) -> None:
    """Check every setting that names a model, or a file for the server to write."""
    for name, value in settings.given().items():
        if SETTINGS[name].metavar == "MODEL":
            require_model(value, flag(name))
        elif SETTINGS[name].metavar == "FILE":
            require_writable(value, flag(name), makes_folders=name == "control")
