"""Jobs under a real Slurm. Another user's job always has cards 0 and 1 of the node."""

import re
import sys
import textwrap

import pytest

from masks import CVD, ROCR, ZE
from rig import supplies
from support import ROOT, on_cards

pytestmark = pytest.mark.slurm

VENDORS = ["nvidia-idle", "amd-idle", "intel"]
ANOTHER_JOB = """
sbatch -Q -w n1 --gres=gpu:2 -o /dev/null --wrap 'touch started; sleep 900'
until [ -e started ]; do sleep 0.05; done
srun() { command srun -Q -w n1 "$@"; }
batch() { script=$1; shift; sbatch -Q -w n1 -o out -e err "$@" --wrap "$script; touch done"; show; }
show() { until [ -e done ]; do sleep 0.05; done; cat out; cat err >&2; rm done; }
"""
# It prints its rank and its cards, and knows nothing of devsel.
TASK = "import os, witness; witness.report([int(os.environ['SLURM_LOCALID']), witness.seen()])"


class Cluster:
    def __init__(self, host, machine):
        self.host, self.machine = host, machine
        host.script(TASK, "task.py")

    def run(self, script, *, flags=None):
        """Run a shell script on the login host. `batch SCRIPT OPTIONS` waits for a batch job."""
        env = {"GPUS": 6 if self.machine == "intel" else 8, "GRES_FLAGS": flags}
        return self.host.run(
            supplies.slurm(), "sh", "-ec", ANOTHER_JOB + textwrap.dedent(script), env=env
        )

    def ranks_on(self, *shares):
        return [[rank, on_cards(self.machine, *share)] for rank, share in enumerate(shares)]


def by_rank(values):
    return sorted(values, key=lambda value: value[0])


@pytest.fixture(params=VENDORS)
def cluster(request, on):
    return Cluster(on(request.param), request.param)


@pytest.fixture
def nvidia(on):
    return Cluster(on("nvidia-idle"), "nvidia-idle")


def test_a_submitters_cap_does_not_follow_its_job(nvidia):
    result = nvidia.run("""
        echo 'env | grep -c "^CUPY_\\|^XLA_\\|^_DEVSEL_CAP" || true' > count.sh
        echo 'import os; os.system("sh count.sh")' > count.py
        devsel run 7,reserve=6G -- sh -c 'python count.py; srun -Q --gres=gpu:1 python count.py'
    """)
    assert result.stdout.split() == ["3", "0"]


def test_tasks_that_slurm_has_bound_keep_all_their_cards(cluster):
    result = cluster.run("""
        export DEVSEL=gpu:rank
        srun -n2 --gpus-per-task=2 python task.py
        srun -n2 --gres=gpu:4 --gpu-bind=per_task:2 python task.py
        srun -n2 --gres=gpu:4 --gpu-bind=mask_gpu:0xc,0x30 python task.py
        srun -n2 --gres=gpu:4 --gpu-bind=mask_gpu:0x3c python task.py
        srun -n2 --gres=gpu:4 --gpu-bind=closest python task.py
        srun -n2 --gres=gpu:4 python task.py
        batch 'srun python task.py' -n2 --gpus-per-task=2
    """)
    steps = [by_rank(result.values[at : at + 2]) for at in range(0, len(result.values), 2)]
    assert steps == [cluster.ranks_on((2, 3), (4, 5))] * 7
    assert result.stderr == ""


@pytest.mark.parametrize(
    "submitter",
    ["python submit.py cpu", "python submit.py gpu:1", "DEVSEL=gpu:2,free python submit.py"],
)
def test_a_submitters_selection_does_not_follow_its_job(cluster, submitter):
    submit = """
        import subprocess, sys, devsel
        for selector in sys.argv[1:]:
            devsel.use(selector)
        subprocess.run("srun -Q -w n1 --gres=gpu:2 python job.py".split(), check=True)
        job = "--wrap", "python job.py; touch done"
        subprocess.run([*"sbatch -Q -w n1 --gres=gpu:2 -o out -e err".split(), *job], check=True)
    """
    job = """
        import os, witness
        left = [name for name in os.environ if name.startswith(("_DEVSEL", "JAX_", "APPT"))]
        witness.report([witness.seen(), left])
    """
    cluster.host.script(submit, "submit.py")
    cluster.host.script(job, "job.py")
    result = cluster.run(f"{submitter}; show")
    assert (result.values, result.stderr) == ([[on_cards(cluster.machine, 2, 3), []]] * 2, "")


