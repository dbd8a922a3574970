"""A request: what a caller wants, what is to be locked, and for whom."""

from typing import NamedTuple

from devsel._claims.book import Beneficiary
from devsel._config.settings import Settings
from devsel._os.environ import Environment
from devsel._plan.plan import Plan
from devsel._selector.parse import parse
from devsel._selector.terms import Choices, Locking, Term
from devsel.backends._registry import INSTALLED, Backends


class Wanted(NamedTuple):
    """A caller's selector, devices or Selection, read once and without asking any driver.

    what:   a selector, or else devices, which are devsel's own or a framework's.
    key:    equal for two values that ask for the same.
    source: the plan behind the value, if that is a Selection or a Plan.
    """

    what: Choices | list[object]
    key: str
    source: Plan | None

    @classmethod
    def read(cls, value: object, backends: Backends = INSTALLED) -> "Wanted":
        if isinstance(value, str):
            return cls(selector := parse(value, backends.has), str(selector), None)
        from devsel._resolver import values

        if isinstance(items := values.text_or_devices(value), str):
            return cls.read(items, backends)
        return cls(items, ",".join(map(values.key_of, items)), values.plan_behind(value))

    def selector(self, current_env: Environment) -> Choices:
        if isinstance(self.what, Choices):
            return self.what
        from devsel._resolver import values

        return values.selector_of(self.what, current_env)


class Request(NamedTuple):
    """What is `wanted`, under which options.

    only_looks:         whether it locks nothing and never waits, and only says what it would get.
    locking:            for the devices that the selector merely names. A pick has its own.
    beneficiary:        who is to run on the devices.
    hide:               whether the devices that are not chosen are to be hidden.
    devices_each:       how many each worker gets, or None if one process is to see them all.
    jobs_per_device:    how many workers share each device. Each has a reservation of its own.
    is_a_bid:           whether a client has asked several servers, and itself says that it waits.
    """

    wanted: Wanted
    settings: Settings
    only_looks: bool = False
    locking: Locking = None
    beneficiary: Beneficiary = "a command"
    hide: bool = True
    devices_each: int | None = None
    jobs_per_device: int = 1
    is_a_bid: bool = False

    @classmethod
    def to_look(
        cls, value: object, settings: Settings, backends: Backends = INSTALLED
    ) -> "Request":
        return cls(Wanted.read(value, backends), settings, only_looks=True)

    @property
    def patience(self) -> float:
        """The seconds for which it may wait."""
        return 0 if self.only_looks else self.settings.wait

    def locking_of(self, term: Term) -> Locking:
        if "required" in (term.locking, self.locking):
            return "required"
        return term.locking or self.locking

    def restated(self, value: object) -> "Request":
        """A request for `value` that still counts as this one when it is repeated."""
        return self._replace(wanted=Wanted.read(value)._replace(key=self.wanted.key))
