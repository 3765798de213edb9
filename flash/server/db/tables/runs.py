"""Runs, and all that belongs to them."""

from datetime import datetime
from typing import Any

from sqlalchemy import JSON, BigInteger, ForeignKey, Index, Integer, UniqueConstraint, bindparam, false, select
from sqlalchemy.orm import Mapped, Session, mapped_column, relationship

from flash.core.accounts import OPERATORS
from flash.core.gang import GangState
from flash.core.machines import Placement
from flash.core.states import AttemptState, MachineState, Reason, RunState
from flash.core.wire import JobKind
from flash.server.db.columns import Base, now


class PlaneRow(Base):
    """One row. Its random id is in the name of every machine, which tells this server's from anyone else's."""

    __tablename__ = "plane"

    id: Mapped[str] = mapped_column(primary_key=True)
    lease: Mapped[str | None]
    """The replica that runs the reconciler, and a count of its renewals."""
    sealed_id: Mapped[str | None]
    """The id, encrypted, by which a replica knows that it has the right key."""
    needs_secret_key: Mapped[bool] = mapped_column(server_default=false())
    """Whether that key was last given as FLASH_SECRET_KEY."""
    artifacts_url: Mapped[str | None]
    keep_checkpoint_days: Mapped[float | None]
    """The last FLASH_KEEP_CHECKPOINT_DAYS that a replica was started with."""
    retention_unknown_until: Mapped[datetime | None]
    """Runs up to this time may have had a longer retention, which was not stored. They are not pruned until it is."""


class RunRow(Base):
    """A job of any kind."""

    __tablename__ = "runs"
    __table_args__ = (
        Index("ix_runs_org", "org", "created_at", "id"),
        Index("ix_runs_project", "org", "project", "created_at", "id"),
        Index("ix_runs_idempotency_key", "idempotency_key", "org", unique=True),
    )

    id: Mapped[str] = mapped_column(primary_key=True)
    org: Mapped[str] = mapped_column(server_default=OPERATORS)
    kind: Mapped[JobKind] = mapped_column(default=JobKind.TRAINING, server_default=JobKind.TRAINING)
    project: Mapped[str | None]
    spec: Mapped[dict[str, Any]]
    package: Mapped[str] = mapped_column(default="")
    """Empty for a job without code or data."""
    device: Mapped[str | None]
    state: Mapped[RunState] = mapped_column(default=RunState.QUEUED, index=True)
    reason: Mapped[Reason | None]
    message: Mapped[str | None]
    retries: Mapped[int] = mapped_column(default=0)
    step: Mapped[int] = mapped_column(default=0)
    steps: Mapped[int | None]
    progress: Mapped[dict[str, Any] | None]
    latest_metrics: Mapped[dict[str, Any] | None]
    verdict: Mapped[dict[str, Any] | None]
    verdict_files: Mapped[dict[str, Any]] = mapped_column(default=dict)
    created_at: Mapped[datetime] = mapped_column(default=now)
    ended_at: Mapped[datetime | None]
    providers: Mapped[list[Any]] = mapped_column(server_default='["local"]')
    profile: Mapped[dict[str, Any] | None] = mapped_column(deferred=True)
    hf_token: Mapped[str | None]
    """Encrypted."""
    waiting: Mapped[str | None]
    out_of_memory: Mapped[list[Any]] = mapped_column(server_default="[]")
    """The Placements that ran out."""
    resumed_at: Mapped[datetime | None]
    allowance: Mapped[dict[str, Any]] = mapped_column(server_default="{}")
    """Caps that replace the spec's, and the basis of its default caps."""
    counted_from: Mapped[int] = mapped_column(server_default="1")
    """The first attempt since the run was last resumed. Earlier ones do not count against its caps."""
    folders: Mapped[dict[str, Any]] = mapped_column(server_default="{}", deferred=True)
    adapts_experts: Mapped[bool] = mapped_column(default=True, server_default=false())
    """False for a run that revision 0009 stored, whose new adapter leaves a mixture's routed experts out."""
    idempotency_key: Mapped[str | None]
    request_digest: Mapped[str | None]
    deleted_at: Mapped[datetime | None]
    """From then on it is only a line of the bill."""
    serves: Mapped[str | None]
    """For a serving job: the `base` of the deployments that it can serve."""
    warnings: Mapped[list[Any]] = mapped_column(default=list, server_default="[]")
    best: Mapped[dict[str, Any] | None]
    followed_at: Mapped[datetime | None] = mapped_column(index=True)
    """When its follower last renewed its lease. Only for a run that is cancelled once that follower is gone."""
    apportioned_usd: Mapped[float] = mapped_column(default=0.0, server_default="0")
    """For a serving job: how much of its bill has been shared out among its deployments."""
    wandb_url: Mapped[str | None]
    evaluation: Mapped[dict[str, Any] | None]
    prediction: Mapped[dict[str, Any] | None]
    sweep: Mapped[dict[str, Any] | None]
    trial_of: Mapped[str | None] = mapped_column(index=True)
    """The sweep whose machine trains it. It is never given one of its own."""

    attempts: Mapped[list["AttemptRow"]] = relationship(back_populates="run", order_by="AttemptRow.number")
    checkpoints: Mapped[list["CheckpointRow"]] = relationship(back_populates="run", order_by="CheckpointRow.step")
    secrets: Mapped[list["SecretRow"]] = relationship(cascade="all, delete-orphan")
    _trials: Mapped[list["RunRow"]] = relationship(
        primaryjoin="RunRow.id == remote(foreign(RunRow.trial_of))", order_by="RunRow.id", viewonly=True
    )

    @property
    def trials(self) -> list["RunRow"]:
        """A sweep's. Any other job has none, and costs no query."""
        return self._trials if self.kind is JobKind.SWEEP and self.sweep else []

    @property
    def saved_step(self) -> int:
        """That of its latest checkpoint, or 0. A sweep counts the saved steps of all its trials."""
        return sum(one.checkpoints[-1].step for one in (self, *self.trials) if one.checkpoints)


