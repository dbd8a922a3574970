"""The vendors' variables, and programs that write them, for the tests of the guard."""

CVD, ORDER = "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"
HIP, ROCR = "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"
SYCL, ZE = "ONEAPI_DEVICE_SELECTOR", "ZE_AFFINITY_MASK"
# Each variable that a script may write on a machine, and what goes in front of its numbers.
MASKS = [
    ("nvidia-idle", CVD, ""),
    ("amd-idle", HIP, ""),
    ("amd-idle", ROCR, ""),
    ("intel", SYCL, "level_zero:"),
    ("intel", ZE, ""),
]
FOREIGN_MASKS = [("amd-idle", CVD, ""), ("intel", CVD, ""), ("nvidia-idle", HIP, "")]


def downloaded(host, kind, variable, prefix):
    """The command line of a program that knows nothing of devsel, and asks for card 0."""
    end = f"os.environ[{variable!r}]; import witness; witness.report()"
    if kind == "assigns":
        return [host.script(f"import os\nos.environ[{variable!r}] = '{prefix}0'\n{end}")]
    if kind == "--gpu":
        code = f"""
            import argparse, os
            parser = argparse.ArgumentParser()
            parser.add_argument("--gpu")
            os.environ.update({variable}={prefix!r} + parser.parse_args().gpu)
            {end}
        """
        return [host.script(code), "--gpu", "0"]
    host.script(f"export {variable}={prefix}0\npython -m witness", "run.sh")
    return [host.script("import subprocess; subprocess.run(['sh', 'run.sh'])")]
