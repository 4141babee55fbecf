import pytest
import torch
import torch.distributed as dist

from vissl_tb import AtomicCheckpointer, SampleTable, ShardedSampler
from vissl_tb.testing import fake_job
from vissl_tb.training import sample_table

from support.children import die, on_ranks, until_killed
from support.logs import csv_rows


@pytest.mark.parametrize(("samples", "world_size"), [(10, 3), (1, 4)])
@pytest.mark.parametrize("pad", [True, False])
@pytest.mark.slow
def test_each_sample_once_and_no_leftovers(tmp_path, samples, world_size, pad):
    path = tmp_path / "out[1].csv"

    def killed_attempt():
        sample_table._RUN_BYTES = 0
        SampleTable(path).add([0, 99], square=[-1, -1])
        die()

    def main(rank):
        sample_table._RUN_BYTES = 200
        table = SampleTable(path)
        for index in ShardedSampler(samples, pad=pad):
            table.add(torch.tensor([index]), square=[index**2])
        table.merge(expected=samples)
        return csv_rows(path)

    until_killed(killed_attempt)
    assert len(list(tmp_path.iterdir())) == 1
    rows = [["index", "square"], *([str(index), str(index**2)] for index in range(samples))]
    assert on_ranks(world_size, main) == [rows] * world_size
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.slow
def test_errors_reach_every_rank_and_delete_nothing(tmp_path):
    path = tmp_path / "out.csv"
    path.write_text("earlier")

    def main(rank):
        table = SampleTable(path)
        table.add([2 * rank], label=[rank])
        with pytest.raises(ValueError, match="index 1 is missing"):
            table.merge(expected=3)
        part = table._spool.path
        if rank == 1:
            part.rename(tmp_path / "elsewhere")
        with pytest.raises(FileNotFoundError, match="rank 1's rows"):
            table.merge()
        assert path.read_text() == "earlier"
        dist.barrier()
        if rank == 1:
            (tmp_path / "elsewhere").rename(part)
            table.add([1], label=[5])
        table.merge(expected=3)

    on_ranks(2, main)
    assert csv_rows(path) == [["index", "label"], ["0", "0"], ["1", "5"], ["2", "1"]]


def test_text_stays_text_and_numbers_stay_numbers(tmp_path):
    texts = ["=1+1", "@cmd", "-2+3", "\t=a", 'a,"b"\nc', "-0.5", "é"]
    table = SampleTable(tmp_path / "out.csv")
    table.add(range(7), **{"=name": texts, "score": -torch.ones(7), "top": torch.arange(14).view(7, 2)})
    table.merge()
    header, *rows = csv_rows(tmp_path / "out.csv")
    assert header == ["index", "'=name", "score", "top"]
    assert [row[1] for row in rows] == ["'=1+1", "'@cmd", "'-2+3", "'\t=a", 'a,"b"\nc', "-0.5", "é"]
    assert rows[1][2:] == ["-1.0", "[2, 3]"]


def test_bad_columns_raise_and_keep_earlier_rows(tmp_path):
    table = SampleTable(tmp_path / "out.csv")
    table.add([0], a=[1])
    for indices, columns in (
        ([1, 2], {"a": [1]}),
        ([1], {"b": [1]}),
        ([0.5], {"a": [1]}),
        ([1], {"index": [1]}),
    ):
        with pytest.raises(ValueError):
            table.add(indices, **columns)
    with fake_job(world_size=2), pytest.raises(RuntimeError, match="process group"):
        table.merge()
    table.merge()
    assert csv_rows(tmp_path / "out.csv") == [["index", "a"], ["0", "1"]]


def test_no_path_turns_it_off(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = SampleTable(None)
    table.add([0], a=[1])
    table.merge(expected=5)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_one_checkpoint_evaluates_alike_on_1_2_and_3_ranks(tmp_path):
    from vissl_tb.demo.train import convnet, datasets, evaluate

    AtomicCheckpointer(convnet(), tmp_path).save("model")
    images = torch.utils.data.TensorDataset(*datasets()[1][:359])

    def main(rank):
        AtomicCheckpointer(model := convnet(), tmp_path).resume_or_load("")
        return evaluate(model, images, tmp_path / "rows.csv"), csv_rows(tmp_path / "rows.csv")

    results = [result for world_size in (1, 2, 3) for result in on_ranks(world_size, main)]
    accuracy, (_, *rows) = results[0]
    assert accuracy == sum(label == predicted for _, label, predicted in rows) / 359
    assert results == [results[0]] * 6


def test_on_a_full_disk_add_does_not_sort_everything_again_each_time(tmp_path, monkeypatch):
    tries, real = [], sample_table.RowSpool.write_run
    monkeypatch.setattr(sample_table, "_RUN_BYTES", 1000)
    monkeypatch.setattr(sample_table.RowSpool, "write_run", lambda self: tries.append(1) or real(self))
    (tmp_path / "folder").touch()
    table = SampleTable(tmp_path / "folder" / "rows.csv")
    for index in range(2000):
        table.add([index], value=[index])
    assert 0 < len(tries) < 12
    (tmp_path / "folder").unlink()
    table.merge(expected=2000)
