"""`flash env`."""

from flash.cli import env_setup, env_store, env_test
from flash.cli.options import group

app = group("Start, check, push and pull environments.")
app.command("setup")(env_setup.setup)
app.command("test")(env_test.test)
app.command("push")(env_store.push)
app.command("pull")(env_store.pull)
app.command("list")(env_store.list_environments)
app.command("delete")(env_store.delete)
