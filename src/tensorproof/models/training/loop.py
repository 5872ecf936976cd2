"""The steps of a run, with its evaluations and checkpoints between them."""

import hashlib
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from tensorproof.kernels.detours import timed_as
from tensorproof.kernels.scopes import Arguments
from tensorproof.models.training.checkpoint import Saved
from tensorproof.models.training.data import Batch, Corpus
from tensorproof.models.training.store import Record, Store
from tensorproof.models.training.trainer import DivergedError, Trainer

# The most held-out batches that are scored on the way, and at the end.
SAMPLED_BATCHES = 20
FINAL_BATCHES = 2000
# Past this, float32 cannot tell a loss from that loss plus one nat.
RUINOUS_LOSS = 2.0**24


@dataclass
class Run:
    """`export` writes the trained parameters into a folder, in the form in which they are used.

    `settings` is kept in each checkpoint as JSON, and comes back as `store.saved.settings`.
    """

    trainer: Trainer
    corpus: Corpus
    store: Store
    settings: Mapping[str, object]
    export: Callable[[Path], None]
    stop_asked: bool = False  # Set it, and the run saves and ends after the step in progress.

    def records(self) -> Generator[Record, None, None]:
        """Train, and give each line of the log. Step 0 has only the held-out loss."""
        trainer, hyper, ranks = self.trainer, self.trainer.hyper, self.trainer.ranks
        self._data = self.corpus.fingerprint()
        start = (self._data, hyper, self.store.saved and self.store.saved.step)
        are_alike = ranks.agree(hashlib.sha256(repr(start).encode()).digest())
        with ExitStack() as stack:
            with ranks.together():
                if not are_alike:
                    raise ValueError("every rank must see the same file, options and checkpoint")
                self._check()
                if ranks.is_first:
                    stack.enter_context(self.store.claimed())
                if self.store.saved:
                    self.store.restore(trainer)
            try:
                yield from self._begin()
                yield from self._steps()
            except DivergedError as error:
                if trainer.steps_taken == 0:  # which no rate has had a part in
                    raise
                raise DivergedError(self._with_way_on(error, "a lower `lr=` and ")) from error
            except OSError as error:
                raise OSError(self._with_way_on(error, "")) from error

    def _steps(self) -> Iterator[Record]:
        trainer, hyper = self.trainer, self.trainer.hyper
        ahead = None
        while trainer.steps_taken < hyper.steps:
            batches = self._next_batches()
            outcome, ahead = trainer.update(ahead or trainer.gradient(batches)), None
            record = {"step": trainer.steps_taken, **outcome._asdict()}
            record["tokens"] = sum(batch.tokens for batch in batches)
            is_last = trainer.steps_taken == hyper.steps
            if is_last or trainer.steps_taken % hyper.evaluate_every == 0:
                record |= self._held_out(FINAL_BATCHES if is_last else SAMPLED_BATCHES)
            self._write(self.store.log, record)
            stops = trainer.ranks.add_numbers(self.stop_asked) > 0
            if stops or is_last or trainer.steps_taken % hyper.save_every == 0:
                # Weights can be finite and yet ruined. Only those from which a step can be taken
                # replace the checkpoint.
                ahead = trainer.gradient(self._next_batches())
                self._require_sound(ahead.loss)
                self._save()
            yield record
            if stops:
                return

    def _require_sound(self, loss: float) -> None:
        if loss > RUINOUS_LOSS:
            with self.trainer.ranks.together():  # so that only one says it
                raise DivergedError(
                    f"the loss of step {self.trainer.steps_taken + 1} is {loss:.3g}, so the run "
                    "has diverged"
                )

    def _next_batches(self) -> list[Batch]:
        return self.corpus.training.for_step(self.trainer.hyper, self.trainer.steps_taken)

    def _with_way_on(self, error: Exception, remedy: str) -> str:
        if self.store.saved is None:
            return str(error)
        kept = f"{self.store.path} keeps the checkpoint of step {self.store.saved.step}"
        return f"{error}\n{kept}; go on from there with {remedy}`resume=True`"

    def _check(self) -> None:
        saved, hyper, ranks = self.store.saved, self.trainer.hyper, self.trainer.ranks
        if saved and saved.data != self._data:
            raise ValueError(f"the run in {self.store.path} was trained on other data than this")
        if saved and saved.step > hyper.steps:
            raise ValueError(f"the run in {self.store.path} has taken {saved.step} steps already")
        if hyper.accumulate < ranks.count:
            raise ValueError(
                f"a step has {hyper.accumulate} batches, too few for {ranks.count} ranks; give "
                "`accumulate=1`, and a smaller `batch_size=` to keep the rows of a step"
            )

    def _begin(self) -> Iterator[Record]:
        self._save()
        self._write(self.store.rewind_log)
        if self.trainer.steps_taken == 0:
            record = {"step": 0, **self._held_out(SAMPLED_BATCHES)}
            self._write(self._log_first, record)
            yield record

    def _log_first(self, record: Record) -> None:
        if next(self.store.records(), None) is None:
            self.store.log(record)

    def _held_out(self, most: int) -> Record:
        rows = self.trainer.hyper.batch
        batches = self.corpus.held_out.spread(most * rows, rows)
        if not batches:
            return {}
        tokens = sum(batch.tokens for batch in batches)
        return {"held_out_loss": self.trainer.evaluate(batches), "held_out_tokens": tokens}

    def _save(self) -> None:
        trainer = self.trainer
        scale = trainer.loss_scale if trainer.is_scaled else None
        saved = Saved(trainer.steps_taken, scale, trainer.hyper, self._data, dict(self.settings))
        self._write(trainer.require_finite)
        timed_as("saving", self._write, self.store.save, trainer, saved, self.export)
        if not trainer.ranks.is_first:
            self.store.saved = saved

    def _write(self, action: Callable[[*Arguments], None], *arguments: *Arguments) -> None:
        with self.trainer.ranks.together():
            if self.trainer.ranks.is_first:
                action(*arguments)
