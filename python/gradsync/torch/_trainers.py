"""Lets a trainer's loop outlive a lost rank, without any survivor repeating anything.

A survivor waits inside the collective that failed, and makes it again. The replacement gets the
weights and a journal of the present step. It enters the loop at that step's start, takes the
results of the job's collectives from the journal, and so reaches the place where the others wait.

The ranks share their own state, such as their generators', a few times in a step. One of those
times lies between the exchange and the update. So if any rank has updated, all can. The
replacement's step is then moot: it keeps the loop's counters right, and changes no weight.
"""

from __future__ import annotations

import collections
import contextlib
import logging
import pickle
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import torch
from torch.optim import Optimizer

from gradsync import GroupFailed, Refused
from gradsync.torch._broadcasts import broadcast_blob
from gradsync.torch._data_parallel import DataParallel, replica_of
from gradsync.torch._holders import Outline, Staged, WholeModule, receive
from gradsync.torch._job import ALL_LOST, Job
from gradsync.torch._job_replica import JobReplica
from gradsync.torch._journal import Call, Entry, Journal
from gradsync.torch._own_state import ChangingBuffers, Generators, pack, unpack

_Result = TypeVar("_Result")
_SHARE = "the ranks' own state"
_HAS_HOOKED = "the hooks before a forward pass"


def refuse(settings: dict[str, Any]) -> None:
    """`settings` tells for each whether it is in use."""
    if used := [name for name, is_used in settings.items() if is_used]:
        raise Refused(
            f"a lost rank cannot be replaced with {', or with '.join(used)}; change that, or start "
            "the job without --restarts and --min-ranks",
            "UNSUPPORTED",
        )


def refuse_to_start_again(how_to_resume: str) -> None:
    raise Refused(
        "every rank was lost, and starting again would overwrite the job's checkpoints; "
        f"{how_to_resume}",
        "ORDER",
    )


@dataclass
class Hook:
    """A callback or a save that this rank has been through."""

    end: int = 0  # the position after it
    was_begun: bool = False  # every rank is known to have reached it
    outcome: Any = None


class Loop(Protocol):
    """A trainer's state, apart from its model, optimiser, schedulers and loss scaler."""

    def progress(self) -> Any:
        """The counters, which are the same on all ranks, as a step begins. It must be quick."""

    def own_state(self, in_step: bool) -> Any:
        """What is particular to this rank. `in_step` holds as a step begins, and at its update."""

    def load_own_state(self, state: Any) -> None: ...

    def state_dict(self) -> Any:
        """The rest. It is read only after a loss, wherever the loop then is."""

    def load_state_dict(self, state: Any) -> None: ...