class SecretRow(Base):
    """Kept until its run is done, since one that failed or was cancelled may be resumed."""

    __tablename__ = "secrets"

    run_id: Mapped[str] = mapped_column(ForeignKey("runs.id"), primary_key=True)
    name: Mapped[str] = mapped_column(primary_key=True)
    value: Mapped[str]
    """Encrypted."""


class SourceRow(Base):
    """A checkpoint that a run starts from or is taught by."""

    __tablename__ = "sources"

    run_id: Mapped[str] = mapped_column(ForeignKey("runs.id"), primary_key=True)
    source: Mapped[str] = mapped_column(primary_key=True, index=True)
    step: Mapped[int] = mapped_column(primary_key=True)


class EnvironmentRow(Base):
    """One version of a pushed environment. No run refers to it: each has a copy in its package."""

    __tablename__ = "environments"

    org: Mapped[str] = mapped_column(primary_key=True, server_default=OPERATORS)
    name: Mapped[str] = mapped_column(primary_key=True)
    digest: Mapped[str] = mapped_column(primary_key=True)
    archive: Mapped[str]
    entry: Mapped[str]
    file_count: Mapped[int]
    size: Mapped[int]
    project: Mapped[str | None]
    pushed_at: Mapped[datetime]


class AttemptRow(Base):
    """One try at a job, on one machine."""

    __tablename__ = "attempts"
    __table_args__ = (UniqueConstraint("run_id", "number"),)

    id: Mapped[int] = mapped_column(primary_key=True)
    run_id: Mapped[str] = mapped_column(ForeignKey("runs.id"))
    number: Mapped[int]
    token_hash: Mapped[str] = mapped_column(unique=True)
    state: Mapped[AttemptState] = mapped_column(default=AttemptState.STARTING, index=True)
    reason: Mapped[Reason | None]
    message: Mapped[str | None]
    from_step: Mapped[int]
    events_received: Mapped[int] = mapped_column(default=0)
    started_at: Mapped[datetime] = mapped_column(default=now)
    heard_at: Mapped[datetime] = mapped_column(default=now)
    stop_asked_at: Mapped[datetime | None]
    ended_at: Mapped[datetime | None]
    cap: Mapped[Reason | None]
    """The cap for which the stop was asked. Without one, the run was cancelled."""
    check_at: Mapped[datetime | None]
    """When its caps must next be looked at. None is at once."""
    log_bytes: Mapped[float] = mapped_column(server_default="0")
    """By how much its log was ahead of the allowed rate at `heard_at`."""
    teacher_usd: Mapped[float] = mapped_column(default=0.0, server_default="0")
    """Paid to a teacher's API with the user's own key, so it counts against the run's cap but is not in the ledger."""
    judge_usd: Mapped[float] = mapped_column(default=0.0, server_default="0")
    """The same for a judge."""
    replica_url: Mapped[str | None]
    """For a serving job: the replica to which its worker has last opened a tunnel."""
    stock_number: Mapped[int] = mapped_column(default=0, server_default="0")
    """For a serving job: the number of its last heartbeat."""
    gang: Mapped[dict[str, Any] | None]
    """On several machines: what they have told each other, as a GangState."""
    offline_until: Mapped[datetime | None]
    """When it reaches the caps that its worker was last given, to keep while the server is away."""
    silent_since: Mapped[datetime | None]
    """If its last report ended a long silence: when that began. The report may have been long on its way."""

    run: Mapped[RunRow] = relationship(back_populates="attempts")
    machine: Mapped["MachineRow"] = relationship(back_populates="attempt")

    @property
    def failed_host(self) -> str | None:
        """That of the node that took its gang down, if that is known."""
        rank = GangState.model_validate(self.gang or {}).failed_node
        return None if rank is None else self.machine.placed.offer.hosts[rank]


