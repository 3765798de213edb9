"""`flash env`."""

from flash.cli import env_eval, env_setup, env_store, env_test
from flash.cli.options import group

app = group("Start, check, push and pull environments, and score a deployed model on one.")
app.command("setup")(env_setup.setup)
app.command("test")(env_test.test)
app.command("eval")(env_eval.evaluate)
app.command("push")(env_store.push)
app.command("pull")(env_store.pull)
app.command("list")(env_store.list_environments)
app.command("delete")(env_store.delete)
