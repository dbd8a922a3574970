"""The configuration, on real runtimes. tests/unit/test_preferences.py has its corners."""

import json
import os
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jobs import holding
from masks import CVD, HIP, ROCR, ZE
from rig import supplies
from support import cards, on_cards, run

LAB = """
    avoid = ["cuda:name=T400", "GPU-0123"]

    [sets]
    big = "total=20G"
"""


def configured(host, text):
    host.env["DEVSEL_CONFIG"] = str(host.folder / host.script(text, "lab.toml"))
    return host


def test_picks_pass_over_an_avoided_card_and_naming_it_works(on):
    host = configured(on("nvidia-mixed"), LAB)
    assert host.witness(env={"DEVSEL": "cuda:0"}) == cards(0)
    assert host.witness(env={"DEVSEL": "auto", "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 2}) == (
        cards(1, 2)
    )
    assert [holding(host, "@big,free").seen for _ in range(2)] == [cards(1), cards(2)]
    busy = host.python("", env={"DEVSEL": "cuda:best,count=3"}, status=69).stderr
    assert f"cuda:0: avoided by 'cuda:name=T400' in {host.folder}/lab.toml" in busy


def test_list_explain_and_doctor_tell_of_it(on):
    host = configured(on("nvidia-mixed"), LAB)
    path = host.env["DEVSEL_CONFIG"]
    listing = host.devsel("list", "cuda", "--json").json["devices"]
    assert [device["avoided"] for device in listing] == [True, False, False]
    assert "NVIDIA T400 (avoided)" in host.devsel().stdout
    explanation = host.devsel("explain", "auto").stdout
    assert f"The configuration is read from {path}." in explanation
    assert f"passed over: avoided by 'cuda:name=T400' in {path}" in explanation
    assert host.devsel("doctor", "--json").json["notes"][-4:] == [
        f"the configuration is read from {path}",
        f"avoid 'cuda:name=T400' in {path} means NVIDIA T400 at 0000:10:00.0",
        f"avoid 'GPU-0123' in {path} matches nothing on this machine",
        f"@big, which is 'total=20G' in {path}, means NVIDIA GeForce RTX 3090 at 0000:20:00.0, "
        "NVIDIA GeForce RTX 4090 at 0000:30:00.0",
    ]


def test_a_malformed_file_stops_picks_but_not_numbers(on):
    host = configured(on("nvidia-idle"), "\navoid = [GPU-8f3a]")
    place = f"{host.folder}/lab.toml, line 2: "
    assert place in host.python("", env={"DEVSEL": "auto"}, status=2).stderr
    listing = host.devsel(status=2)
    assert ("cuda:7" in listing.stdout, place in listing.stderr) == (True, True)
    assert place in host.devsel("doctor", status=1).stdout
    assert host.witness(env={"DEVSEL": "cuda:1-3,not=2"}) == cards(1, 3)
    assert host.devsel("queue", "--json").json == {"holders": [], "others": [], "waiters": []}


def test_an_unknown_key_is_a_warning(on):
    host = configured(on("nvidia"), 'colour = "red"')
    for result in (host.python("", env={"DEVSEL": "auto"}), host.devsel()):
        assert "lab.toml, line 1: the key 'colour' is unknown" in result.stderr


def test_the_sites_file_and_the_users_add_up(on):
    supplies.require_namespaces()
    host = on("nvidia-idle")
    host.script('avoid = 0\nsets = {mine = "0-3", ours = "5-7"}', "etc/devsel.toml")
    host.script('avoid = 5\nsets = {mine = "0-1"}', "home/.config/devsel.toml")
    host.script("avoid = 6", "elsewhere/devsel.toml")
    in_own_etc = "unshare", "-rm", "sh", "-c", 'mount --bind etc /etc && exec "$@"', "sh"
    code = "import devsel; print(*devsel.devices('@mine,count=all;@ours,count=all'))"

    def devices(**variables):
        env = {"DEVSEL_CONFIG": None, "XDG_CONFIG_HOME": None, "HOME": host.folder / "home"}
        return host.run(*in_own_etc, sys.executable, "-c", code, env=env | variables).stdout.split()

    assert devices() == ["cuda:1", "cuda:6", "cuda:7"]
    assert devices(XDG_CONFIG_HOME=host.folder / "elsewhere") == [
        f"cuda:{number}" for number in (1, 2, 3, 5, 7)
    ]


def test_gpu_goes_to_another_vendor_only_for_a_discrete_card(on):
    host = configured(on("all-vendors"), 'avoid = ["cuda", "rocm:0"]')
    assert host.witness(env={"DEVSEL": "auto"}) == {"xpu": ["card0"]}
    result = run(configured(on("intel-igpu"), "avoid = 0"), "; print(devsel.use())")
    assert (result.stdout, "xpu:0: avoided by '0'" in result.stderr) == ("cpu\n", True)


def test_torch_keeps_a_pick_on_its_vendor_and_has_no_say_in_the_files_numbers(on):
    host = configured(on("all-vendors"), "avoid = [0, 1, 2]")
    host.script("cuda = '13.0'", "torch/version.py")
    assert "cuda:2: avoided by" in run(host, "; devsel.use('free')", status=1).stderr
    host.script("hip = '6.4'", "torch/version.py")
    assert run(host, "; print(devsel.use('free'))").stdout == "rocm:0\n"
    assert "cuda:2: avoided by" in run(host, "; devsel.use('cuda:free')", status=1).stderr


def test_a_set_is_what_its_selector_gives(on):
    host = configured(on("amd-igpu"), 'sets = {big = "total=40G", small = "rocm:1"}')
    code = "; print(*map(devsel.resolve, ('total=40G', '@big', '@small')))"
    assert run(host, code).stdout == "rocm:0 rocm:0 rocm:1\n"


def test_a_set_may_hold_tiles_whatever_the_hierarchy(on):
    host = configured(on("intel"), 'avoid = "xpu:2.0"\nsets.some = "xpu:3.1,2"')
    assert host.witness(env={"DEVSEL": "@some"}) == {"xpu": ["card2", "card3.1"]}
    assert host.witness(env={"DEVSEL": "@some,count=all"}) == {"xpu": ["card3.1"]}
    flat = {"DEVSEL": "@some,count=all", "ZE_FLAT_DEVICE_HIERARCHY": "FLAT"}
    assert host.witness(env=flat) == {"xpu": ["card2.1", "card3.1"]}


@pytest.mark.parametrize(
    ("machine", "variable"),
    [("nvidia-idle", CVD), ("amd-idle", ROCR), ("amd-idle", HIP), ("intel", ZE)],
)
def test_no_pick_takes_an_avoided_or_excluded_card_under_any_mask(on, machine, variable):
    host, numbers = on(machine), st.integers(0, 5)
    (backend,) = on_cards(machine)
    picks = ["free", "best", "free,count=all", "reserve=1G,count=all", "rank", "count=all"]

    @settings(max_examples=8)
    @given(
        st.lists(numbers, min_size=2, unique=True),
        st.lists(numbers, min_size=1, max_size=2, unique=True),
        st.integers(0, 1),
        st.sampled_from(picks),
    )
    def check(mask, avoided, left_out, pick):
        mask = sorted(mask) if variable == ZE else mask
        configured(host, f"avoid = {json.dumps([f'{backend}:{number}' for number in avoided])}")
        env = {variable: ",".join(map(str, mask)), "DEVSEL": f"!{left_out},{pick}|cpu"}
        allowed = [number for number in mask if number not in (*avoided, mask[left_out])]
        seen, fit = host.witness(env=env).get(backend, []), on_cards(machine, *allowed)[backend]
        assert set(seen) <= set(fit)
        assert len(seen) == len(fit[:1] if pick in ("free", "best") else fit)

    check()


def test_many_unknown_keys_draw_a_few_warnings(on):
    host = configured(on("nvidia"), "".join(f"key{number} = 1\n" for number in range(10_000)))
    *first, last = host.python("", env={"DEVSEL": "auto"}).stderr.splitlines()
    assert (len(first), last.endswith("lab.toml has 9995 more unknown keys.")) == (5, True)


def test_the_limit_of_size_is_256_kib(on):
    host = configured(on("nvidia-two"), "avoid = 0\n#".ljust(256 << 10))
    assert host.witness(env={"DEVSEL": "auto"}) == cards(1)
    for path in (host.script("#".ljust((256 << 10) + 1), "large.toml"), "/dev/zero"):
        error = host.python("", env={"DEVSEL": "auto", "DEVSEL_CONFIG": path}, status=2).stderr
        assert f"{path}: it is larger than the limit of 256 KiB" in error


def test_a_pipe_is_refused_since_a_waiter_would_find_it_empty(on):
    host = on("nvidia-two")
    os.mkfifo(host.folder / "pipe")
    error = host.python("", env={"DEVSEL": "auto", "DEVSEL_CONFIG": "pipe"}, status=2).stderr
    assert "it is a pipe" in error
