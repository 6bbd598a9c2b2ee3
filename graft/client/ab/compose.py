"""Run docker for a comparison of image tags, and remove the container however that ends."""

import fcntl
import os
import subprocess

from graft.errors import GraftError

# This acts on the line `end`, or once this process and its `docker compose up` have both died.
# Docker's output is held back, since writing to a reader that has died would stop it.
_REMOVE_AT_END = """
started=
while read -r line && [ "$line" != end ]; do started=1; done
[ "$started" ] || exit 0
output=$(docker compose rm --stop --force vllm 2>&1) || { echo "$output" >&2; exit 1; }
"""


def docker(*words: str, keep_open: tuple[int, ...] = (), **variables: str) -> str:
    command, environment = ["docker", *words], os.environ | variables
    result = subprocess.run(
        command, env=environment, capture_output=True, text=True, pass_fds=keep_open
    )
    if result.returncode:
        raise GraftError(f"`docker {' '.join(words)}` failed: {result.stderr.strip()[-1000:]}")
    return result.stdout.strip()


class Service:
    """This runs the vllm service of compose. A child process removes it, even after a kill -9."""

    def __init__(self) -> None:
        folder = os.open(".", os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._cleaner = subprocess.Popen(
                ["sh", "-c", _REMOVE_AT_END],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                bufsize=0,
                pass_fds=[folder],  # The child inherits the lock.
                start_new_session=True,
            )
        except BlockingIOError:
            raise GraftError("Another `graft ab` is comparing tags in this folder.") from None
        finally:
            os.close(folder)

    def start(self, tag: str) -> None:
        pipe = self._cleaner.stdin
        assert pipe
        pipe.write(b"start\n")
        words = ("compose", "up", "--wait", "--no-build", "--force-recreate", "vllm")
        docker(*words, keep_open=(pipe.fileno(),), TAG=tag, RESTART="no")

    def close(self) -> None:
        errors = self._cleaner.communicate(b"end\n")[1].decode(errors="replace").strip()
        if self._cleaner.returncode:
            raise GraftError(f"`docker compose rm` failed: {errors[-1000:]}")