@pytest.mark.frameworks
@pytest.mark.parametrize("selector", ["cpu", "gpu:1"])
def test_a_submitters_selection_does_not_follow_a_job_of_submitit(cluster, selector):
    supplies.require_module("submitit")
    cluster.host.script(f"""
        import pickle, time, devsel, submitit, witness
        devsel.use({selector!r})
        executor = submitit.SlurmExecutor("jobs")
        executor.update_parameters(gres="gpu:2", nodelist="n1", time=5)
        result = executor.submit(witness.seen).paths.result_pickle
        while not result.exists():  # `job.result()` would ask for the accounts, which are not kept.
            time.sleep(0.05)
        witness.report(pickle.loads(result.read_bytes())[1])
    """)
    assert cluster.run("python app.py").value == on_cards(cluster.machine, 2, 3)


def test_a_job_on_the_submitters_own_host_is_not_pulled_onto_its_cards(cluster):
    """The submitter has cards 2 and 3, and its guard keeps it on card 3."""
    inner = "sbatch -Q -w n1 --gres=gpu:2 -o out -e err --wrap 'python task.py; touch done'"
    cluster.host.script(f"{inner}; until [ -e done ]; do sleep 0.05; done", "submit.sh")
    result = cluster.run("srun --gres=gpu:2 devsel run gpu:1,free -- sh submit.sh; show")
    assert (result.values, result.stderr) == (cluster.ranks_on((4, 5)), "")


def test_a_job_that_is_not_python_gets_its_own_cards_and_no_library(nvidia):
    """Its node may lack the library's file, and ld.so would then complain at every start."""
    nvidia.host.script(f"{supplies.native()}/witness; cat /proc/$$/maps", "task.sh")
    result = nvidia.run("""
        devsel run cuda:7 -- sh -ec '
            srun -Q -w n1 --gres=gpu:2 sh task.sh
            sbatch -Q -w n1 --gres=gpu:2 -o out -e err --wrap "sh task.sh; touch done"'
        show
    """)
    assert (result.values, result.stderr) == ([on_cards("nvidia", 2, 3)] * 2, "")
    assert "devsel_guard" not in result.stdout


def test_a_job_keeps_a_mask_that_happens_to_be_its_submitters(nvidia):
    result = nvidia.run("""
        export CUDA_VISIBLE_DEVICES=0,2
        devsel run cuda:1 -- sh -c 'srun -Q -w n1 --gres=gpu:1 python task.py'
    """)
    assert result.values == nvidia.ranks_on((2,))


def test_a_selection_in_front_of_srun_warns_and_holds_where_the_step_has_its_cards(cluster):
    result = cluster.run("""
        batch 'devsel run gpu:2,3,rank -- srun python task.py' -n2 --gres=gpu:4
        batch 'srun devsel run gpu:2,3,rank -- python task.py' -n2 --gres=gpu:4
    """)
    assert by_rank(result.values[:2]) == by_rank(result.values[2:]) == cluster.ranks_on((4,), (5,))
    (warning,) = result.stderr.splitlines()
    assert warning.endswith("srun [OPTIONS] devsel run gpu:2,3,rank -- COMMAND")


def test_a_selection_ends_aloud_at_a_step_that_has_other_cards(cluster):
    step = "srun -n1 --gres=gpu:1 python task.py"
    result = cluster.run(f"""batch 'devsel run gpu:3,free -- sh -c "{step}"' --gres=gpu:4""")
    assert result.values == cluster.ranks_on((2,))
    assert result.stderr.count("that selection ends here") == 1


def test_a_selection_stays_inside_gpus_that_slurm_names_but_does_not_mask(cluster):
    result = cluster.run(
        """
        DEVSEL=gpu srun --gres=gpu:2 python task.py
        batch 'devsel run gpu -- devsel run gpu:1 -- python task.py' --gres=gpu:2
        DEVSEL=gpu:rank srun -n2 --gpus-per-task=2 python task.py | sort
        """,
        flags="no_gpu_env",
    )
    expected = [(2, 3)], [(3,)], [(2, 3), (4, 5)]
    assert result.values == [rank for shares in expected for rank in cluster.ranks_on(*shares)]
    assert result.stderr == ""


def test_an_unbound_step_of_a_batch_job_stays_inside_the_jobs_gpus(cluster):
    step = "DEVSEL=gpu:rank srun --gpu-bind=none python task.py"
    result = cluster.run(f"batch '{step}' -n2 --gpus-per-task=2")
    assert (by_rank(result.values), result.stderr) == (cluster.ranks_on((2, 3), (4, 5)), "")


