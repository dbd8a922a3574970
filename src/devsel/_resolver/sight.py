"""The machine for `choose`: only the devices that this process sees now, and can go on to use."""

from collections.abc import Sequence
from contextlib import suppress

from devsel._claims.claim import Claim
from devsel._device import Device
from devsel._errors import SelectorError, TooLateError
from devsel._frameworks.installed import Framework
from devsel._os.environ import Changes, Environment, with_changes
from devsel._plan.plan import Plan
from devsel._resolver.inventory import Inventory
from devsel._resolver.machine import Machine
from devsel._selector.terms import Choices, Term
from devsel._text import counted, quoted
from devsel.backends._registry import backends_in
from devsel.backends._runtimes import visible_now


class Sight(Machine):
    """Its allocation is what the runtimes show, whatever the variables have come to say since."""

    def __init__(
        self,
        env: Environment,
        in_force: Plan | None,
        enclosing: Sequence[Claim],
        framework: Framework | None,
    ) -> None:
        self._actual_env, self._in_force = env, in_force
        inventory, remarks = Inventory(backends_in(env), env), {}
        for name in filter(inventory.is_present, inventory.accelerators):
            if (visible := _shown_against_the_variables(name, inventory)) is not None:
                env = with_changes(env, _showing(visible, name, inventory))
                has = counted(len(visible), "device")
                remarks[name] = f"{name.upper()} has started in this process with {has}."
        super().__init__(env, enclosing=enclosing, framework=framework)
        self.bounds.remarks |= remarks

    def as_meant(self, selector: Choices) -> Choices:
        if any(term.locking == "required" for term in selector.terms):
            raise SelectorError(
                f"choose claims nothing, so it cannot keep the promise of {quoted(str(selector))}. "
                "Write best, or choose inside a claim: "
                "`with devsel.claim(selector) as claimed: devsel.choose(claimed)`."
            )
        return super().as_meant(selector).with_each_term(self._for_this_rank)

    def out_of_reach(self, term: Term, name: str) -> dict[Device, str]:
        devices = self.inventory.of(name)
        visible = visible_now(self.backends[name], self._actual_env)
        reasons = {d: "this process does not see it" for d in devices if d not in visible}
        if term.from_auto:
            others = set(devices).difference(self._the_programs(visible))
            reasons = dict.fromkeys(others, "the program has selected other devices") | reasons
        return reasons | super().out_of_reach(term, name)

    def _the_programs(self, visible: list[Device]) -> list[Device]:
        """A claim leaves the other devices visible, and so may a selection."""
        selected = [d for d in visible if not self._in_force or d in self._in_force.devices]
        locks = [lock for claim in self.enclosing for lock in claim.locks]
        return [d for d in selected if any(lock.covers(d) for lock in locks)] or selected

    def _for_this_rank(self, term: Term) -> Term:
        """Without claims, every rank would find the same device to be the best."""
        if self.rank and term.pick == "best":
            return term._replace(pick="rank", how_many=term.how_many or 1)
        return term


def _shown_against_the_variables(name: str, inventory: Inventory) -> list[Device] | None:
    """The devices of a runtime that has started, if the variables would now show others."""
    env = inventory.env
    if inventory.ask(name, "finding", lambda backend: backend.started(env)):
        with suppress(TooLateError):  # It is raised again if one of these devices is wanted.
            backend = inventory.backends[name]
            if (visible := visible_now(backend, env)) != backend.would_show(env):
                return visible
    return None


def _showing(visible: list[Device], name: str, inventory: Inventory) -> Changes:
    backend, unmasked = inventory.backends[name], inventory.without_masks(name)
    changes: Changes = {each: unmasked.env.get(each) for each in backend.variables}
    if set(visible) == set(backend.would_show(unmasked.env)):
        return changes
    cards = [card for device in visible for card in unmasked.of(name) if card == device]
    return changes | backend.select_among(cards, unmasked.env, "runtime")
