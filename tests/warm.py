"""Running a program that has torch, and can ask for a call in a forked worker."""

import sys

HEAD = """
        import os, signal, subprocess, sys, time, devsel, torch, witness

        def warm(function, selector="cuda:1", **options):
            "Call it under `on`, and insist that the worker was forked."
            def call():
                assert torch.imported["pid"] == os.getppid(), "it ran cold"
                return function()
            return devsel.on(selector, **options)(call)()

        def is_forked():
            import torch
            return torch.imported["pid"] != os.getpid()
"""


def run(host, code, **options):
    return host.python(HEAD + code, **options)


def start(host, code):
    return host.start(sys.executable, host.script(HEAD + code), stdin=-1)
