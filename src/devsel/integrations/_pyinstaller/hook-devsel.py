"""Bundle the probes too. A child process imports them by name, which PyInstaller cannot see."""

from PyInstaller.utils.hooks import collect_submodules

hiddenimports = collect_submodules("devsel.backends")
