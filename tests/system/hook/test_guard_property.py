"""Random sequences of writes and removals, in a process and its children."""

import json
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from masks import CVD, HIP, ORDER, ROCR, SYCL, ZE

VALUES = st.lists(
    st.sampled_from([*"0123457", "-1", "4.1", "", " 1", "GPU-a0", "*", "gpu"]), max_size=3
)
VARIABLES = [CVD, ORDER, HIP, ROCR, SYCL, ZE, "ZE_FLAT_DEVICE_HIERARCHY"]
SPECIAL = {ORDER: ["PCI_BUS_ID", "FASTEST_FIRST"], VARIABLES[-1]: ["FLAT", "COMPOSITE"]}
REPLAY = """
    import json, os, subprocess, sys, witness
    from unittest import mock

    def replay(steps):
        for at, (verb, name, value) in enumerate(steps):
            rest = json.dumps(steps[at + 1 :])
            if verb == "set":
                os.environ[name] = value
            elif verb == "remove":
                os.environ.pop(name, None)
            elif verb == "restore":
                with mock.patch.dict(os.environ, {name: value}, clear=True):
                    pass
            elif verb == "fork" and os.fork():
                os.wait()
                break
            elif verb.startswith("child"):
                env = {**os.environ, name: value}
                if verb == "child without":
                    del env[name]
                subprocess.run([sys.executable, sys.argv[0], rest], env=env, check=True)
                break
        witness.report()

    replay(json.loads(sys.argv[1]))
"""


@st.composite
def steps(draw):
    verbs = ["set", "set", "set", "remove", "restore", "fork", "child with", "child without"]
    name = draw(st.sampled_from(VARIABLES))
    value = draw(st.sampled_from(SPECIAL[name]) if name in SPECIAL else VALUES.map(",".join))
    return draw(st.sampled_from(verbs)), name, f"level_zero:{value}" if name == SYCL else value


@pytest.mark.parametrize(
    ("machine", "selector", "env"),
    [
        ("nvidia-mixed", "cuda:0,1", {}),
        ("nvidia-mixed", "cuda:1", {CVD: "1,0"}),
        ("amd", "rocm:5,2", {}),
        ("amd", "rocm:1", {ROCR: "2,3", CVD: "2,3"}),
        ("intel", "xpu:2,4.1", {}),
        ("all-vendors", "rocm:0;xpu:1", {}),
    ],
)
def test_no_sequence_of_writes_and_removals_shows_a_device_outside(on, machine, selector, env):
    host = on(machine)
    env = env | {"DEVSEL": selector}
    selected, script = host.witness(env=env), host.script(REPLAY)

    @settings(max_examples=10)
    @given(st.lists(steps(), min_size=1, max_size=6))
    def stays_inside(sequence):
        result = host.run(sys.executable, script, json.dumps(sequence), env=env)
        for seen in result.values:
            for runtime, devices in seen.items():
                own = selected.get(runtime, [])
                assert all(name in own or name.partition(".")[0] in own for name in devices)

    stays_inside()
