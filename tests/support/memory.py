"""What this process holds."""

import gc
import mmap
import pathlib
import unittest


def resident_bytes():
    statm = pathlib.Path("/proc/self/statm")
    if not statm.exists():
        raise unittest.SkipTest("needs Linux")
    gc.collect()
    return int(statm.read_text().split()[1]) * mmap.PAGESIZE
