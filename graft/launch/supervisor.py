"""Run a server, and fail if it ends when nobody has stopped it.

vLLM exits with 0 once its engine has died, which Docker's restart policy would take for success.
"""

import signal
import subprocess
import sys


def supervise(command: list[str]) -> int:
    server, is_stopped = subprocess.Popen(command), False

    def stop(number: int, frame: object) -> None:
        nonlocal is_stopped
        is_stopped = True
        server.send_signal(number)

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, stop)
    code = server.wait()
    if code == 0 and not is_stopped:
        print("graft: vLLM has ended by itself. Its log above says why.", file=sys.stderr)
        return 1
    return code if code >= 0 else 128 - code  # as a shell reports a signal


if __name__ == "__main__":
    sys.exit(supervise(sys.argv[1:]))
