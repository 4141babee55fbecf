"""Says what an experiment is. Every command, chart and data frame asks `experiments_under`.

An experiment is the jobs that went on from one another, with their sub-runs. A branch is one of its own.

    sweep/lr=0.1/tb_logs/100             the first job: its main run       \\
    sweep/lr=0.1/tb_logs/100/valid       a sub-run                          > one experiment, `lr=0.1`
    sweep/lr=0.1/tb_logs/107             submitted again, and resumed      /
    sweep/lr=0.1/tb_logs/107/lower       a branch: the experiment `lr=0.1/lower`

Only names and indexes are read.
"""

import glob
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from vissl_tb.analysis.jobs import Job, ask_scheduler, jobs_of
from vissl_tb.analysis.run_paths import paths_across_jobs
from vissl_tb.analysis.runs import (
    Hparams,
    Role,
    Run,
    belongs_to_a_job,
    common_folder,
    hparams_in_path,
    is_logs_folder,
    load_run,
    logs_nearby,
    logs_under,
    parse_value,
    run_name,
)
from vissl_tb.analysis.segments import MetricValue, statistic_of, value_at
from vissl_tb.common.file_names import LOGS_FOLDER
from vissl_tb.common.reporting import InputError, logger
from vissl_tb.common.secrets import masked_value
from vissl_tb.common.text import natural_order, path_component
from vissl_tb.log.format.entries import HPARAMS_PREFIX
from vissl_tb.log.layout import find_logs
from vissl_tb.log.read.attempts import LivenessChecker, TimeAccount, account_time
from vissl_tb.log.read.index import Index

_STATISTICS = ("last", "min", "max")
# Lightning and Hugging Face make a new folder at each start.
_NUMBERED_FOLDER = re.compile(r"version_\d+|[A-Z][a-z]{2}\d\d_\d\d-\d\d-\d\d_.*")


