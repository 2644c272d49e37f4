"""Runs a command, sends its output to stderr, and prints its seconds and peak megabytes.

On Linux a child's peak memory starts from its parent's, so a benchmark starts its commands through this small process.
"""

import resource
import subprocess
import sys
import time

start = time.perf_counter()
status = subprocess.call(sys.argv[1:], stdout=sys.stderr)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e6)
sys.exit(status)