def test_a_batch_job_is_not_held_to_the_gpus_of_the_step_that_submitted_it(nvidia):
    inner = "sbatch -Q -w n1 --gres=gpu:1 -o out -e err --wrap 'python task.py; touch done'"
    nvidia.host.script(f"DEVSEL=gpu {inner}; until [ -e done ]; do sleep 0.05; done", "submit.sh")
    result = nvidia.run("srun --gres=gpu:2 sh submit.sh; show", flags="no_gpu_env")
    assert result.values == nvidia.ranks_on((4,))


def test_a_job_stays_inside_its_grant_whatever_its_mask_says(cluster):
    mask = {"nvidia-idle": CVD, "amd-idle": ROCR, "intel": ZE}[cluster.machine]
    result = cluster.run(f"""
        batch 'export {mask}=0; devsel run gpu -- python task.py' --gres=gpu:1
        DEVSEL=gpu srun -n2 --gres=gpu:2 --gpu-bind=none python task.py | sort
        DEVSEL=auto srun python task.py
    """)
    unbound = cluster.ranks_on((2, 3), (2, 3))
    assert result.values == [*cluster.ranks_on((2,)), *unbound, [0, {}]]
    overruled, no_gpu = result.stderr.splitlines()
    assert f"{mask}='0' shows cards that Slurm has not granted" in overruled
    assert "using cpu, since Slurm has granted this job no GPU" in no_gpu


def test_slurm_is_asked_for_each_nodes_own_gpus_and_an_error_says_how_to_get_one(nvidia):
    result = nvidia.run("""
        unbound="-N2 --ntasks-per-node=2 --gres=gpu:2 --gpu-bind=none"
        DEVSEL=gpu command srun -Q $unbound python task.py
        DEVSEL=gpu:7 DEVSEL_GRANT=0 srun python task.py
        ! DEVSEL=gpu srun python task.py
    """)
    *unbound, unheeded = result.values
    both = nvidia.ranks_on((0, 1), (0, 1)) + nvidia.ranks_on((2, 3), (2, 3))
    assert (sorted(unbound, key=str), [unheeded]) == (sorted(both, key=str), nvidia.ranks_on((7,)))
    assert "no GPU. Ask for one, as in `srun --gres=gpu:1 COMMAND`" in result.stderr


def test_each_of_two_nodes_splits_its_own_cards(nvidia):
    result = nvidia.run("""
        command srun -Q -N2 --ntasks-per-node=2 --gres=gpu:2 devsel run gpu:rank -- python task.py
    """)
    assert sorted(result.values, key=str) == sorted(
        nvidia.ranks_on((2,), (3,)) + nvidia.ranks_on((0,), (1,)), key=str
    )


@pytest.mark.frameworks
def test_jax_gives_a_rank_with_its_own_mask_the_devices_that_it_sees(nvidia):
    """This JAX has no CUDA, so the witness is the list that it would give to its CUDA plugin."""
    supplies.require_module("jax")
    nvidia.host.script("""
        import jax, witness
        jax.distributed.initialize()
        numbers = map(int, jax.config.values["jax_cuda_visible_devices"].split(","))
        witness.report([jax.process_index(), {"cuda": [witness.cuda()[n] for n in numbers]}])
    """)
    result = nvidia.run(f"DEVSEL=gpu:rank srun -n2 --gres=gpu:4 {sys.executable} app.py")
    assert by_rank(result.values) == nvidia.ranks_on((2, 3), (4, 5))


def test_the_recipes_of_the_manual(cluster):
    page = (ROOT / "docs/how-to/slurm.md").read_text()
    first_two, one_each, batch = re.findall(r"^```sh elsewhere\n(.*)", page, re.M)
    cluster.host.script(TASK, "train.py")
    result = cluster.run(f"""
        {first_two}
        {one_each}
        sbatch() {{ command sbatch -Q -w n1 -o out "$@"; }}
        {batch}
        until [ "$(grep -cs '{{' out)" = 2 ]; do sleep 0.05; done
        sed -n 's/^\\[[a-z]*:.] //p' out
    """)
    together, tasks, copies = result.values[0], result.values[1:5], result.values[5:]
    assert [together] == cluster.ranks_on([2, 3])
    assert by_rank(tasks) == cluster.ranks_on([2], [3], [4], [5])
    assert sorted(copies, key=str) == sorted(cluster.ranks_on([2]) + cluster.ranks_on([3]), key=str)