@dataclass(eq=False)
class Experiment:
    """`jobs` went on from one another, in order. `helpers` only added to them, as evaluators do."""

    jobs: list[Job]
    name: str = ""
    helpers: list[Job] = field(default_factory=list)
    parent: "Experiment | None" = None  # of a branch
    _metrics: dict[str, MetricValue | None] = field(default_factory=dict)

    @property
    def job(self) -> Job:
        """Return the job whose state is the experiment's."""
        return self.jobs[-1]

    @property
    def all_jobs(self) -> list[Job]:
        return [*self.jobs, *self.helpers]

    @property
    def state(self) -> str:
        return self.job.state

    @property
    def needs_attention(self) -> bool:
        return any(job.needs_attention for job in self.all_jobs)

    @cached_property
    def trained(self) -> Run:
        """Return the latest run that has come to a step, which says how far the experiment is."""
        return next((it.run for it in reversed(self.jobs) if it.run.last_step is not None), self.job.run)

    @cached_property
    def time_account(self) -> TimeAccount:
        if len(self.jobs) == 1:
            return self.job.main.time_account
        return account_time([attempt for job in self.jobs for attempt in job.main.overview.attempts])

    @cached_property
    def runs(self) -> dict[str, list[Run]]:
        """Return the runs that count, by their path in a job, each with those of earlier jobs before it."""
        found = defaultdict(list)
        if self.parent is not None and (origin := self.jobs[0].main.parent) is not None:
            names = [job.name for job in self.parent.jobs]
            earlier = {run for job in self.parent.jobs[names.index(origin[0]) + 1 :] for run in job.runs}
            for path, runs in self.parent.runs.items():
                found[path] = [run for run in runs if run not in earlier and run.role is not Role.HPARAMS]
        inherited = {path: len(runs) for path, runs in found.items()}
        counted = [[run for run in job.runs if run.is_counted] for job in self.jobs]
        for run, path in paths_across_jobs(counted).items():
            found[path].append(run)
        for job in self.helpers:
            for run in (it for it in job.runs if it.is_counted):
                found[os.path.relpath(run.log, job.main.log.parent).removeprefix("../")].append(run)
        return {path: runs for path, runs in found.items() if len(runs) > inherited.get(path, 0)}

    @cached_property
    def hparams(self) -> Hparams:
        """Return those that the latest job to have run a step states, or was launched with."""
        jobs = sorted(self.jobs, key=lambda job: job.run.last_step is not None)
        overrides = jobs[-1].main.launch.overrides if jobs[-1].main.launch else {}
        given = self._hparams_in_path | {
            key: masked_value(key, parse_value(it)) for key, it in overrides.items()
        }
        for job in reversed(jobs):
            runs = [run for run in job.runs if run.is_counted]
            ranked = [
                job.main,
                *sorted(
                    runs[1:], key=lambda run: -max((it.started for it in run.overview.attempts), default=0)
                ),
            ]
            if stated := next((run.hparams for run in ranked if run.hparams), None):
                return given | stated
        return given

    @cached_property
    def tags(self) -> dict[str, tuple[str, str]]:
        """Map the name of each scalar curve to its run's path and its tag.

        A sub-run's curve is `<path>/<tag>`, and also plain `<tag>` if no other run has that tag.
        """
        by_run = {
            path: {
                tag
                for run in runs
                for tag in run.overview.summaries
                if tag not in run.overview.non_scalar_tags
            }
            for path, runs in self.runs.items()
        }
        uses = Counter(
            tag
            for path, tags in by_run.items()
            for tag in tags
            if self.runs[path][0].role is not Role.HPARAMS
        )
        found = {}
        for path, tags in by_run.items():
            is_result = self.runs[path][0].role is Role.HPARAMS
            for tag in (it for it in tags if not it.startswith(HPARAMS_PREFIX)):
                is_alone = not path or uses[tag] == (0 if is_result else 1)
                found[tag if is_alone else f"{path}/{tag}"] = path, tag
        return found

    def curve_named(self, name: str) -> tuple[str, str] | None:
        qualified = ((path, tag) for path, tag in self.tags.values() if f"{path}/{tag}" == name)
        return self.tags.get(name) or next(qualified, None)

    def metric(self, name: str) -> MetricValue | None:
        """Return `TAG`, `TAG:min`, `TAG:max` or `TAG@OTHER:min`, or None if there is no such value."""
        if name not in self._metrics:
            self._metrics[name] = metric_of(name, self._source)
        return self._metrics[name]

    def _source(self, name: str) -> tuple[list[Run], str] | None:
        curve = self.curve_named(name)
        return None if curve is None else (self.runs[curve[0]], curve[1])

    @cached_property
    def _hparams_in_path(self) -> Hparams:
        return hparams_in_path(
            Path(*self.job.main.log.absolute().parts[-len(Path(self.job.name).parts) - 1 :])
        )


def split_metric(name: str) -> tuple[str, str]:
    """Split `TAG:min` into the tag and `last`, `min` or `max`."""
    tag, _, statistic = name.rpartition(":")
    return (tag, statistic) if tag and statistic in _STATISTICS else (name, "last")


def tags_in_metric(name: str, is_tag: Callable[[str], object]) -> tuple[str, str, str] | None:
    """Return the tag to show, the tag that chooses the step, and how. A tag itself may hold `:` or `@`."""
    tags, statistic = (name, "last") if is_tag(name) else split_metric(name)
    pairs = [(tags, tags), *((tags[: at.start()], tags[at.end() :]) for at in re.finditer("@", tags))]
    return next(
        ((shown, chooser, statistic) for shown, chooser in pairs if is_tag(shown) and is_tag(chooser)), None
    )


def metric_of(name: str, source: Callable[[str], tuple[list[Run], str] | None]) -> MetricValue | None:
    """Compute a metric. `source` gives the runs and the tag of a curve's name."""
    shown, chooser, statistic = tags_in_metric(name, source) or ("", "", "")
    values, choices = source(shown), source(chooser)
    if (
        not statistic
        or values is None
        or choices is None
        or (best := statistic_of(*choices, statistic)) is None
    ):
        return None
    return best if shown == chooser else value_at(*values, best.step)


