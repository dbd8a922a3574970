"""The command line."""

import argparse
import os
from itertools import pairwise
from typing import Any

from devsel._config.release import VERSION
from devsel._config.settings import GUARDS, Guard, Layer, Settings
from devsel._device import capability, shown
from devsel._errors import DevselError
from devsel._process.others import machine_for_others
from devsel._resolver.machine import Machine
from devsel._selector.filters import READERS
from devsel._selector.spelling import PICKS
from devsel.backends._registry import INSTALLED

_EXAMPLES = """\
examples:
  devsel                                     list the devices, and what to call them
  devsel run cuda:1 -- python train.py       run on one card
  devsel run gpu:free --wait -- ./job        wait for an idle card, and claim it
  devsel run gpu:reserve=6G --wait -- ./job  share a card, with 6 GiB for this job
  devsel queue                               see who holds what, and who waits
  devsel list --hosts a,b,c                  see the devices of several servers
  devsel hold gpu:free --for 2h              keep a card, for `devsel run held`
  devsel run cuda:4-7,rank -- torchrun ...   give each rank its own card
  devsel each gpu -- dask worker ADDRESS     one copy per device
  devsel explain 'cuda:mem=20G,best'         see what a selector would do
  v=$(devsel env xpu:2) && eval "$v"         select in this shell
  DEVSEL=rocm:0 python app.py                select for an unchanged script

selectors:
  backend[:item,...]; join with ';' for both, or with '|' for the first that works
  backend   cuda  rocm  xpu  opencl  mps  cpu  gpu  auto
  item      1  0-3  2.1  GPU-8f3a  0000:65:00.0  all  not=0  @set  held
            name=4090  name!=T400  arch=gfx11*  cc=8.0  total=40G  mem=20G
            free  best  rank  reserve=6G  reserve=25%  count=2

exit status:
  2 bad selector or usage, 69 no such device, 75 nothing free,
  126 and 127 as in a shell; otherwise the command's own
"""


class Arguments:
    """What the command line says. Options that a command lacks keep the defaults below."""

    name: str  # of the subcommand
    selector: str  # For `list`, `release` and `env` it may be None.
    length: str
    pids: list[int]
    wait: str | None = None
    layer: Layer | None = None
    guard: Guard | None = None
    cap: bool | None = None
    bind_cpus: bool | None = None
    python: str | None = None
    claim = keep_going = everything = watch = as_json = verbose = False
    shell: str
    hosts: list[str] | None = None
    command: list[str]
    words: list[str]  # The whole line.

    def servers(self) -> list[str]:
        from devsel._config.hosts import hosts_meant

        return hosts_meant(self.hosts or [], os.environ, INSTALLED.has)

    def settings(self) -> Settings:
        return Settings(
            os.environ,
            wait=self.wait,
            layer=self.layer,
            guard=self.guard,
            cap=self.cap,
            bind_cpus=self.bind_cpus,
            verbose=self.verbose or None,
        )


def parse(line: list[str]) -> Arguments:
    words, command = line, []
    if line[:1] in (["run"], ["each"]) and "--" in line:
        words, command = line[: line.index("--")], line[line.index("--") + 1 :]
    parser, commands = _build()
    if "_ARGCOMPLETE" in os.environ:
        import argcomplete

        argcomplete.autocomplete(parser)
    if words[:1] == ["help"]:
        words = [*words[1:2], "--help"] if words[1:2] != ["help"] else ["--help"]
    if not words or (words[0].startswith("--") and words[0] not in ("--help", "--version")):
        words = ["list", *words]
    # argparse would take a list such as -1,-1 for an option, and hide what is wrong with it.
    words = [f" {word}" if word.startswith("-1,") else word for word in words]
    if words[0] not in commands and "--" in words:
        parser.error("to run a command, write: devsel run SELECTOR -- COMMAND")
    if words[0] in ("run", "each", "hold"):
        # argparse would take the selector after a bare --wait for its value.
        words = [
            "--wait=inf" if word == "--wait" and not _has_a_value(words, at) else word
            for at, word in enumerate(words)
        ]
    arguments, unknown = parser.parse_known_args(words, Arguments())
    name, arguments.command, arguments.words = arguments.name, command, line
    if name in ("run", "each") and not command:
        commands[name].error(f"put the command after --, as in: devsel {name} gpu -- python app.py")
    if name == "cancel" and bool(arguments.pids) == arguments.everything:
        commands[name].error("give the pids of waiting jobs, or else --all")
    if unknown:
        commands[name].error(f"unrecognized arguments: {' '.join(map(repr, unknown))}")
    return arguments


