"""Imports torch and Lightning once, and runs each page in a fork of itself.

It reads a line for each page, with the page, a folder and a log file, and prints the exit status.
A fork ends as any program does, so exit handlers run.
"""

import gc
import json
import os
import sys
from pathlib import Path

import lightning  # noqa: F401
import torch._dynamo  # noqa: F401
from run_page import run_page

if __name__ == "__main__":
    gc.freeze()  # or each fork would go through all those objects as it ends
    for line in sys.stdin:
        page, folder, log = json.loads(line)
        fork = os.fork()
        if fork == 0:
            os.chdir(folder)
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), 1)
            os.dup2(1, 2)
            run_page(Path(page))
            break
        print(os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1]), flush=True)