class _Settings:
    """An optimiser's rates and the like, without its state."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer

    def state_dict(self) -> list[dict[str, Any]]:
        groups = self._optimizer.param_groups
        return [{k: v for k, v in group.items() if k != "params"} for group in groups]

    def load_state_dict(self, state: list[dict[str, Any]]) -> None:
        for group, settings in zip(self._optimizer.param_groups, state, strict=True):
            group.update(settings)


class Recovery:
    """Serves one run of a training loop. Every method is collective, unless it says otherwise."""

    def __init__(
        self, job: Job, model: DataParallel, optimizer: Optimizer, others: Sequence[Any], loop: Loop
    ) -> None:
        """`others` are the schedulers and the loss scaler."""
        self._job, self._loop, self._others = job, loop, [_Settings(optimizer), *others]
        replica = replica_of(model)
        assert isinstance(replica, JobReplica)
        self._replica = replica
        self._steps, options = replica.steps, replica.options
        refuse(
            {
                "sync_every or hold_updates": replica.steps.gradients.spans_steps,
                f"wire={options.get('wire')}": options.get("wire") in ("int8", "low_rank"),
                type(optimizer).__name__: isinstance(optimizer, torch.optim.LBFGS)
                or type(optimizer).__module__.startswith("torch.distributed"),
            }
        )
        self._device = model.device
        self._holders = [WholeModule(model.module), optimizer, *self._others, loop]
        self._generators = Generators(model.device)
        self._journal = Journal()
        self._position = 0  # of this rank's next collective
        self._drawing: set[str] = set()  # the hooks that have drawn random numbers
        self._weights: list[tuple[torch.Tensor, torch.Tensor]] = []  # as a replacement got them
        self._times: collections.Counter[Any] = collections.Counter()
        self._shared: list[bytes] = []
        self._to_verify: int | None = None  # the source of a recovery, until a step has begun
        self._is_later_run = job.has_begun and not job.is_newcomer
        # These hold for a replacement: until its first step begins, and until its second does.
        self.is_entering = self.is_catching_up = job.is_newcomer
        if job.is_newcomer:
            self._recover()
            self._steps.is_moot = self._journal.after_update is not None
            job.route = self._answer_alone
            self._weights = [(each, each.data.to("cpu", copy=True)) for each in model.parameters()]
        job.begin()
        self._buffers = ChangingBuffers(model.module, replica.members.buffers)

    # These are not collective.

    @property
    def progress(self) -> Any:
        """For a replacement: the loop's, as the step began that it must enter."""
        return unpack(self._journal.progress, self._device)

    @property
    def is_behind(self) -> bool:
        """The lost rank got beyond this point, since it took part in a later collective."""
        return self.is_catching_up and self._position < self._journal.end

    @property
    def position(self) -> int:
        """How many collectives this rank has been through."""
        return self._position

    @property
    def has_updated(self) -> bool:
        return self._journal.after_update is not None and not self.is_moot

    @property
    def is_moot(self) -> bool:
        return self._steps.is_moot

    @property
    def notes(self) -> dict[Any, Any]:
        """For the adapter. They last for a step, and a replacement gets a survivor's."""
        return self._journal.outcomes

    def note_gap(self, cause: str) -> None:
        """A rank that is lost in this step cannot be replaced."""
        self._journal.gap = cause

    def random_state(self) -> bytes:
        return self._generators.state_dict()

    def skip_batches(
        self, start: Callable[[Any], Iterator[Any]], count: int, in_last_step: int
    ) -> None:
        """Reads the epoch's batches again, since loaders prefetch, and draw random numbers.

        `start` gets the `at_epoch` of the epoch's first step, and gives the iterator.
        """
        journal, seat, job = self._journal, self._job.seat, self._job
        job.route = lambda call: self._answer_alone(call, keeps_own=True)
        generators, _, at_epoch, _ = pickle.loads(journal.at_epoch[seat])
        if at_epoch:
            self._generators.load_state_dict(at_epoch)
        batches = start(at_epoch)
        self._generators.load_state_dict(generators)
        for index in range(count):
            if index == count - in_last_step:
                self._generators.load_state_dict(pickle.loads(journal.at_last_step[seat])[0])
            next(batches)
        job.route = self._answer_alone

    def is_over(self, name: str, hook: Hook) -> bool:
        """Whether a replacement leaves out a hook that a survivor has been through.

        A later collective shows that the lost rank completed it. Without one, that rank may have
        died inside the hook that came straight after the last collective. Such a hook is cut short
        and not doubled, unless leaving it out would change the random numbers.
        """
        return hook.end < self._journal.end or (hook.was_begun and name not in self._drawing)

    @contextlib.contextmanager
    def watching(self, name: str, *, follows_collective: bool) -> Iterator[Hook]:
        """Notes what is_over must know of the hook that runs inside."""
        hook, before = Hook(), self.random_state() if follows_collective else None
        yield hook
        hook.end, hook.was_begun = self._position, follows_collective
        if before and before != self.random_state():
            self._drawing.add(name)

    def once(
        self,
        name: str,
        action: Callable[[], _Result],
        *,
        follows_collective: bool = False,
        repeats: bool = False,
    ) -> _Result:
        """A replacement takes a survivor's outcome, if the action is over."""
        self._times[name, self._position] += 1
        key = name, self._position, self._times[name, self._position]
        hook = self.notes.get(key) if self.is_catching_up and not repeats else None
        if hook and self.is_over(name, hook):
            while self._position < hook.end:
                self._take_entry()
        else:
            with self.watching(name, follows_collective=follows_collective) as hook:
                hook.outcome = action()
            self.notes[key] = hook
        outcome: _Result = hook.outcome
        return outcome

    def after_first_hooks(self) -> None:
        """Comes before a forward pass. A survivor's weights show what such hooks have done."""
        if self.notes.get(_HAS_HOOKED):
            self._undo_hooks()
        self.notes[_HAS_HOOKED] = self.notes.get(_HAS_HOOKED) or not self.is_catching_up

    def _undo_hooks(self) -> None:
        for parameter, weights in self._weights:
            parameter.data.copy_(weights)

    # The loop calls these.

    def begin_step(self, is_first_of_epoch: bool, at_epoch: bytes | None = None) -> None:
        """Comes before the step's batches are read. `at_epoch` is an earlier random_state()."""
        if self.is_entering or self._steps.recover is None:
            self._steps.retry_with(self._recover)
            self._replica.shares_buffers = self._take_first_ranks_buffers
            self._job.route = self._route
        if self.is_entering:
            self.share()
            self._undo_hooks()
            self.is_entering = False
            return
        if self._position < self._journal.end:
            self.share()
        else:
            at_epoch = at_epoch if is_first_of_epoch else None
            self.share(verifies=True, in_step=True, at_epoch=at_epoch)
            self._to_verify = None
        old, first = self._journal, self._position - 1
        self._journal = Journal(
            first,
            old.entries[first - old.first :],
            gap="an earlier run of training behind it" if self._is_later_run else "",
            progress=pack(self._loop.progress()),
            at_epoch=self._shared if is_first_of_epoch else old.at_epoch,
            at_last_step=(old.entries[0].results or []) if old.progress else [],
        )
        self._times.clear()
        self._steps.begin_step()
        self.is_catching_up = False

    def before_update(self) -> None:
        """Comes after the step's exchange."""
        self._weights = []
        self._buffers.find_changes()
        self.share(in_step=True)

    def after_update(self, outcome: Any = None) -> Any:
        """Comes before the schedulers' step. Returns the `outcome` of the real update."""
        if self.is_moot:
            assert self._journal.after_update is not None
            states, outcome = unpack(self._journal.after_update, self._device)
            for holder, state in zip(self._others, states, strict=True):
                holder.load_state_dict(state)
            self._steps.is_moot = False
        else:
            states = [holder.state_dict() for holder in self._others]
            self._journal.after_update = pack((states, outcome))
            self._steps.note_order()
        return outcome

    def share(
        self, *, verifies: bool = False, in_step: bool = False, at_epoch: bytes | None = None
    ) -> None:
        """Gives all ranks this one's own state, and so shows that it has come this far."""
        if self._steps.recover is None:
            return
        own = None
        while self._position == self._journal.end:
            own = own or pack((self._loop.own_state(in_step), self._buffers.state_dict()))
            try:
                if verifies and self._to_verify is not None:
                    self._verify(self._to_verify)
                blobs = self._job.all_gather(
                    pickle.dumps((self.random_state(), own, at_epoch, self._drawing))
                )
                self._journal.entries.append(Entry(_SHARE, blobs))
                self._shared, self._position = blobs, self._position + 1
                return
            except GroupFailed:
                self._recover()
        if self._take_entry().name != _SHARE:
            self._diverge("no collective")

    def end(self) -> None:
        self.share(verifies=True)
        self.close()

    def close(self) -> None:
        """Not collective. From here on a lost rank ends the job."""
        self._steps.retry_with(None)
        self._job.route = self._replica.shares_buffers = None

    # Collectives

    def _take_entry(self) -> Entry:
        entry = self._journal.entries[self._position - self._journal.first]
        self._position += 1
        if entry.name == _SHARE and entry.results:
            self._shared = entry.results
            if self.is_catching_up:
                generators, own, _, drawing = pickle.loads(self._shared[self._job.seat])
                self._generators.load_state_dict(generators)
                self._drawing |= drawing
                state, buffers = unpack(own, self._device)
                self._loop.load_own_state(state)
                self._buffers.load_state_dict(buffers)
        return entry

    def _take_first_ranks_buffers(self) -> None:
        """Takes the place of the wrapper's broadcast, which the journal would lack."""
        if self._job.seat != 0:
            own = pickle.loads(self._shared[0])[1]
            self._buffers.load_state_dict(unpack(own, self._device)[1])

    def _route(self, call: Call) -> Any:
        if not call.is_recordable:
            self._journal.gap = str(call)
            return call.start()
        given = [*call.inputs, *(() if call.name == "all_gather" else call.outputs)]
        with torch.inference_mode():
            copies = [tensor.clone() for tensor in given]
        while self._position == self._journal.end:
            try:
                work = call.complete()
                self._journal.record(call)
                self._position += 1
                return work
            except GroupFailed:
                self._recover()
            with torch.inference_mode():
                for tensor, copy in zip(given, copies, strict=True):
                    tensor.copy_(copy)
        if not self._take_entry().answer(call):
            self._diverge(str(call))
        return call.finished()

    def _answer_alone(self, call: Call, keeps_own: bool = False) -> Any:
        """Before a replacement's first step. Loaders broadcast a seed that they have already."""
        if call.name != "barrier" and not (keeps_own and call.name == "broadcast"):
            self._job.end(f"a lost rank cannot be replaced if an epoch starts with {call}")
        return call.finished()

    def _diverge(self, made: str) -> None:
        entry = self._journal.entries[self._position - 1 - self._journal.first]
        expected = "none" if entry.name == _SHARE else entry.name
        self._job.end(
            f"a replacement made {made} where the lost rank had made {expected}, or one of another "
            "size; the program's collectives must not depend on state that a checkpoint would lack"
        )

    # Recovery

    def _recover(self) -> None:
        with torch.inference_mode(False), torch.no_grad():  # an evaluation may be under way
            self._job.recover(self._resume, needs_every_seat=True)

    def _resume(self) -> None:
        job, journal, group = self._job, self._journal, self._job.group
        has_state = bool(journal.progress)
        own = has_state, self._position, not self.is_catching_up, -job.seat
        merits, gaps = zip(*job.all_gather_objects((own, journal.gap)), strict=True)
        source = merits.index(max(merits))
        if not merits[source][0]:
            job.end(f"{ALL_LOST}, or a rank was lost before the first step")
        if any(gaps):
            job.end(f"a rank was lost, and cannot be replaced in a step with {max(gaps)}")
        about = journal, self._drawing, self._steps.order, self._replica.trainable()
        sent = pickle.dumps(about) if group.rank == source else b""
        theirs, drawing, order, trainable = pickle.loads(broadcast_blob(group, sent, source))
        if not has_state:
            self._replica.make_trainable(trainable)
        staged = self._fetch(self._holders, source, loads=not has_state)
        self._replica.connect(order)
        group.barrier()
        self._load(staged)
        self._steps.order, self._to_verify = order, source
        if not has_state:
            self._journal, self._position, self._drawing = theirs, theirs.first, drawing
            logging.getLogger("gradsync").warning("gradsync: rank %d has been replaced", job.seat)
            return
        if self._position < theirs.first:
            job.end("a rank has come back after the job had gone on without it")
        del journal.entries[self._position - journal.first :]
        journal.entries += theirs.entries[self._position - theirs.first :]
        self._steps.resume(repeats=theirs.first == journal.first and theirs.after_update is None)

    def _fetch(self, holders: list[Any], source: int, loads: bool) -> list[tuple[Any, Staged]]:
        group, device = self._job.group, self._job.device
        staged = ((each, receive(group, device, Outline(each), source, loads)) for each in holders)
        return [(holder, state) for holder, state in staged if state]

    def _load(self, staged: list[tuple[Any, Staged]]) -> None:
        for holder, state in staged:
            state.load_into(holder, self._device)

    def _verify(self, source: int) -> None:
        """A replacement has repeated some hooks, which may have changed what all ranks share."""
        comparison = self._replica.compare()
        holders = [*self._others, self._loop] if comparison else self._holders
        staged = self._fetch(holders, source, loads=self.is_catching_up)
        self._job.group.barrier()
        self._load(staged)
        if not comparison and self.is_catching_up:
            warnings.warn(
                "this replacement has repeated a hook that changes the weights, so it has taken "
                f"them again; what it computed in between may be off: {comparison.difference}",
                stacklevel=2,
            )