def _has_a_value(words: list[str], at: int) -> bool:
    """Whether a word follows `--wait`, and a selector stands elsewhere. `1` could be either."""
    if not words[at + 1 :] or words[at + 1].startswith("-"):
        return False
    rest = [*words[:at], *words[at + 2 :]]
    return any(
        not word.startswith("-") and before not in ("--for", "--layer", "--guard", "--hosts")
        for before, word in pairwise(rest)
    )


def _build() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    parser = argparse.ArgumentParser(
        prog="devsel",
        description="Put a program on the accelerator you meant.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"devsel {VERSION}")
    subparsers = parser.add_subparsers(dest="name", metavar="COMMAND", required=True)

    def add(name: str, summary: str, example: str) -> argparse.ArgumentParser:
        return subparsers.add_parser(
            name,
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}.",
            epilog=f"example:\n  {example}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )

    listing = add("list", "show the devices (the default)", "devsel list cuda --watch")
    _add_selector(listing, nargs="?")
    listing.add_argument(
        "--all", action="store_true", dest="everything", help="add what the environment hides"
    )
    _add_hosts(listing, "show the devices of these servers")
    _add_watch_and_json(listing)

    run = add("run", "run a command on a selection", "devsel run cuda:free --wait -- ./job")
    _add_launch_options(run)
    _add_hosts(run, "run on whichever of these servers first has room")

    each = add("each", "run one copy of a command per device", "devsel each cuda:0-3 -- ./burn-in")
    _add_launch_options(each)
    each.add_argument("--keep-going", action="store_true", help="let the rest go on if one fails")

    queue = add("queue", "show who holds what, and who waits", "devsel queue --watch")
    _add_hosts(queue, "show the jobs of these servers")
    _add_watch_and_json(queue)

    hold = add("hold", "keep devices for your later jobs", "devsel hold gpu:free --for 2h")
    _add_selector(hold)
    hold.add_argument(
        "--for", dest="length", default="4h", metavar="TIME", help="such as 30m (default: 4h)"
    )
    _add_wait(hold)

    _add_selector(add("release", "give back your holds", "devsel release cuda:1"), nargs="?")

    cancel = add("cancel", "withdraw your waiting jobs", "devsel cancel --all")
    cancel.add_argument("pids", metavar="PID", type=int, nargs="*", help="from `devsel queue`")
    cancel.add_argument("--all", action="store_true", dest="everything", help="all of yours")

    explain = add("explain", "show what a selector would do", "devsel explain cuda:free,count=2")
    _add_selector(explain)
    _add_layer(explain)

    env = add(
        "env",
        "print a selection's variables, or a container's arguments",
        'v=$(devsel env cuda:1) && eval "$v"\n'
        "  devsel run gpu:free -- sh -c 'docker run --rm $(devsel env --shell docker) IMAGE'",
    )
    _add_selector(env, nargs="?")
    _add_layer(env)
    form = env.add_mutually_exclusive_group()
    shells = ("sh", "bash", "zsh", "fish", "powershell", "cmd", "dotenv", "docker", "podman")
    form.add_argument("--shell", choices=shells, default="sh", help="the syntax (default: sh)")
    _add_json(form)

    doctor = add(
        "doctor", "find what is wrong, and prove each device", "devsel doctor > report.txt"
    )
    doctor.add_argument(
        "--python", metavar="PATH", help="check that DEVSEL works there (default: python on PATH)"
    )
    _add_json(doctor)

    completion = add("completion", "print shell completion", 'eval "$(devsel completion bash)"')
    completion.add_argument("shell", choices=("bash", "zsh", "fish", "powershell"))
    add("help", "show this help, or that of a command", "devsel help run")
    return parser, subparsers.choices


def _add_launch_options(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s SELECTOR [options] -- COMMAND [ARGUMENT ...]"
    _add_selector(parser)
    _add_wait(parser)
    parser.add_argument(
        "-v", "--verbose", action="store_true", help="name the devices, and then the peak memory"
    )
    parser.add_argument(
        "--claim", action="store_true", help="claim named devices too, whatever runs on them"
    )
    parser.add_argument(
        "--no-cap",
        action="store_false",
        dest="cap",
        default=None,
        help="do not hold torch, JAX and CuPy to what reserve= asks for",
    )
    _add_layer(parser)
    parser.add_argument(
        "--guard",
        choices=list(GUARDS),
        help="if the command writes its own mask (default: keep)",
    )
    parser.add_argument(
        "--bind-cpus", action="store_true", default=None, help="run on the CPUs near the device"
    )


def _add_wait(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--wait",
        nargs="?",
        const="inf",
        metavar="TIME",
        help="wait for a pick, as for 90 seconds or 30m; for ever if TIME is left out",
    )


def _add_hosts(parser: argparse.ArgumentParser, summary: str) -> None:
    names = "such as a,b,c or @lab"
    parser.add_argument("--hosts", action="append", metavar="NAMES", help=f"{summary}, {names}")


def _add_watch_and_json(parser: argparse.ArgumentParser) -> None:
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--watch", action="store_true", help="refresh every second, until Ctrl-C")
    _add_json(form)


def _add_selector(parser: argparse.ArgumentParser, nargs: str | None = None) -> None:
    action = parser.add_argument(
        "selector",
        metavar="SELECTOR",
        help="such as cuda:1, rocm:0-3, gpu:free or cpu",
        nargs=nargs,
    )
    action.completer = _selectors_after  # type: ignore[attr-defined]


def _add_layer(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--layer",
        choices=("runtime", "driver"),
        help="which of AMD's or Intel's variables to write",
    )


def _add_json(parser: Any) -> None:
    parser.add_argument("--json", action="store_true", dest="as_json", help="print JSON")


def _selectors_after(prefix: str, **_: object) -> list[str]:
    """What may follow. argcomplete drops whatever does not begin with `prefix`."""
    machine = machine_for_others()
    devices = shown(machine.inventory.everything())
    backends = dict.fromkeys(["gpu", *(d.backend for d in devices if d.backend != "cpu")])
    head = prefix[: max(map(prefix.rfind, ":,")) + 1]
    if not head:
        endings = ("", ":free", ":best", ":rank", ":reserve=", ":held")
        picks = [f"{backend}{ending}" for backend in backends for ending in endings]
        return [*map(str, devices), *picks, "auto", *_sets(machine)]
    items = [*PICKS, "held", *(f"{key}=" for key in ("reserve", "count", "not", *READERS))]
    if "=" in prefix[len(head) :]:
        own = [d for d in devices if head.startswith(f"{d.backend}:")] or devices
        capabilities = filter(None, (capability(device.arch) for device in own))
        items = [f"arch={device.arch}" for device in own if device.arch]
        items += [f"cc={tenths / 10}" for tenths in capabilities]
    return [*map(str, devices), *(head + item for item in dict.fromkeys(items + _sets(machine)))]


def _sets(machine: Machine) -> list[str]:
    try:
        return [f"@{name}" for name in machine.preferences().sets]
    except DevselError:  # The command itself will report it.
        return []