class MachineRow(Base):
    """Committed before the provider is called, and closed only when the provider no longer lists it.

    When the machine goes to another run, so does this row, and the earlier attempt gets a closed one with its bill.
    """

    __tablename__ = "machines"
    __table_args__ = (Index("ix_machines_ended_at", "ended_at", "org"),)

    name: Mapped[str] = mapped_column(primary_key=True)
    org: Mapped[str] = mapped_column(server_default=OPERATORS)
    cards: Mapped[int] = mapped_column(server_default="1")
    cost_usd: Mapped[float | None]
    """Of its charges, once it is gone, so that a month can be added up in the database."""
    billing_checks: Mapped[int] = mapped_column(default=0, server_default="0")
    """How often its cloud's billing API has been asked about it."""
    is_reconciled: Mapped[bool] = mapped_column(default=False, server_default=false())
    """Whether its charges add up to what that API has said."""
    attempt_id: Mapped[int] = mapped_column(ForeignKey("attempts.id"), index=True)
    provider: Mapped[str]
    hourly_usd: Mapped[float]
    """While it runs."""
    state: Mapped[MachineState] = mapped_column(default=MachineState.REQUESTED, index=True)
    reason: Mapped[Reason | None]
    created_at: Mapped[datetime] = mapped_column(default=now)
    ended_at: Mapped[datetime | None]
    placement: Mapped[dict[str, Any]] = mapped_column(nullable=True)
    """Always set, although the column allows null."""
    billing_seconds: Mapped[int] = mapped_column(server_default="1")
    missing_since: Mapped[datetime | None]
    """The first of the latest listings, all of which left it out."""
    problem: Mapped[str | None]
    build: Mapped[str | None]
    """The version of Flash and the image that it was started with."""
    kept_until: Mapped[datetime | None]
    """It is in the warm pool, waiting for another run. It is not ended until this is cleared."""
    next_token_hash: Mapped[str | None] = mapped_column(index=True)
    polled_at: Mapped[datetime | None]
    ssh_client_key: Mapped[str | None]
    """The private key, encrypted, with which the server dials it. It is dropped once the machine is gone."""
    ssh_host_key: Mapped[str | None]
    """The public key by which its sshd is known."""
    parked_at: Mapped[datetime | None]
    """When it stopped itself, with work that the server was not there to take."""

    attempt: Mapped[AttemptRow] = relationship(back_populates="machine")
    charges: Mapped[list["ChargeRow"]] = relationship(
        cascade="all, delete-orphan", order_by="ChargeRow.id", lazy="selectin"
    )

    @property
    def placed(self) -> Placement:
        return Placement.model_validate(self.placement)