def experiments_under(
    *folders: Path,
    asks_slurm: bool = True,
    stitch: bool = False,
    max_age_sec: float = 0.0,
    indexes: dict[Path, Index] | None = None,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> list[Experiment]:
    """Find the experiments that have a run under these folders.

    With `stitch`, all jobs of a folder are one experiment. A caller that looks again and again gives
    `max_age_sec` for SLURM's answers, and the same `indexes` each time. `on_progress` gets the number of logs
    read, and of all.
    """
    base, checker, runs = common_folder(folders), LivenessChecker(), []
    logs = {os.path.realpath(log): log for log in logs_under(*folders, belongs=belongs_to_a_job)}
    for done, log in enumerate(logs.values()):
        on_progress(done, len(logs))
        try:
            runs.append(load_run(log, run_name(log, base), checker, indexes))
        except OSError as error:
            logger.warning("vissl_tb: skipping %s: %s", log, error)
    experiments = assemble(runs, stitch=stitch)
    _note_later_jobs(folders, experiments, checker)
    if asks_slurm:
        ask_scheduler([job for it in experiments for job in it.all_jobs], max_age_sec=max_age_sec)
    return experiments


def only_experiment(folder: Path) -> Experiment:
    """Return the one experiment under a folder, passing over its branches, and raise if there are several."""
    found = experiments_under(folder, asks_slurm=False)
    found = [it for it in found if it.parent is None]
    if len(found) != 1:
        example = f"; name one of them, such as {found[0].job.main.log}" if found else ""
        raise InputError(f"{folder} holds {len(found)} experiments{example}")
    return found[0]


def jobs_with_id(job_id: str, under: Path) -> list[Job]:
    """Find the jobs that have run under an id, a few levels below a folder.

    They must be of one experiment.
    """
    logs, checker = logs_nearby(under), LivenessChecker()
    named = {log.parent for log in logs if log.name == path_component(job_id) and is_logs_folder(log.parent)}
    logs = [log for log in logs if not named.isdisjoint(log.parents)] or logs  # most ids name their folders
    runs = [load_run(log, str(log), checker) for log in logs]
    found = {
        it: [job for job in it.all_jobs if {job_id, path_component(job_id)} & job.ids]
        for it in assemble(runs)
    }
    having = [jobs for it, jobs in found.items() if jobs and not found.get(it.parent)]  # type: ignore[arg-type]
    if len(having) > 1:
        raise InputError(
            f"there are {len(having)} jobs with the id {job_id}; name one, such as {having[0][0].name}"
        )
    if not having:
        raise InputError(f"{job_id} is no folder, and no job below the current folder has that id")
    return having[0]


def jobs_in(log_of: Callable[[str], Path]) -> list[Job]:
    """Return the jobs that log where `log_of(job id)` says, oldest first, each named by its folder.

    A search counts as one job, whose state is that of its latest trial.
    """
    one, other = log_of("1").parts, log_of("2").parts
    pattern = os.path.join(
        *(glob.escape(part) if part == same else "*" for part, same in zip(one, other, strict=True))
    )
    checker, jobs = LivenessChecker(), []
    for folder in (Path(it) for it in glob.glob(pattern) if os.path.isdir(it)):
        runs = [
            load_run(log, run_name(log, folder.parent), checker)
            for log in find_logs(folder, belongs_to_a_job)
        ]
        jobs += [job for job in jobs_of(runs, splits_trials=False) if job.main.log == folder]
    return sorted(jobs, key=lambda job: job.main.launch.submitted_at if job.main.launch else job.began)


def assemble(runs: Sequence[Run], *, stitch: bool = False) -> list[Experiment]:
    """Arrange loaded runs into experiments, in the order of their names."""
    jobs = sorted(jobs_of(runs), key=lambda job: job.began)
    families: defaultdict[tuple[Path, str], list[Job]] = defaultdict(list)
    of_trials: dict[tuple[Path, str], tuple[Path, str]] = {}  # their families, by folder and hyperparameters
    for job in jobs:
        family = _family_of(job, stitch=stitch)
        if job.main.role is Role.MAIN and (hparams := job.main.overview.hparams_json):
            # A search that is submitted again may go on with a trial under another name, or as its main run.
            family = of_trials.get((family[0], hparams), family)
            of_trials |= {(family[0], hparams): family} if family[1] else {}
        families[family].append(job)
    experiments = []
    for (folder, branch), members in families.items():
        linked = _linked(members, stitch=stitch)
        for experiment in linked:
            experiment.name = _name_of(
                experiment, is_alone=len(linked) == 1 and is_logs_folder(folder), branch=branch
            )
        experiments += linked
    by_job = {job.name: experiment for experiment in experiments for job in experiment.jobs}
    for experiment in experiments:
        origin = experiment.jobs[0].main.parent
        if (
            origin is not None
            and (parent := by_job.get(origin[0]))
            and parent.jobs[0].began < experiment.jobs[0].began
        ):
            experiment.parent = parent
    return sorted(experiments, key=lambda it: natural_order(it.name))


def _family_of(job: Job, *, stitch: bool) -> tuple[Path, str]:
    """Return what the jobs that may be of one experiment have in common: their folder, and their branch."""
    log = job.main.log.absolute()
    depth = next((at for at, folder in enumerate(log.parents[:3]) if is_logs_folder(folder)), None)
    if depth is None:
        return (log.parent, "") if stitch or _NUMBERED_FOLDER.fullmatch(log.name) else (log, "")
    inside = log.parts[len(log.parts) - depth :]
    is_in_branch = depth > 0 and (job.main.role is not Role.NAMED or job.main.parent is not None)
    return log.parents[depth], "/".join(
        inside[: 1 if job.main.role is Role.NAMED else None]
    ) if is_in_branch else ""


def _linked(jobs: list[Job], *, stitch: bool) -> list[Experiment]:
    """Split the jobs of one folder, in the order in which they began, into experiments."""
    experiments: list[Experiment] = []
    by_id: dict[str, Experiment] = {}
    helpers = dict.fromkeys(
        it for it in jobs if it.main.role is Role.NAMED or (_only_evaluates(it) and not stitch)
    )
    for job in (it for it in jobs if it not in helpers):
        named = [by_id[it.resumed_from] for it in job.main.overview.attempts[:1] if it.resumed_from in by_id]
        ended_last = sorted(experiments[-32:], key=lambda it: -it.job.last_seen)
        resubmitted = by_id.get(job.main.launch.follows) if job.main.launch else None
        if resubmitted is not None and _is_next_trial(resubmitted.job, job):
            resubmitted.job.has_next_trial, resubmitted = True, None
        earlier = resubmitted or next(
            (it for it in [*named, *ended_last] if stitch or _goes_on(it.job, job, is_named=it in named)),
            None,
        )
        if earlier is None:
            experiments.append(earlier := Experiment([]))
        else:
            earlier.job.resumed_by = job
        earlier.jobs.append(job)
        by_id[job.main.log.absolute().name] = earlier
    for job in helpers:
        own = by_id.get(job.main.log.absolute().parent.name) if job.main.role is Role.NAMED else None
        own = own or next((it for it in reversed(experiments) if it.jobs[0].began <= job.began), None)
        if own is None or own.jobs[0] in helpers:
            experiments.append(Experiment([job]))
        else:
            own.helpers.append(job)
    return experiments


def _is_next_trial(earlier: Job, job: Job) -> bool:
    """Return whether a job has other hyperparameters than a run that was complete when its search ended."""
    last = earlier.main.deciding
    is_complete = last is not None and last.closed_cleanly and not last.has_process_finished
    return is_complete and bool(differing_keys([earlier.main.hparams, job.main.hparams], ignoring_names=True))


def _only_evaluates(job: Job) -> bool:
    attempts = job.main.overview.attempts
    if not attempts:
        return False
    has_one_step = all(it.is_plain and it.closed_cleanly and it.first_step == it.last_step for it in attempts)
    return has_one_step or not any(it.is_training or it.means_to_train for it in attempts)


def _goes_on(earlier: Job, job: Job, *, is_named: bool) -> bool:
    """Return whether a job takes the place of an earlier one of its folder."""
    sources = [it.main.submission or it.attempt for it in (earlier, job)]
    arrays = {source.array_task.partition("_")[0] if source else "" for source in sources}
    has_come_back = earlier.attempt is not None and earlier.attempt.started > job.began
    if (
        earlier.living
        or has_come_back
        or earlier.last_seen > job.began + 1
        or (len(arrays) == 1 and "" not in arrays)
    ):
        return False
    first = next((it for it in job.main.overview.attempts if it.is_training), None)
    hparams = [it.main.hparams for it in (earlier, job)]
    have_same_hparams = not all(hparams) or not differing_keys(hparams, ignoring_names=True)
    # Steps may count from 1, and a script's first point comes a stride after its start.
    stride = job.main.overview.stride if first is not None and first.named_step is None else 1
    is_resumed = first is not None and (first.began_at_step or 0) > stride
    if first is not None and first.foreign:
        has_no_gap = (first.began_at_step or 0) <= (earlier.main.last_step or 0) + 2 * stride
        return is_resumed and has_no_gap and have_same_hparams
    if is_named or is_resumed:
        return True
    # It starts from the beginning, or has not started. That redoes a job which was cut short.
    attempt = earlier.attempt
    is_unfinished = attempt is None or not attempt.closed_cleanly or bool(attempt.exit_cause)
    is_stopped = attempt is not None and attempt.max_steps is not None and earlier.state == "stopped"
    return have_same_hparams and (is_unfinished or (first is None and is_stopped))


# As a rule, these only tell one run from another.
_NAMING_KEY = re.compile(
    r"(^|[_./-])(host(name)?|pid|port|time(stamp)?|date|uuid|dist_url|master_addr|local_rank|"
    r"(job|run|slurm|exp|experiment|trial|wandb)[_./]?(id|name)|"
    r"(log(ging|s)?|out(put)?|save|work|ckpt|checkpoint|results?|run|exp|root|job|tb|tensorboard|cache|tmp)"
    r"[_./]?(dir|folder|path))$|"
    r"^(name|id|dir|out|output|resume|resume_from(_checkpoint)?|gpu|device)$",
    re.IGNORECASE,
)


def differing_keys(all_hparams: Iterable[Hparams], *, ignoring_names: bool = False) -> list[str]:
    """Return the keys whose values are not the same in all that have any hyperparameters."""
    described = [hparams for hparams in all_hparams if hparams]
    keys = sorted({key for hparams in described for key in hparams})
    keys = [key for key in keys if not (ignoring_names and _NAMING_KEY.search(key))]
    return [key for key in keys if len({hparam_text(hparams.get(key)) for hparams in described}) > 1]


def hparam_text(value: object) -> str:
    """Format a value. Two that read alike are the same, as a rate is before and after float32."""
    return "-" if value is None else format(value, ".6g") if isinstance(value, float) else str(value)


def _name_of(experiment: Experiment, *, is_alone: bool, branch: str) -> str:
    """Name an experiment after its checkpoint folder if it is alone there, and else after its first job."""
    run = experiment.jobs[0].main
    inner_parts = len(Path(branch).parts) + 1
    if not is_alone or len(Path(run.name).parts) <= inner_parts:
        return (
            str(Path(run.name).parent)
            if run.log.name == "train" and len(experiment.job.runs) > 1
            else run.name
        )
    logs_folder = Path(run.name).parents[inner_parts - 1]
    folder = logs_folder.parent if logs_folder.name == LOGS_FOLDER else logs_folder
    return str(Path(str(folder) if folder.parts else run.log.resolve().parents[inner_parts].name, branch))


def _note_later_jobs(
    folders: Sequence[Path], experiments: list[Experiment], checker: LivenessChecker
) -> None:
    """If a folder names just one job of several, find out whether another has gone on from it."""
    named = {folder.absolute() for folder in folders if is_logs_folder(folder.absolute().parent)}
    for job in (
        it.job for it in experiments if it.job.main.log.absolute() in named and it.job.needs_attention
    ):
        with suppress(OSError):
            own = job.main.log.absolute()
            others = [
                load_run(it, it.name, checker)
                for it in find_logs(own.parent, belongs_to_a_job)
                if it.parent == own.parent
            ]
            twins = (it for found in assemble(others) for it in found.jobs if it.main.log == own)
            job.resumed_by = next(twins, job).resumed_by
