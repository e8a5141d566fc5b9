"""Threads that take turns in a seeded order, and operations that finish some time after."""

import collections
import random
import threading

import numpy as np


class _Stopped(BaseException):
    """Another thread has failed."""


def current():
    thread = threading.current_thread()
    return thread if isinstance(thread, Thread) else None


class Thread(threading.Thread):
    """A warpgroup or a warp."""

    def __init__(self, machine, body, **place):
        super().__init__(name=str(place), daemon=True)
        self.machine, self.body, self.place = machine, body, place
        self.turn, self.ready, self.awaited = threading.Semaphore(0), lambda: True, None
        self.phases = collections.Counter()  # how often it has waited at each barrier
        # Unfinished work, oldest first. Each finishes as late as it may: when it is waited for.
        self.matmuls, self.stores, self.uncommitted, self.gathers = [], [], [], []
        machine.threads.append(self)

    def run(self):
        try:
            self._await_turn()
            with np.errstate(all="ignore"):
                self.body()
            assert not self.stores + self.uncommitted, f"{self.name} ends with stores under way"
        except BaseException as error:
            self.machine.errors.append(error)
        self.machine.threads.remove(self)
        self.machine.pass_turn()

    def wait(self, ready=lambda: True, awaited=None):
        self.ready, self.awaited = ready, awaited
        self.machine.pass_turn()
        self._await_turn()

    def _await_turn(self):
        assert self.turn.acquire(timeout=300)
        if self.machine.errors:
            raise _Stopped


class Machine:
    def __init__(self, seed):
        self.random, self.threads, self.errors = random.Random(seed), [], []
        self.under_way = []  # functions that finish a copy

    def run(self):
        threads = list(self.threads)
        # Unequal speeds let one thread get as far ahead of another as the barriers allow.
        self.speeds = {thread: 8 ** self.random.randrange(3) for thread in threads}
        for thread in threads:
            thread.start()
        self.pass_turn()
        for thread in threads:
            thread.join()
        if self.errors:
            raise self.errors[0]

    def pass_turn(self):
        try:
            ready = self._ready()
        except Exception as error:
            self.errors.append(error)
            ready = self.threads
        if ready:
            self.random.choices(ready, [self.speeds[t] for t in ready])[0].turn.release()

    def _ready(self):
        while not self.errors:
            ready = [thread for thread in self.threads if thread.ready()]
            if self.under_way and (not ready or self.random.random() < 0.1):
                self.under_way.pop(self.random.randrange(len(self.under_way)))()
                continue
            waits = {thread.name: thread.awaited for thread in self.threads}
            assert ready or not waits, f"deadlock: {waits}"
            return ready
        return self.threads
