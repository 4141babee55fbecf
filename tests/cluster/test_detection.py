import json
import os
import sys

import pytest
from fvcore.common.registry import Registry

import vissl_tb
from vissl_tb import Job, Ranks, detect_job, detect_ranks
from vissl_tb.cluster import jobs
from vissl_tb.cluster.schedulers import SCHEDULERS
from vissl_tb.testing import fake_job

from support.children import on_ranks
from support.processes import ROOT, cli, run

CAPTURED = json.loads((ROOT / "tests" / "data" / "slurm_envs.json").read_text())


def env_of(text):
    return dict(pair.split("=", 1) for pair in text.split())


@pytest.mark.parametrize("entry", CAPTURED, ids=lambda entry: entry["name"])
def test_environments_captured_on_slurm(entry):
    assert detect_job(entry["env"]).id == entry["job_id"]
    assert detect_ranks(entry["env"])[:2] == (entry["rank"], entry["world_size"])


@pytest.mark.parametrize(
    ("variables", "job"),
    [
        ("", ("local", "local", 0)),
        ("JOB_ID=7 BATCH_JOB_ID=8 TORCHELASTIC_RUN_ID=none SLURM_JOB_ID=", ("local", "local", 0)),
        (
            "SLURM_JOB_ID=7 SLURM_ARRAY_JOB_ID=5 SLURM_ARRAY_TASK_ID=2 SLURM_RESTART_COUNT=3",
            ("7", "slurm", 3),
        ),
        ("SLURM_JOB_ID=7 SUBMITIT_LOCAL_JOB_ID=8 TORCHX_JOB_ID=a DLTS_JOB_ID=b", ("7", "slurm", 0)),
        ("SLURM_JOB_ID=7 VISSL_TB_JOB_ID=mine", ("mine", "explicit", 0)),
        ("SLURM_JOB_ID=7 SKYPILOT_TASK_ID=sky-managed-a_1-0", ("sky-managed-a_1-0", "skypilot", 0)),
        ("PBS_JOBID=12[3].srv PBS_ARRAY_INDEX=3", ("12[3].srv", "pbs", 0)),
        ("LSB_JOBID=748 LSB_JOBINDEX=0", ("748", "lsf", 0)),
        ("LSB_JOBID=748 LSB_JOBINDEX=2 LSB_RESTART=Y", ("748_2", "lsf", 1)),
        ("JOB_ID=9 SGE_TASK_ID=undefined RESTARTED=0", ("9", "grid_engine", 0)),
        ("JOB_ID=9 SGE_TASK_ID=4 RESTARTED=2", ("9_4", "grid_engine", 1)),
        ("FLUX_JOB_ID=ƒD2e73NP", ("fD2e73NP", "flux", 0)),
        ("FLUX_ENCLOSING_ID=fD2e73NP", ("fD2e73NP", "flux", 0)),
        ("FLUX_JOB_ID=fB FLUX_JOB_ID_PATH=/ƒA/ƒB", ("fA/fB", "flux", 0)),
        ("AWS_BATCH_JOB_ID=ab-12#1 AWS_BATCH_JOB_ATTEMPT=2", ("ab-12", "aws_batch", 1)),
        ("AWS_BATCH_JOB_ID=ab-12:3 AWS_BATCH_JOB_ATTEMPT=1", ("ab-12:3", "aws_batch", 0)),
        ("TRAINING_JOB_NAME=net-2018", ("net-2018", "sagemaker", 0)),
        ("AZUREML_RUN_ID=run AZUREML_ROOT_RUN_ID=pipeline", ("run", "azure_ml", 0)),
        ("DLWS_JOB_ID=u-1", ("u-1", "dlts", 0)),
        ("TORCHX_JOB_ID=kubernetes://s/app", ("kubernetes://s/app", "torchx", 0)),
    ],
)
def test_job_ids(variables, job):
    assert detect_job(env_of(variables)) == job


@pytest.mark.parametrize(
    ("variables", "ranks"),
    [
        ("", (0, 1, 0, 1, 0, 1)),
        ("LOCAL_RANK=-1", (0, 1, 0, 1, 0, 1)),
        ("SLURM_JOB_ID=1 SLURM_PROCID=2 SLURM_NTASKS=4", (2, 4)),
        ("SLURM_PROCID=3 SLURM_STEP_NUM_TASKS=5 SLURM_NODEID=1 SLURM_LOCALID=0 SLURM_STEP_NUM_NODES=2"
         " SLURM_STEP_TASKS_PER_NODE=3,2 PMI_RANK=3 PMI_SIZE=5", (3, 5, 0, 2, 1, 2)),
        ("RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_WORLD_SIZE=4 GROUP_RANK=1", (5, 8, 1, 4, 1, 2)),
        ("RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_SIZE=4 CROSS_RANK=1 CROSS_SIZE=2", (5, 8, 1, 4, 1, 2)),
        ("RANK=0 WORLD_SIZE=2 LOCAL_RANK=1", (1, 2, 1)),
        ("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 LOCAL_RANK=1 WORLD_SIZE=2", (1, 2, 1)),
        ("SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 LOCAL_RANK=0", (1, 2, 0)),
        ("LOCAL_RANK=0 NODE_RANK=1 WORLD_SIZE=8", (4, 8, 0, 4, 1, 2)),
        ("LOCAL_RANK=3", (3, 4, 3)),
        ("HOROVOD_RANK=3 HOROVOD_SIZE=4 HOROVOD_LOCAL_RANK=1 HOROVOD_LOCAL_SIZE=2", (3, 4, 1, 2, 1, 2)),
        ("MV2_COMM_WORLD_RANK=1 MV2_COMM_WORLD_SIZE=2 MV2_COMM_WORLD_LOCAL_RANK=0", (1, 2, 0)),
        ("PMI_ID=1 PMI_SIZE=2 MPI_LOCALRANKID=1", (1, 2, 1)),
        ("PALS_RANKID=2 PALS_LOCAL_RANKID=0", (2, 3, 0)),
        ("PMIX_RANK=1", (1, 2)),
        ("FLUX_TASK_RANK=1 FLUX_TASK_LOCAL_ID=0 FLUX_JOB_SIZE=2 FLUX_JOB_NNODES=2 PMI_RANK=1 PMI_SIZE=2",
         (1, 2, 0, 1, 1, 2)),
        ("_CONDOR_PROCNO=1 _CONDOR_NPROCS=2", (1, 2, 0, 1, 1, 2)),
        ("JSM_NAMESPACE_RANK=1 JSM_NAMESPACE_SIZE=6 JSM_NAMESPACE_LOCAL_RANK=1", (1, 6, 1)),
        ("FLUX_TASK_RANK=2 FLUX_JOB_SIZE=4 FLUX_TASK_LOCAL_ID=0 FLUX_JOB_NNODES=2", (2, 4, 0, 2, 1, 2)),
        ("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 SUBMITIT_LOCAL_GLOBALID=1 SUBMITIT_LOCAL_NTASKS=2", (1, 2)),
    ],
)  # fmt: skip
def test_ranks(variables, ranks):
    assert detect_ranks(env_of(variables))[: len(ranks)] == ranks


