"""A small process beside the command and its script, which passes the command's signals on.

A signal that was sent to the command alone must reach the script. One that was sent to the whole
process group, as Ctrl-C is, has reached it already, and a second might break off its last save.
Only a third process in the group can tell the two apart, by whether it got the signal too.

It is run as a file, with those signals blocked. Its input is the script's process id, and then the
number of each signal that the command gets, a line for each.
"""

import contextlib
import os
import signal
import sys
import time

_DELAY = 0.02
"""A job scheduler may signal each process in turn, which takes a moment."""


def main() -> None:
    numbers = map(int, sys.stdin)
    script = next(numbers, None)
    if script is None:
        return
    with contextlib.suppress(ProcessLookupError):
        for number in numbers:
            time.sleep(_DELAY)
            if number in signal.sigpending():
                signal.sigwait([number])
            else:
                os.kill(script, number)
        # The command ends this process when the script has ended. So it was killed itself.
        os.kill(script, signal.SIGKILL)


if __name__ == "__main__":
    main()
