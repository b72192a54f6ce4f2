"""Neighbours that keep the scheduler busy."""

import time

from benchmarks.neighbours.neighbour import Neighbour


def idle(site, seconds):
    time.sleep(seconds)


NEIGHBOURS = [Neighbour("Does nothing for {} s", idle, (10,))]
