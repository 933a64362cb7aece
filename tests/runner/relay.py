"""A bad line: `relay.py PERIOD COMMAND...` harms one byte in PERIOD, in each direction.

It flips a bit of one and drops the next, at seeded places, and logs each on standard error.
"""

import itertools
import os
import random
import subprocess
import sys
import threading


def carry(source, target, direction, period):
    rng, harms = random.Random(direction), itertools.cycle(["flipped", "dropped"])
    ahead = rng.randrange(period)
    while data := bytearray(os.read(source, 65536)):
        while ahead < len(data):
            harm = next(harms)
            data[ahead : ahead + 1] = [data[ahead] ^ 1 << rng.randrange(8)] * (harm == "flipped")
            os.write(2, f"{direction} {harm}\n".encode())
            ahead += rng.randrange(1, 2 * period)
        ahead -= len(data)
        while data:
            del data[: os.write(target, data)]


if __name__ == "__main__":
    period = int(sys.argv[1])
    child = subprocess.Popen(sys.argv[2:], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    threading.Thread(
        target=carry, args=(0, child.stdin.fileno(), "in", period), daemon=True
    ).start()
    carry(child.stdout.fileno(), 1, "out", period)
