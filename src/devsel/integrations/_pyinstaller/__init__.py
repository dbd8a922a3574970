"""Hooks that PyInstaller finds through an entry point, and runs when it bundles devsel."""

import os


def hook_folders() -> list[str]:
    return [os.path.dirname(__file__)]
