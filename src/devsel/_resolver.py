"""The waist: a selector and an environment in, a Selection out. Every way in comes through here."""

from __future__ import annotations

from devsel import _record, _request, _variables, backends
from devsel._device import Device, changed, shown
from devsel._errors import NoDeviceError
from devsel._inventory import Inventory, by_backend, meant_by
from devsel._match import refuse_overlap
from devsel._ranks import local_rank, too_few
from devsel._selection import Selection
from devsel._selector import Selector, Term
from devsel._text import quoted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Literal

    from devsel._claims._locks import Claim
    from devsel._device import Changes, Environment
    from devsel._match import Match, Verdict
    from devsel._options import Options
    from devsel._picker import Picker

    Failures = list[tuple[list[Term], str]]

_MOST_EXPLAINED = 16


class Choice:
    """The devices that a selector came to, in its order, and why. The caller owns `claim`."""

    def __init__(self, selector: Selector, matches: list[Match], claim: Claim | None) -> None:
        self.selector = selector
        self.matches = matches
        self.claim = claim
        self.devices: list[Device] = []
        self.reasons: dict[Device, str] = {}
        self.unmet: list[str] = []  # Why each earlier choice was passed over.
        self.notes: list[str] = []  # Warnings.

    def release(self, *, keep: Claim | None = None) -> None:
        if self.claim:
            self.claim.release(keep=keep)