class ChargeRow(Base):
    """A stretch of a machine's life at one rate."""

    __tablename__ = "charges"

    id: Mapped[int] = mapped_column(primary_key=True)
    machine_name: Mapped[str] = mapped_column(ForeignKey("machines.name"), index=True)
    instance: Mapped[str | None]
    """The provider's id, once it has been listed. A provider can make two machines of one order."""
    hourly_usd: Mapped[float]
    began_at: Mapped[datetime]
    ended_at: Mapped[datetime | None]


class CheckpointRow(Base):
    """The files that a run saved at a step."""

    __tablename__ = "checkpoints"

    run_id: Mapped[str] = mapped_column(ForeignKey("runs.id"), primary_key=True)
    step: Mapped[int] = mapped_column(primary_key=True)
    final: Mapped[bool]
    files: Mapped[dict[str, Any]]
    created_at: Mapped[datetime] = mapped_column(default=now)
    superseded_at: Mapped[datetime | None] = mapped_column(index=True)
    """When the next one was saved. None for one that is never pruned."""
    pruned: Mapped[bool] = mapped_column(server_default=false())

    run: Mapped[RunRow] = relationship(back_populates="checkpoints")


class StepRow(Base):
    """A step's metrics."""

    __tablename__ = "steps"

    run_id: Mapped[str] = mapped_column(ForeignKey("runs.id"), primary_key=True)
    step: Mapped[int] = mapped_column(primary_key=True)
    metrics: Mapped[dict[str, Any]]


class LogRow(Base):
    """A line of the log, or another event with its `data`."""

    __tablename__ = "logs"
    __table_args__ = (Index(None, "run_id", "id"),)

    id: Mapped[int] = mapped_column(BigInteger().with_variant(Integer, "sqlite"), primary_key=True)
    run_id: Mapped[str] = mapped_column(ForeignKey("runs.id"))
    time: Mapped[datetime] = mapped_column(default=now)
    level: Mapped[str]
    text: Mapped[str]
    kind: Mapped[str] = mapped_column(default="log", server_default="log")
    data: Mapped[dict[str, Any] | None] = mapped_column(JSON(none_as_null=True))


# Listed and not negated, so that an index finds these few among all that have ended.
OPEN = MachineRow.state.in_([state for state in MachineState if state is not MachineState.GONE])
LIVE = AttemptRow.state.in_([state for state in AttemptState if state is not AttemptState.ENDED])
# The warm pool. Unlike NOT NULL, the comparison is a range of its index.
KEPT = (MachineRow.state == MachineState.UP) & (MachineRow.next_token_hash > "")
_LOCKED = select(RunRow).where(RunRow.id == bindparam("run")).with_for_update(key_share=True)


def lock_run(session: Session, run_id: str) -> RunRow:
    """Locks a run's row. Call it before anything of the run is read in a transaction that changes it."""
    return session.scalars(_LOCKED, {"run": run_id}).one()


def lock_machine(session: Session, name: str) -> MachineRow:
    """Locks a machine, by locking its run."""
    owner = select(AttemptRow.run_id, AttemptRow.id).join(MachineRow).where(MachineRow.name == name)
    while True:
        run_id, attempt_id = session.execute(owner).one()
        lock_run(session, run_id)
        machine = session.get_one(MachineRow, name)
        if machine.attempt_id == attempt_id:
            return machine
        session.expire(machine)  # It went to another run meanwhile.
