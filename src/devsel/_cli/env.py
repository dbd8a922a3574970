"""`devsel env`: a selection as lines for a shell or a service file, or a container's arguments."""

import json
import re
import sys
from collections.abc import Iterator

from devsel import _report
from devsel._cli.arguments import Arguments
from devsel._cli.shells import SYNTAX
from devsel._config.settings import Settings
from devsel._errors import SelectorError
from devsel._frameworks.cap import written_by
from devsel._os.environ import Changes
from devsel._plan.plan import Plan
from devsel._process import startup
from devsel._process.others import machine_for_others
from devsel._resolver.acquire import acquire
from devsel._resolver.inventory import Inventory
from devsel._resolver.machine import Machine
from devsel._resolver.request import Request
from devsel._selector.terms import Term
from devsel._text import is_blank, quoted, say
from devsel.backends._base import Engine

_ENGINES: dict[str, Engine] = {"docker": "docker", "podman": "podman"}


def main(arguments: Arguments) -> int:
    selector, settings, shell = arguments.selector, arguments.settings(), arguments.shell
    machine = machine_for_others(command=[])
    plan, terms = _select(_exported() if selector is None else selector, settings, machine)
    changes = _without_the_cap(plan)
    if shell == "dotenv":  # Its reader lacks the inherited masks, inside which the numbers count.
        changes = {n: v for n, v in plan.backend_variables.items() if v is not None} | changes
    if arguments.as_json:
        text = json.dumps(changes, indent=2)
    elif shell in _ENGINES:
        text = _arguments_for(_ENGINES[shell], plan, machine.inventory)
    else:
        text = "\n".join(SYNTAX[shell](name, value) for name, value in changes.items())
    for caveat in _caveats(plan, terms, shell):
        say(caveat)
    sys.stdout.buffer.write(f"{text}\n".encode(errors="surrogateescape"))
    return 0


def _exported() -> str | None:
    """The selector in DEVSEL, which a Python program would apply here."""
    return None if is_blank(startup.selector_set_aside or "") else startup.selector_set_aside


def _select(selector: str | None, settings: Settings, machine: Machine) -> tuple[Plan, list[Term]]:
    """A new plan and the terms that it has met, or without a selector the plan in force."""
    if selector is not None:
        grant = acquire(Request.to_look(selector, settings), machine)
        _report.warn(grant.warnings)
        return grant.plan, [verdict.match.term for verdict in grant.met.verdicts]
    if machine.inherited is None:
        raise SelectorError(
            "no selection is in force. Give a selector, as in `devsel env gpu:0`, or start this "
            "command under `devsel run`."
        )
    return machine.inherited, []


def _without_the_cap(plan: Plan) -> Changes:
    """The plan's changes. A later job would take an exported cap for the user's own limit."""
    return {n: v for n, v in plan.changes.items() if n not in written_by(plan.cap)}


def _arguments_for(engine: Engine, plan: Plan, inventory: Inventory) -> str:
    """One line for an unquoted `$(…)`. A shell splits that and expands wildcards, and no more."""
    words = [
        word
        for name in filter(inventory.is_present, inventory.involved(plan.devices))
        for word in inventory.backends[name].container_arguments(
            plan.devices, inventory.env, engine
        )
    ]
    for word in words:
        if re.search(r"[\s*?[]", word):
            raise SelectorError(
                f"a shell would change the argument {quoted(word)}. Mend its value."
            )
    # fish and PowerShell take the line for one word. Behind `--env=`, the rest would go unnoticed.
    return " ".join(sorted(dict.fromkeys(words), key=lambda word: word.startswith("--env=")))


def _caveats(plan: Plan, terms: list[Term], shell: str) -> Iterator[str]:
    """The ways in which what is printed falls short of `devsel run`."""
    if any(term.locking for term in terms):
        yield "nothing stays claimed, so another job may pick the same; `devsel run` holds a claim"
    if shell in _ENGINES:
        if plan.cap:
            yield "the cap does not reach a container, so its program must keep to the reservation"
        if plan.child_selector:
            yield "these are all the ranks' devices; to split them, select inside the container"
        return
    if _exported() and "DEVSEL" not in plan.changes:
        yield "DEVSEL is exported, and Python programs will apply it inside this selection"
    removed = [name for name, value in plan.changes.items() if value is None]
    if shell == "dotenv" and removed:
        yield f"a dotenv file cannot remove a variable; see that {', '.join(removed)} is not set"
    if shell in ("dotenv", "cmd") and any(term.names_hardware for term in terms):
        fix = "to follow the device if they shift, start with `devsel run`"
        yield f"these are today's numbers; {fix}"
