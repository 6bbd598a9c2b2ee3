"""These helpers handle the copies of vLLM's files that the tests patch."""

from graft.patcher.patch import shipped_patches

PATCHES = shipped_patches()
RUNNER = PATCHES["attach"].file
FILES = {patch.file for patch in PATCHES.values()}


def contents(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def write_files(folder, texts):
    for file, text in texts.items():
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).write_bytes(text.encode())
    return folder


def write_installers_record(root):
    rows = "".join(f"{path.relative_to(root.parent)},,\n" for path in contents(root))
    write_files(root.parent / "vllm-1.0.dist-info", {"METADATA": "Name: vllm\n", "RECORD": rows})
