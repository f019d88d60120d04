"""Making folders and repositories, and looking at what is sent of them."""

import os
import subprocess

from gpufleet.agent.transfer.manifest import FOLDER
from gpufleet.bundles.packing import pack
from gpufleet.spec.runs import TaskSpec


def write(folder, files):
    """A name that ends in a slash is a folder, and content that starts with `->` is a link."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if name.endswith("/"):
            path.mkdir(exist_ok=True)
        elif isinstance(content, str) and content.startswith("->"):
            path.symlink_to(content[2:])
        else:
            path.write_bytes(os.fsencode(content))
    return folder


def contents(folder):
    return {
        str(path.relative_to(folder)): f"->{os.readlink(path)}" if path.is_symlink() else path.read_text()
        for path in folder.rglob("*")
        if path.is_symlink() or path.is_file()
    }


def git(folder, *arguments):
    settings = ["-c", "user.name=A", "-c", "user.email=a@example.test", "-c", "init.defaultBranch=main"]
    done = subprocess.run(["git", "-C", folder, *settings, *arguments], capture_output=True)
    assert done.returncode == 0, done.stderr
    return os.fsdecode(done.stdout).rstrip("\n")


def commit(folder, files, message="work"):
    write(folder, files)
    if not (folder / ".git").exists():
        git(folder, "init")
    git(folder, "add", "--force", "--", *files)
    git(folder, "commit", "-m", message)
    return git(folder, "rev-parse", "HEAD")


def task(*commands, **fields):
    return TaskSpec.model_validate({"commands": list(commands or ["true"]), **fields})


def sent(folder, **fields):
    """Return the names of the files and links of the first tree."""
    return {
        entry.name for entry in pack(task(**fields), folder).sources[0].tree.entries if entry.kind != FOLDER
    }
