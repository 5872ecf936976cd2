"""The record in which kernels leave a bad index, and the error that the next read raises for it."""

import threading
from typing import Any

import numpy as np

from tensorproof.backends.cuda.arguments import encoded
from tensorproof.backends.cuda.runtime import Runtime
from tensorproof.kernels.errors import IndexUser, OutOfRangeError

_FIELDS = 4


class BadIndexRecord:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._memory = runtime.allocate(8 * _FIELDS)
        self._users: list[IndexUser] = []
        self._checkers: dict[IndexUser, Any] = {}
        self._lock = threading.Lock()
        self.may_be_set = False
        """Set after each launch that checks indices. It spares other reads a second transfer."""
        self._clear()

    def checker(self, user: IndexUser) -> Any:
        """The `IndexChecker` argument of a kernel that checks the indices of `user`."""
        if user not in self._checkers:
            with self._lock:
                self._users.append(user)
                self._checkers[user] = encoded((self._memory.ptr, len(self._users)))
        return self._checkers[user]

    def check(self) -> None:
        """Raise for the first bad index since the last check, if there was one."""
        with self._lock:
            if not self.may_be_set:
                return
            self.may_be_set = False
            record = np.empty(_FIELDS, np.uint64)
            self._runtime.download(self._memory.ptr, record)
            user, value, size, is_signed = map(int, record)
            if user:
                self._clear()
                value = int(record.view(np.int64)[1]) if is_signed else value
                raise OutOfRangeError(value, size, self._users[user - 1])

    def _clear(self) -> None:
        self._runtime.upload(self._memory.ptr, np.zeros(_FIELDS, np.uint64))
