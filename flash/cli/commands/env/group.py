"""`flash env`."""

from flash.cli.commands.env import evaluate, setup, store, test
from flash.cli.options import group

app = group("Start, check, push and pull environments, and score a deployed model on one.")
app.command("setup")(setup.setup)
app.command("test")(test.test)
app.command("eval")(evaluate.evaluate)
app.command("push")(store.push)
app.command("pull")(store.pull)
app.command("list")(store.list_environments)
app.command("delete")(store.delete)
