"""`flash projects`, `keys` and `orgs`."""

from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from flash.cli.options import Json, group

if TYPE_CHECKING:
    from flash.core.accounts import IssuedKey, Limits, Org

projects = group("Projects group an organisation's runs. A spec names its own with `project`.")
keys = group("The keys of your organisation. These commands need an admin key.")
orgs = group("The organisations on a shared server, and their limits. For its operators.")

Name = Annotated[str, typer.Argument(metavar="NAME")]
OtherOrg = Annotated[str | None, typer.Option("--org", metavar="NAME", help="Another organisation's; for operators.")]
Budget = Annotated[str | None, typer.Option(metavar="X|none", help="What it may spend in a calendar month.")]
Gpus = Annotated[str | None, typer.Option(metavar="N|none", help="How many GPUs it may use at once.")]


class ScopeName(StrEnum):
    """As `Scope`, whose module is too slow to import for --help."""

    READ = "read"
    WRITE = "write"
    ADMIN = "admin"
    MEMBER = "member"


@projects.command("create")
def create_project(
    name: Name, description: Annotated[str, typer.Option(metavar="TEXT")] = "", json: Json = False
) -> None:
    """Create a project, or change its description."""
    from flash.cli.connection import connect
    from flash.cli.output import console

    project = connect().create_project(name, description)
    if json:
        console.print_json(project)
    else:
        console.say(f"The project {project.name} has the id {project.id}. Give either as `project` in a spec.")


@projects.command("list")
def list_projects(json: Json = False) -> None:
    """List projects."""
    from flash.cli.connection import connect
    from flash.cli.output import console

    found = connect().projects()
    if json:
        console.print_json(found)
    elif not found:
        console.say("No projects yet. Name one in a spec, or use `flash projects create NAME`.")
    else:
        rows = [[one.name, one.id, " ".join(one.description.split())[:80]] for one in found]
        console.print_table(["project", "id", "description"], rows)


@keys.command("create")
def create_key(
    name: Annotated[str, typer.Argument(metavar="NAME", help="Who or what it is for.")],
    scope: Annotated[
        ScopeName, typer.Option(help="read looks, write trains, admin manages keys, member joins the pool.")
    ] = ScopeName.WRITE,
    org: OtherOrg = None,
    json: Json = False,
) -> None:
    """Create a key. It alone goes to standard output, and is never shown again."""
    from flash.cli.connection import connect
    from flash.cli.output import console

    key = connect().create_key(name, scope, org)
    if json:
        console.print_json(key)
    else:
        _show_key(key)


@keys.command("list")
def list_keys(org: OtherOrg = None, json: Json = False) -> None:
    """List keys, also revoked ones."""
    from flash.cli.connection import connect
    from flash.cli.output import console

    found = connect().api_keys(org)
    if json:
        console.print_json(found)
    elif not found:
        console.say("No keys yet. Create one with `flash keys create NAME`.")
    else:
        rows = [
            [
                *(one.id, one.name, one.scope, f"...{one.ends_with}"),
                *(f"{time.astimezone():%Y-%m-%d}" if time else "-" for time in (one.created_at, one.revoked_at)),
            ]
            for one in found
        ]
        console.print_table(["id", "name", "scope", "key", "created", "revoked"], rows)


@keys.command("revoke")
def revoke_key(
    key_id: Annotated[str, typer.Argument(metavar="ID", help="As `flash keys list` shows it.")], json: Json = False
) -> None:
    """Stop a key from working, at once. Runs that it submitted go on."""
    from flash.cli.connection import connect
    from flash.cli.output import console

    key = connect().revoke_key(key_id)
    if json:
        console.print_json(key)
    else:
        result = "Its machines have left the pool" if key.scope == ScopeName.MEMBER else "Runs that it submitted go on"
        console.say(f"Revoked {key.id} ({key.name}). {result}.")


@orgs.command("create")
def create_org(name: Name, monthly_budget_usd: Budget = None, max_gpus: Gpus = None, json: Json = False) -> None:
    """Create an organisation, and print its first admin key."""
    import re

    from flash.cli.connection import connect
    from flash.cli.output import console

    if not re.fullmatch(r"[a-z0-9][a-z0-9-]{0,38}", name):
        raise typer.BadParameter("use up to 39 small letters, digits and `-`", param_hint="NAME")
    limits = _limits(monthly_budget_usd=monthly_budget_usd, max_gpus=max_gpus)
    org = connect().create_org(name, limits)
    if json:
        console.print_json(org)
    else:
        console.note(f"Created {org.name}: {describe_limits(org)}.")
        _show_key(org.admin_key)


@orgs.command("list")
def list_orgs(json: Json = False) -> None:
    """List organisations, with what each uses and may use."""
    from flash.cli.connection import connect
    from flash.cli.output import console
    from flash.core.wording import dollars

    found = connect().orgs()
    if json:
        console.print_json(found)
        return
    rows = [
        [
            *(one.name, dollars(one.spent_usd)),
            "none" if one.monthly_budget_usd is None else dollars(one.monthly_budget_usd),
            *(one.gpus_in_use, "none" if one.max_gpus is None else one.max_gpus),
        ]
        for one in found
    ]
    console.print_table(["organisation", "spent this month", "budget", "GPUs in use", "GPU limit"], rows)


@orgs.command("set")
def set_limits(name: Name, monthly_budget_usd: Budget = None, max_gpus: Gpus = None, json: Json = False) -> None:
    """Change an organisation's limits. `none` lifts one."""
    from flash.cli.connection import connect
    from flash.cli.output import console

    limits = _limits(monthly_budget_usd=monthly_budget_usd, max_gpus=max_gpus)
    if not limits.model_fields_set:
        raise typer.BadParameter("give --monthly-budget-usd, --max-gpus or both")
    org = connect().set_limits(name, limits)
    if json:
        console.print_json(org)
    else:
        console.say(f"{org.name}: {describe_limits(org)}.")


def describe_limits(org: "Org") -> str:
    from flash.core.wording import counted, dollars

    budget = "no budget" if org.monthly_budget_usd is None else f"a budget of {dollars(org.monthly_budget_usd)}"
    most = "no limit" if org.max_gpus is None else f"a limit of {org.max_gpus:,}"
    gpus = counted(org.gpus_in_use, "GPU")
    return f"{dollars(org.spent_usd)} spent this month, with {budget}; {gpus} in use, with {most}"


def _limits(**given: str | None) -> "Limits":
    from pydantic import ValidationError

    from flash.core.accounts import Limits

    values = {name: None if text.lower() == "none" else text for name, text in given.items() if text is not None}
    try:
        return Limits.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        raise typer.BadParameter(problem["msg"], param_hint=f"--{str(problem['loc'][0]).replace('_', '-')}") from None


def _show_key(key: "IssuedKey") -> None:
    from flash.cli.output import console

    console.note(f"The {key.scope} key {key.id} of {key.org}, shown only this once:")
    print(key.key)
