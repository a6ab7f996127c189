"""For each line "REF N" that it reads, promotes REF in a process that is killed after N steps.

A step is anything that changes the ledger, the repository or a replica. The files of a model's
code count as one. It prints each process's exit code.
"""

import itertools
import os
import signal
import sys

from vlops.core.project import Project
from vlops.ledger.chain import Ledger
from vlops.release.promotion import promote
from vlops.release.repository import Repository
from vlops.serving.client import Client

STEPS = [(Ledger, "append"), (Repository, "_write"), (Repository, "remove")]
STEPS += [(Client, "load"), (Client, "unload")]


def doom(function, counter, last):
    def doomed(self, name, *args):
        result = function(self, name, *args)
        is_step = not name.endswith(".py") or name.endswith("/model.py")
        if is_step and next(counter) == last:
            os.kill(os.getpid(), signal.SIGKILL)
        return result

    return doomed


if __name__ == "__main__":
    for line in sys.stdin:
        ref, last = line.split()
        if not (child := os.fork()):
            counter = itertools.count(1)
            for owner, name in STEPS:
                setattr(owner, name, doom(getattr(owner, name), counter, int(last)))
            promote(Project.find(sys.argv[1]), ref, "prod", waiver="a drill")
            os._exit(0)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
