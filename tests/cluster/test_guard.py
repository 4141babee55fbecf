import os
import signal
import time

import pytest
import submitit
import torch
from torch.utils.data import DataLoader

from vissl_tb import PreemptionGuard, TensorboardHook
from vissl_tb.log.storage.index import load_index

from support.children import Child, on_ranks


@pytest.mark.parametrize(
    ("signals", "requeues"), [(["SIGUSR2"], True), (["SIGTERM"], False), (["SIGUSR1", "SIGTERM"], False)]
)
def test_a_signal_to_one_rank_stops_all_at_one_step(tmp_path, log_dir, signals, requeues):
    def main(rank):
        requeued = []
        with (
            pytest.raises(SystemExit) as leaving,
            PreemptionGuard(requeue=lambda: requeued.append(rank)) as guard,
            TensorboardHook(tmp_path) as hook,
        ):
            hook.on_start(0)
            for step in range(100):
                if (rank, step) == (2, 7):
                    signal.raise_signal(signal.Signals[signals[0]])
                if guard.should_stop():
                    break
            if rank == 1 and signals[1:]:  # a scancel during the checkpoint
                signal.raise_signal(signal.Signals[signals[1]])
        return step, leaving.value.code, requeued

    code = 128 + signal.Signals[signals[-1]]
    assert on_ranks(3, main) == [(7, code, [0] if requeues else []), (7, code, []), (7, code, [])]
    attempt = load_index(log_dir).ledger.attempts[0]
    assert (attempt.ended, attempt.cause) == ("signalled", signals[0])


def test_with_no_signal_it_leaves_quietly_and_restores_the_handlers():
    before = signal.getsignal(signal.SIGTERM)
    with PreemptionGuard() as guard:
        assert not guard.should_stop()
    assert signal.getsignal(signal.SIGTERM) is before


def test_a_signalled_job_cannot_exit_with_0():
    before = signal.getsignal(signal.SIGUSR2)
    with pytest.raises(SystemExit) as leaving, PreemptionGuard(requeue=False):
        signal.raise_signal(signal.SIGUSR2)
        raise SystemExit(0)
    assert (leaving.value.code, signal.getsignal(signal.SIGUSR2)) == (128 + signal.SIGUSR2, before)


def test_data_loader_workers_outlive_a_term_to_the_whole_job(tmp_path):
    def main():
        os.setpgid(0, 0)
        with pytest.raises(SystemExit), PreemptionGuard() as guard:
            batches = iter(DataLoader(range(20), num_workers=2, multiprocessing_context="fork"))
            seen = [next(batches), next(batches)]
            if (scheduler := os.fork()) == 0:  # the signal must not come from the workers' parent
                os.killpg(0, signal.SIGTERM)
                os._exit(0)
            os.waitpid(scheduler, 0)
            time.sleep(0.5)
            assert guard.should_stop()
            return_value = torch.cat([*seen, *batches]).tolist()
        return return_value

    assert Child(main).result() == list(range(20))


def test_under_submitit_used_directly_a_warning_requeues(tmp_path):
    def task():
        saved = tmp_path / "step"
        start = int(saved.read_text()) if saved.exists() else 0
        with PreemptionGuard() as guard:
            for step in range(start, 10):
                if step == 4:
                    signal.raise_signal(signal.SIGUSR2)
                if guard.should_stop():
                    saved.write_text(str(step + 1))
                    break
        return start

    assert submitit.LocalExecutor(tmp_path).submit(task).result() == 5