@pytest.mark.slow
def test_a_process_group_outranks_the_environment():
    with fake_job(rank=0, world_size=1):
        assert on_ranks(2, lambda rank: detect_ranks()) == [Ranks(rank, 2, rank, 2, 0, 1) for rank in (0, 1)]


@pytest.mark.parametrize(
    "variables",
    [
        "RANK=first",
        "RANK=4 WORLD_SIZE=4",
        "SLURM_RESTART_COUNT=x SLURM_JOB_ID=1",
        "LSB_JOBID=%J",
        "_CONDOR_JOB_AD=/gone",
    ],
)
def test_a_malformed_variable_is_named(variables):
    with pytest.raises(ValueError, match=variables.partition("=")[0]):
        detect_job(env_of(variables)), detect_ranks(env_of(variables))


@pytest.mark.parametrize("scheduler", [row.name for row in SCHEDULERS])
def test_a_fake_job_has_one_id_on_all_ranks_and_attempts_and_leaves_no_trace(scheduler, monkeypatch):
    monkeypatch.setenv("SKYPILOT_TASK_ID", "real")
    before = dict(os.environ)
    for rank in (0, 1):
        with fake_job(scheduler, 42, rank, world_size=2, restart_count=rank):
            assert detect_job()[:2] == ("42", scheduler)
            assert detect_ranks()[:3] == (rank, 2, rank)
    assert os.environ == before


def test_users_resolvers_go_first_and_their_errors_name_them(monkeypatch, tmp_path):
    monkeypatch.setattr(jobs, "_registered", Registry("test"))

    @vissl_tb.register_job_resolver
    def slurm(env):
        return Job(env["MINE"], "mine", int(env.get("TRY", 0))) if "MINE" in env else None

    assert detect_job({"SLURM_JOB_ID": "1", "MINE": "2"}) == ("2", "mine", 0)
    assert detect_job({"SLURM_JOB_ID": "1"}) == ("1", "slurm", 0)
    with pytest.raises(ValueError, match="resolver 'slurm' failed"):
        detect_job({"MINE": "2", "TRY": "x"})
    monkeypatch.setenv("MINE", "2")
    monkeypatch.setenv("PBS_JOBID", "3")
    assert vissl_tb.TensorboardHook(tmp_path, job_resolver="pbs").log_dir.name == "3"
    with pytest.raises(ValueError, match="did you mean pbs"):
        vissl_tb.TensorboardHook(tmp_path, job_resolver="PBS").on_start(0)


@pytest.mark.slow
def test_a_resolver_from_an_installed_package(tmp_path):
    (tmp_path / "pyproject.toml").write_text(
        '[build-system]\nrequires = ["hatchling"]\nbuild-backend = "hatchling.build"\n'
        '[project]\nname = "cobalt_ids"\nversion = "1"\n'
        '[project.entry-points."vissl_tb.job_resolvers"]\ncobalt = "cobalt_ids:resolve"\n'
    )
    (tmp_path / "cobalt_ids").mkdir()
    (tmp_path / "cobalt_ids" / "__init__.py").write_text(
        "from vissl_tb import Job\ndef resolve(env):\n    return Job(env['COBALT_JOBID'], 'cobalt')\n"
    )
    install = ["install", "--no-build-isolation", "--no-index", "--target", tmp_path / "site"]
    run(sys.executable, "-m", "pip", *install, tmp_path)
    env = {
        "PYTHONPATH": str(tmp_path / "site"),
        "SLURM_JOB_ID": "1",
        "SLURM_PROCID": "1",
        "SLURM_NTASKS": "2",
    }
    shown = cli("env", env={**env, "COBALT_JOBID": "55"}, cwd=tmp_path).stdout
    for text in (
        "55 (cobalt",
        "COBALT_JOBID=55",
        "1 of 2",
        "SLURM_PROCID=1",
        str(tmp_path / "tb_logs" / "55"),
    ):
        assert text in shown
    assert "resolver 'cobalt' failed" in cli("env", env=env, code=2).stderr
