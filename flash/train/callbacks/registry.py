"""The callbacks of every run."""

from flash.core.wire import EPISODES_FILE
from flash.envs.judge.task import JudgedTask
from flash.train.callbacks.alerts import Alerts
from flash.train.callbacks.audit import AuditRecorder
from flash.train.callbacks.base import Callback, TrainingRun
from flash.train.callbacks.best_checkpoint import BestCheckpoint
from flash.train.callbacks.judge_spend import JudgeSpend
from flash.train.callbacks.metrics import MetricsLogger, RewardCurves
from flash.train.callbacks.probe import ProbeWriter
from flash.train.callbacks.provenance import ProvenanceWriter, provenance_of
from flash.train.callbacks.rollout_log import RolloutLog


def make_callbacks(run: TrainingRun) -> list[Callback]:
    """In the order in which they are called."""
    rollouts = run.components.rollouts
    task = rollouts.task if rollouts and run.spec.has_rollouts else None
    return [
        *([JudgeSpend(task.judge.api)] if isinstance(task, JudgedTask) else []),
        AuditRecorder(run),
        RolloutLog(run.workspace.root / EPISODES_FILE, run.secrets),
        RewardCurves(run.reporter),
        Alerts(run.spec, run.data.steps, run.reporter, run.state.watch),
        BestCheckpoint(run),
        ProbeWriter(run.renderer, run.components.backend),
        ProvenanceWriter(provenance_of(run.spec, run.workspace.init)),
        MetricsLogger(run.reporter, run.data.steps),
    ]
