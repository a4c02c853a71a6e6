"""How the follower launches an attempt that its backend has never heard of."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..backends import Backend, Status
from ..errors import Refused
from ..runtime.frameworks.engines.tls_identity import identity_variables
from ..runtime.protocol.launch import Launch
from ..status.attempt_state import AttemptState
from ..store.attempts import AttemptFolder
from .state_writer import StateWriter


class MissingSecret(BaseException):
    """This follower was not given a secret that it needs. One that a later reader starts may be."""


class _Cancelled(BaseException):
    """Ends a long upload. Not an `Exception`, so that no library takes it for a reason to try again."""


class AttemptSender:
    def __init__(
        self,
        attempt: AttemptFolder,
        backend: Backend[Any],
        secrets: Mapping[str, str],
        course: AttemptState,
        saver: StateWriter,
    ) -> None:
        self._attempt, self._folder, self._backend = attempt, attempt.job, backend
        self._secrets = {name: secrets[name] for name in attempt.job.record.secret_names if name in secrets}
        self._course, self._saver = course, saver
        self._needs_trial = backend.remote and not attempt.number
        self._verdict: Status | None = None

    def send(self) -> Status | None:
        """A status only if the job ends here, unsent."""
        self._verdict = self._verdict or self._try()
        return self._verdict

    def _try(self) -> Status | None:
        record = self._folder.record
        if self._attempt.sent.exists():
            return Status(finished=True, error=f"the {record.backend} backend no longer knows the job")
        try:
            self._progress("")
            if lacking := [name for name in record.secret_names if name not in self._secrets]:
                raise MissingSecret(", ".join(lacking))
            if self._needs_trial and not self._loads():
                return Status(finished=True)
            self._needs_trial = False
            paths = self._attempt.paths
            secrets = {**self._secrets, **identity_variables(Launch.read(paths.launch))}
            self._backend.submit(paths, self._attempt.request, secrets, self._progress)
        except _Cancelled:
            return Status(finished=True)
        except Refused as error:
            return Status(finished=True, error=f"the job could not be launched. {error}")
        return None

    def _loads(self) -> bool:
        from .load_check import try_loading

        if failure := try_loading(
            self._folder.paths, self._secrets, lambda: self._progress("checking the bundle")
        ):
            self._course.fail(failure.summary, failure.hint, failure.traceback)
        return not failure

    def _progress(self, activity: str) -> None:
        if self._folder.check_cancelled():
            raise _Cancelled
        if activity:
            self._saver.keep_up(activity)
