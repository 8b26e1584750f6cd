from functools import partial

import pytest
import torch

from tenuto import Engine, InvalidInput
from tenuto.engine import limits
from tenuto.engine.container import container_headroom, cpu_quotas, usable_cores
from tests.engine.support import Scripted


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


def test_memory_limits_count_up_the_tree_and_leave_out_droppable_cache(tmp_path):
    files = {
        "proc/self/cgroup": "0::/pod/app\n",
        "sys/fs/cgroup/pod/app/memory.max": "max\n",
        "sys/fs/cgroup/pod/memory.max": "1000\n",
        "sys/fs/cgroup/pod/memory.current": "700\n",
        "sys/fs/cgroup/pod/memory.stat": "anon 500\ninactive_file 200\n",
    }
    assert container_headroom(write(tmp_path, files)) == [500]


def test_cpu_quotas_count_whole_cores_up_the_tree(tmp_path):
    files = {
        "proc/self/cgroup": "0::/pod/app\n",
        "sys/fs/cgroup/pod/app/cpu.max": "max 100000\n",
        "sys/fs/cgroup/pod/cpu.max": "250000 100000\n",
        "sys/fs/cgroup/cpu.max": "50000 100000\n",
    }
    assert cpu_quotas(write(tmp_path, files)) == [2, 1]
    assert usable_cores(tmp_path) == 1


def test_cpu_quotas_of_cgroup_v1(tmp_path):
    files = {
        "proc/self/cgroup": "4:cpu,cpuacct:/app\n3:cpuset:/\n",
        "sys/fs/cgroup/cpu,cpuacct/app/cpu.cfs_quota_us": "300000\n",
        "sys/fs/cgroup/cpu,cpuacct/app/cpu.cfs_period_us": "100000\n",
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "-1\n",
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000\n",
    }
    assert cpu_quotas(write(tmp_path, files)) == [3]


def test_threads_stay_within_the_quota_unless_they_are_given(monkeypatch, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    monkeypatch.setattr(limits, "cpu_quotas", lambda root: [4, 2])
    for given, expected in [(3, 3), (None, 2), (1, 1), (None, 1)]:
        with Engine(Scripted(), threads=given) as engine:
            assert engine.session().send(lambda state: torch.get_num_threads()) == expected


@pytest.mark.parametrize("threads", [0, 1.5, "2", True, 10**6])
def test_a_bad_number_of_threads_is_refused(threads):
    with pytest.raises(InvalidInput, match="threads must be a count"):
        Engine(Scripted(), threads=threads)
