import ipaddress
import json
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from pyrep.cli import main
from pyrep.errors import InputError
from pyrep.run.folder import RunFolder
from pyrep.sweep import read_plan
from pyrep.sweep.cluster import LOOPBACK, loopback_only
from tests.run.processes import is_alive, pyrep_process, saves, wait_until

TINY = 'method = "cswm"\nenv = "shapes"\npreset = "quick"\nepisodes = 3\neval-episodes = 20\nwidth = 16\nout = "runs"\n'


def sweep_file(folder, text):
    (folder / "sweep.toml").write_text(text)
    return folder / "sweep.toml"


def runs_in(folder):
    return [path.parent for path in sorted(folder.glob("runs/*/config.json"))]


@pytest.mark.parametrize(
    ("name", "count"),
    {
        "cswm-main": 76,
        "cswm-ablations": 32,
        "mpr-main": 780,
        "mpr-ablations": 650,
        "care-main": 180,
        "care-ablations": 140,
    }.items(),
)
def test_the_shipped_files(name, count):
    assert len(read_plan(Path(__file__).parents[2] / "sweeps" / f"{name}.toml").jobs) == count


def test_a_file_can_grow_without_renaming_its_runs(tmp_path):
    def names(text):
        return {job.name for job in read_plan(sweep_file(tmp_path, f'method = "care"\n{text}')).jobs}

    larger = names('device = "cpu"\nseed = [2, 1, 1]\n[[grid]]\ndiscount = [0.99, 0.9]\n[[grid]]\ndiscount = 0.9')
    assert names("") < larger
    assert len(larger) == 4
    assert all(re.fullmatch(r"[\w=.,-]+", name) for name in names('env = ["../x y", "../x/y"]'))
    assert len(names('env = ["../x y", "../x/y"]')) == 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed = 1", "needs a method"),
        ('method = "spr"', "unknown method 'spr'. Did you mean 'mpr'"),
        ('method = "mpr"\nseeds = [1]', "unknown setting 'seeds'. Did you mean 'seed'"),
        ('method = "mpr"\ncpu = 2', "Did you mean 'cpus'"),
        ('method = "mpr"\ngpus = 2', "a share of one GPU"),
        ('method = "mpr"\nseed = []', "seed is an empty list"),
        ('method = "mpr"\ndiscount = [0.5, 2]', "discount must be from 0 to 1, not 2"),
        ('method = "mpr"\n[[grid]]\ncpus = 2', "belongs above the first"),
        ('method = "cswm"\nenv = [["shapes"]]', "env must be one value or a flat list"),
        (f'method = "mpr"\nseed = {[*range(200)]}\nhidden = {[*range(200)]}', "40,000 runs"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_file_is_refused(text, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read_plan(sweep_file(tmp_path, text))


def addresses_in(trace):
    found = re.findall(r'inet_addr\("(.+?)"\)|AF_INET6, "(.+?)"', trace)
    addresses = {ipaddress.ip_address(v4 or v6) for v4, v6 in found}
    return {getattr(address, "ipv4_mapped", None) or address for address in addresses}


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_a_local_sweep_survives_a_failure_keeps_to_loopback_and_skips_what_is_done(tmp_path, capsys):
    file = sweep_file(tmp_path, TINY + "steps = 20\nlearning_rate = [1e30, 1e-3]")
    tracer = f"strace -f --seccomp-bpf -qq -e trace=bind,connect,sendto,sendmsg -o {tmp_path}/trace".split()
    done = subprocess.run([*tracer, sys.executable, "-m", "pyrep", "sweep", file], capture_output=True, text=True)
    assert (done.returncode, done.stdout.startswith("1 of 2 runs are finished")) == (1, True), done.stderr
    assert re.search(r"learning_rate=1e_30.*: loss became", done.stderr)
    addresses = addresses_in((tmp_path / "trace").read_text())
    assert addresses
    assert all(address.is_loopback for address in addresses), addresses
    main(["sweep", str(sweep_file(tmp_path, TINY + "steps = 20"))])
    assert "0 of 1 runs are left" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("number", "ctrl_c", "code"),
    [(signal.SIGINT, signal.SIG_DFL, 130), (signal.SIGTERM, signal.SIG_IGN, -signal.SIGTERM)],
    ids=["ctrl-c", "sigterm in the background"],
)
def test_a_signal_saves_every_run_and_leaves_no_process(number, ctrl_c, code, tmp_path):
    with pyrep_process(f"sweep {sweep_file(tmp_path, TINY + 'steps = 10_000_000')}", ctrl_c) as sweep:
        wait_until(lambda: any("step/s" in log.read_text() for log in tmp_path.glob("runs/logs/*")))
        family = psutil.Process(sweep.pid).children(recursive=True)
        sweep.send_signal(number)
        assert "The same command goes on" in sweep.communicate()[1]
    assert (sweep.returncode, saves(*runs_in(tmp_path))) == (code, 1)
    wait_until(lambda: not any(map(is_alive, family)))


def test_a_killed_nodes_run_goes_on_elsewhere(tmp_path):
    file = sweep_file(tmp_path, TINY + "steps = 400\ncheckpoint-seconds = 0\nseed = [1, 2]")
    with loopback_only():
        from ray.cluster_utils import Cluster

        cluster, node = Cluster(), {"num_cpus": 1, "node_ip_address": LOOPBACK, "object_store_memory": 10**8}
        try:
            cluster.add_node(**node, include_dashboard=False)
            doomed = cluster.add_node(**node)
            with pyrep_process(f"sweep {file} --address {cluster.address}") as sweep:
                wait_until(lambda: sum(saves(run) > 5 for run in runs_in(tmp_path)) == 2)
                raylet = psutil.Process(doomed.all_processes["raylet"][0].process.pid)
                for process in [raylet, *raylet.children(recursive=True)]:
                    process.kill()
                said = sweep.communicate(timeout=240)
        finally:
            cluster.shutdown()
    assert sweep.returncode == 0, said
    starts = {log.stem: re.findall(r"from step (\d+)", log.read_text()) for log in tmp_path.glob("runs/logs/*")}
    (lost,) = (tmp_path / "runs" / name for name, steps in starts.items() if len(steps) == 2 and int(steps[1]) >= 5)
    assert [row["step"] for row in RunFolder(lost).read_log()] == list(range(2, 401, 2))
    assert all(json.loads((run / "results.json").read_text())["step"] == 400 for run in runs_in(tmp_path))
