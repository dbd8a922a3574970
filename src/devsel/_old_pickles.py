"""Opening the pickles of releases 0.1.0 and 0.2.0. Nothing writes these shapes any more."""

from typing import Any

# What a Load or a Selection of one of those releases may not say.
LOAD_DEFAULTS = {"caveat": None}
SELECTION_DEFAULTS = {
    **dict.fromkeys(("_reserved", "_cap", "_origin", "_framework")),
    "_guard": "warn",
    "_is_only_chosen": False,
}


class Site:
    """What a Device had in place of its architecture and its Placement."""

    card: str
    part: str
    entry: str
    group: str
    place: tuple[int, int] | None
    role: str  # The state, with "tile" for "nested".
    note: str  # A lost device's fault, and any other device's label.
    arch: str | None = None

    def placement_fields(self, device: dict[str, Any]) -> dict[str, Any]:
        # The kind was not stored, but for a non-GPU it is the label or the backend's name.
        kinds = (kind for kind in ("cpu", "accelerator") if kind in (self.note, device["backend"]))
        return {
            "card": self.card,
            "part": self.part,
            "kind": next(kinds, "gpu"),
            "state": "nested" if self.role == "tile" else self.role,
            "fault" if self.role == "lost" else "label": self.note,
            "alias": self.place if device["subindex"] is None else None,
            "entry": self.entry,
            "group": self.group,
        }
