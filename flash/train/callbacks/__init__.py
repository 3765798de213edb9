"""What happens around a training step: logs, alerts, the best checkpoint and the audit's record."""
