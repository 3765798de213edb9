"""`flash env`."""

from flash.cli import env_store
from flash.cli.options import group

app = group("Push environments to the control plane, and get them back.")
app.command("push")(env_store.push)
app.command("pull")(env_store.pull)
app.command("list")(env_store.list_environments)
app.command("delete")(env_store.delete)
