"""Claims on devices, shared by every user of the machine. docs/sharing.md has the stored format."""