class Resolver:
    """Serves one request.

    `live` is the environment as it is. `origin` holds the variables as they were before this
    process first changed them, and numbers count in the environment that this gives back.
    `held` is the claim of this process's use().
    """

    def __init__(
        self, live: Environment, options: Options, origin: Changes, held: Claim | None
    ) -> None:
        self.together = True  # Whether one process is to see all the devices that are chosen.
        self.live = live
        self.options = options
        self.env = changed(live, origin)
        self.inventory = Inventory(self.env)
        self.given = Selection._recorded(self.env)
        self.rank = local_rank(self.env)
        self._held = held
        self._leases = self.env.get(_record.LEASES, "")
        self._split: str | None = None  # A selector that the children are to apply.
        self._count_inside(self.given)

    def choose(
        self,
        value: object,
        claim: Literal["nothing", "picks", "all"] = "nothing",
        *,
        replacing: bool = False,
    ) -> Choice:
        """A choice that is `replacing` that of use() may take its devices again."""
        selector = _request.read(value, self.live)
        if isinstance(value, Selection):
            self._count_inside(value)
            self._leases = value._leases or self._leases
            self._split = value._split
        choices = [plain for terms in selector.choices for plain in self._without_auto(terms)]
        choice: Choice | None
        if claim == "all" or any(term.by_load for terms in choices for term in terms):
            choice = self._pick(selector, choices, claim, replacing)
        else:
            choice = self._first_met(selector, choices, None)
        assert choice is not None
        return choice

    def selection(self, choice: Choice, *, hide: bool = True, key: str = "") -> Selection:
        """What makes `choice` so. With `hide` off, the variables stay as they were given."""
        selection = self._build(choice, choice.devices, self._passed_on(choice) if hide else None)
        private = any(m.term.pick for m in choice.matches) or bool(self.rank and self.rank.bound)
        key = key or str(choice.selector)
        return selection._made_by(key, self.rank, by_rank=choice.selector.by_rank, private=private)

    def worker_selection(self, choice: Choice, devices: list[Device]) -> Selection:
        """What gives a worker `devices` for its own."""
        return self._build(choice, devices, {})._made_by("", self.rank, by_rank=False, private=True)

    def would_repeat(self, value: object, in_force: Selection, *, has_claim: bool) -> bool:
        """Whether `value`, which is the request that made `in_force`, has nothing to add to it."""
        if not in_force._fits(self.rank):
            return False
        if isinstance(value, Selection):
            return value._leases in ("", in_force._leases)
        if has_claim or not in_force._by_rank:
            return True
        terms = (term for terms in _request.read(value, self.live).choices for term in terms)
        if not any(term.pick == "free" for term in terms):
            return True
        from devsel._picker import are_leased

        # The parent that picked may only have looked, or have let go since.
        return are_leased(in_force.devices, in_force._leases, self.env)

    def too_late_for(self, selection: Selection) -> str | None:
        return _variables.too_late(
            selection._devices, selection._variables, self.inventory, self.live
        )

    def settle(self, changes: Changes) -> None:
        """Note that each runtime of this process shows, or will show, what `changes` make."""
        env = changed(self.live, changes)
        for backend in list(backends._backends.values()):  # Another thread may be adding one.
            backend._settled = env

    def _count_inside(self, selection: Selection | None) -> None:
        """What was already this rank's alone is not split among the ranks again."""
        if self.rank and selection and selection._is_private_to(self.rank):
            self.rank.bound = True

    def _without_auto(self, terms: list[Term]) -> list[list[Term]]:
        if terms[0].backend != "auto":
            return [terms]
        pick = terms[0].pick or (None if self.rank else "best")
        return [[terms[0].replace(backend="gpu", pick=pick)], [Term("cpu")]]

    def _pick(
        self, selector: Selector, choices: list[list[Term]], claim: str, replacing: bool
    ) -> Choice:
        from devsel._picker import Picker

        reusable, kept = (self._held, None) if replacing else (None, self._held)
        with Picker(self.inventory, self._leases, reusable, claim) as picker:
            if (choice := self._first_met(selector, choices, picker)) is None:
                from devsel._waiting import Wait

                patience = 0 if claim == "nothing" else self.options.wait
                with Wait(picker, quoted(str(selector)), patience, self.env, kept) as wait:
                    while choice is None:
                        wait.for_a_change()
                        picker.unmet.clear()
                        choice = self._first_met(selector, choices, picker)
        choice.notes += picker.notes
        return choice

    def _first_met(
        self, selector: Selector, choices: list[list[Term]], picker: Picker | None
    ) -> Choice | None:
        """None if some choice is only busy. If none can ever be met, that is an error."""
        failures: Failures = []
        for terms in choices:
            try:
                if choice := self._attempt(selector, terms, picker):
                    return self._explained(choice, failures)
                failures.append((terms, "too few devices are free"))
            except NoDeviceError as error:
                failures.append((terms, str(error)))
        if picker and picker.unmet:
            return None
        raise self._no_device(selector, failures[:_MOST_EXPLAINED])

    def _attempt(
        self, selector: Selector, terms: list[Term], picker: Picker | None
    ) -> Choice | None:
        matches = [self.inventory.match(term, spares=not self.together) for term in terms]
        refuse_overlap(matches)
        met = picker.attempt(matches) if picker else ([match.verdict() for match in matches], None)
        if met is None:
            return None
        choice = Choice(selector, matches, met[1])
        self._take(choice, met[0])
        try:
            for name, own in by_backend(choice.devices if self.together else ()).items():
                backends._get(name)._check_together(own)
        except NoDeviceError:
            choice.release(keep=picker.held if picker else None)
            raise
        return choice

    def _take(self, choice: Choice, verdicts: list[Verdict]) -> None:
        for match, verdict in zip(choice.matches, verdicts, strict=True):
            taken = verdict.taken
            choice.reasons |= match.reasons | verdict.reasons
            if self.rank and match.term.pick == "rank":
                taken = self.rank.share(taken, match.term.count)
                choice.reasons |= dict.fromkeys(verdict.taken, "another rank's share")
                choice.reasons |= dict.fromkeys(taken, f"the share of {self.rank}")
                choice.notes += self._wrapping(match.term, verdict.taken, match.term.count or 1)
            choice.devices += taken
        if not any(match.term.pick for match in choice.matches):
            choice.notes += self._wrapping(choice.matches[0].term, choice.devices, 1)

    def _explained(self, choice: Choice, failures: Failures) -> Choice:
        choice.unmet = [f"{Selector([terms])}: {why}" for terms, why in failures]
        # Falling past a vendor is right, but not silently when its driver is to blame.
        faults = self.inventory.faults(meant_by([term for terms, _ in failures for term in terms]))
        choice.notes += [f"using {choice.devices[0]}, but {fault}" for fault in faults]
        is_auto = any(terms[0].backend == "auto" for terms in choice.selector.choices)
        if is_auto and failures and choice.devices[0].backend == "cpu" and self.inventory.has_gpu():
            choice.notes.append(f"using cpu, although there are GPUs: {choice.unmet[-1]}")
        return choice

    def _wrapping(self, term: Term, devices: list[Device], each: int) -> list[str]:
        rank, backend = self.rank, devices[0].backend
        if rank is None or backend == "cpu" or not rank.wraps(len(devices), each):
            return []
        if len(devices) == 1:
            masked = backends._get(backend)._masks_in(self.env)
            came_bound = masked and len(shown(self.inventory.of(backend))) == 1 and not self.given
            names_its_own = term.which and (
                isinstance(term.which[0], Device) or devices[0].index == rank.index
            )
            if came_bound or (names_its_own and not term.pick):
                return []
        return [too_few(rank, devices, picked=bool(self.given and self.given._is_picked))]

    def _no_device(self, selector: Selector, failures: Failures) -> NoDeviceError:
        head = f"cannot select {quoted(str(selector))}:"
        causes = [f"  {Selector([terms])}: {why}." for terms, why in failures]
        lines = [head, *causes] if failures[1:] else [f"{head} {failures[0][1]}."]
        advice = self.inventory.advice([term for terms, _ in failures for term in terms])
        return NoDeviceError("\n".join(lines + advice))

    def _passed_on(self, choice: Choice) -> Changes:
        """A process that is no rank leaves the split to its children, who count inside it."""
        if self.rank or not any(match.term.pick == "rank" for match in choice.matches):
            return {"DEVSEL": self._split} if self._split and not self.rank else {}
        terms = {}
        for match in choice.matches:
            term = Term(match.candidates[0].backend)
            order = self._written_order(by_backend(choice.devices)[term.backend])
            split = term.replace(pick="rank", count=match.term.count, which=order)
            terms[term.backend] = split if match.term.pick == "rank" else term
        layer: Changes = {"DEVSEL_LAYER": "driver"} if self.options.layer == "driver" else {}
        return {"DEVSEL": str(Selector([list(terms.values())])), **layer}

    def _written_order(self, devices: list[Device]) -> list[range]:
        """Their numbers inside the selection, where its runtime cannot keep their order."""
        ordered = backends._get(devices[0].backend)._ordered(devices, self.env)
        numbers = [] if ordered == devices else map(ordered.index, devices)
        return [range(number, number + 1) for number in numbers]

    def _build(self, choice: Choice, devices: list[Device], extra: Changes | None) -> Selection:
        """With `extra` None, nothing is hidden."""
        groups = by_backend(devices)
        if extra is None:
            # An earlier use() is undone, unless a runtime has already acted on it.
            started = any(b.started(self.live) for b in _variables.involved(groups))
            env = self.live if started else self.env
            visible = {name: _here(name, own, env) for name, own in groups.items()}
            written: Changes = {}
        else:
            env = self.env
            visible = {n: backends._get(n)._ordered(own, env) for n, own in groups.items()}
            devices = [device for own in visible.values() for device in own]
            written = _variables.showing(devices, self.inventory, self.options.layer)
        variables = _variables.values(groups, env) | written
        changes = {
            name: value
            for name, value in variables.items()
            if written.get(name) is not None or value != self.live.get(name)
        }
        leases = [self._leases, *(choice.claim.leases() if choice.claim else ())]
        return Selection(
            devices,
            [backends._get(d.backend)._torch_name(d, visible[d.backend]) for d in devices],
            changes | (extra or {}),
            variables,
            leases=",".join(filter(None, leases)),
            layer="" if extra is None else self.options.layer,
        )


def _here(name: str, chosen: list[Device], env: Environment) -> list[Device]:
    visible = backends._get(name)._here(env)
    for device in chosen:
        if device not in visible:
            raise NoDeviceError(
                f"the runtime in this process does not show {device}, and hide=False cannot "
                "change that. Select it with hide=True, before the runtime starts."
            )
    return visible
