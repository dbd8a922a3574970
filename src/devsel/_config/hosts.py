"""The servers that a user means, by their names and by the configuration's groups."""

import re
from collections.abc import Callable, Iterable

from devsel._config.file import File, host_names_in
from devsel._config.settings import configuration_files, users_configuration
from devsel._errors import SelectorError
from devsel._os.environ import Environment
from devsel._selector.spelling import plain
from devsel._text import listed, printable, quoted

# ssh would take a leading dash for an option, and puts the name into a ProxyCommand's shell.
_NAME = re.compile(r"(?!.*@-)[\w:][\w.@:%+-]*")


def hosts_meant(
    names: str | Iterable[str], env: Environment, is_backend: Callable[[str], bool]
) -> list[str]:
    """Each server once, in the order in which they were written."""
    hosts: list[str] = []
    for word in host_names_in([names] if isinstance(names, str) else map(str, names)):
        hosts += _group(plain(word[1:]), env, is_backend) if word.startswith("@") else [word]
    if not hosts:
        raise SelectorError("no server is named. Give names as in a,b,c, or a group as in @lab.")
    if bad := next((host for host in hosts if not _NAME.fullmatch(host)), None):
        raise SelectorError(
            f"{quoted(bad)} cannot name a server. Write the name that you give to ssh, "
            "and put any options into ~/.ssh/config."
        )
    return list(dict.fromkeys(hosts))


def _group(name: str, env: Environment, is_backend: Callable[[str], bool]) -> list[str]:
    groups: dict[str, list[str]] = {}
    for path in (paths := configuration_files(env)):
        groups |= File(path, is_backend).groups_of_hosts()
    if name not in groups:
        known = f"It has {listed(f'@{each}' for each in groups)}. " if groups else ""
        where = printable(" or ".join(paths) or users_configuration(env))
        raise SelectorError(
            f"the configuration has no group of servers {quoted(f'@{name}')}. {known}"
            f'To make one, write {printable(name)} = ["a", "b"] under [hosts] in {where}.'
        )
    return groups[name]
