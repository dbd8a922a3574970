"""Claims on devices, shared by all users of a machine. docs/lock-format.md has the stored format.

A *claim* is a set of *locks*, one for each device. A lock is kept twice, both times by the kernel,
so it ends with its process: as an `flock` on the device's file in the lock directory, and as a
*mark*. A mark is a shared lock on one byte of the directory itself, and a name decides which byte.
Anybody can ask about a mark without disturbing it, and it holds even if a cleaner removes the
files. macOS has no marks, and Windows keeps them in another way.

A *reservation* is a lock that several jobs can have on one device, each for some of its memory. It
has the same files and marks, so that claims stay away, and an *entry* in the device's *book*.

A *lease* is the text that tells a child process that it runs inside its parent's claim. The *gate*
is one more lock, which jobs hold in turn while they choose.

A request reaches the kernel's locks only through `ledger`, where it looks, takes and waits.
"""
