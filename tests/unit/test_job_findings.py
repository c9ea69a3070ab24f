"""The finding of a job, from polls, kernel lines and the hooks' notices, through the real recorder and file."""

import pytest

from gpu_health.history import anonymous, database, reader, writer
from gpu_health.history.entries import Batch, Entry
from gpu_health.history.pending import MAX_PENDING
from gpu_health.history.query import Query
from gpu_health.model.facts import KernelLine, Owner, ProbeFailure, SourceStatus
from gpu_health.model.job_notices import JobNotice, StopCause
from gpu_health.model.snapshot import Snapshot
from gpu_health.monitor.changes import ConditionStartTimes
from gpu_health.monitor.faults import Moment
from gpu_health.monitor.recording import HistoryRecorder
from gpu_health.monitor.state_format import Saved
from gpu_health.sources.kernel_lines import KernelLines
from states import START, State, address, usage

STRANGER = 9  # the pid of a process that is in no job; a job's pid is its id
FATAL_SXID = "nvidia-nvswitch3: SXid (PCI:0000:c5:00.0): 20034, Fatal, Link 30 LTSSM Fault Up"


class Story:
    """Each method is a word of a story. The wall clock is the monotonic clock, and each word takes a second."""

    def __init__(self, path, words):
        self.path, self.state, self.on_gpu, self.readings = path, State(), {}, {"gpu_nvlinks:up": 12}
        self.state.owners |= {STRANGER: Owner(), **{job: Owner(str(job)) for job in (1, 2)}}
        self.recording = HistoryRecorder(self.state.node, Saved(1, "boot", START), "k", 30)
        self.recording.resume({}, [], None, 0)
        self.times = ConditionStartTimes({}, self.state.policy, START)
        self.state.now += 1
        for word in ["watch", *words.split()] if not words.startswith("run") else words.split():
            name, *arguments = word.split(":")
            getattr(self, name)(*arguments)
            self._snapshot()
            self.state.now += 1

    def _snapshot(self):
        state = self.state
        verdict = self.times.add_start_times(state.judge(), True, state.now)
        self.recording.judged(Snapshot(state.facts(), verdict, state.now, state.now))

    def watch(self):
        self.state.see(sources={"kmsg": SourceStatus(True)})
        self._snapshot()
        self.state.now += 1
        self.poll()

    def blind(self):
        self.state.see(sources={})

    def poll(self):
        self.state.poll(0, use=usage(sum(self.on_gpu.values()), jobs=self.on_gpu), readings=dict(self.readings))
        self.state.poll(1)

    def wait(self, seconds):
        for _ in range(int(seconds) // 5):
            self.state.wait(5)
            self._snapshot()

    def run(self, pid, mib=9000):
        self.on_gpu[int(pid)] = int(mib)
        self.poll()

    def exit(self, pid):
        del self.on_gpu[int(pid)]

    def elsewhere(self, pid):
        self.state.poll(1, use=usage(9000, jobs={int(pid): 9000}))

    def _notice(self, kind, job, **more):
        notice = JobNotice(kind, job, "boot", self.state.now, **more)
        self.state.node.tenants.take(notice)
        self.recording.jobs.stopped(notice, Moment(self.state.now, self.state.now))

    def prolog(self, job, sluid=""):
        self._notice("prolog", job, gpus=(address(0),), is_certain=True, sluid=sluid)
        if sluid:
            self.state.owners[int(job)] = Owner(sluid)

    def shared_prolog(self, job):
        self._notice("prolog", job, gpus=(address(0),), is_certain=True, is_shared=True)

    def unsure_prolog(self, job, count=1, is_shared=False):
        self._notice("prolog", job, gpus=(address(0), address(1)), count=int(count), is_shared=bool(is_shared))

    def blind_prolog(self, job):
        self._notice("prolog", job)

    def stopped(self, job, reason):
        self._notice("stopped", job, causes=(StopCause(reason, address(0)),))

    def epilog(self, job):
        self._notice("epilog", job)

    def _log(self, text):
        moment, record = Moment(self.state.now, self.state.now), KernelLines().parse(text, self.state.now)
        if xid := self.state.node.kernel_record(record, True, moment):
            self.recording.xid(xid, KernelLine(text, 0, True))

    def xid(self, number, pid="'<unknown>'"):
        self._log(f"NVRM: Xid (PCI:{address(0)[:-2]}): {number}, pid={pid}, name=python, Ch 8")

    def event(self, number):
        moment = Moment(self.state.now, self.state.now)
        self.recording.xid(self.state.node.nvml_xid(address(0), int(number), self.state.now, moment), None)

    def sxid(self):
        self._log(FATAL_SXID)

    def links(self, count):
        self.readings["gpu_nvlinks:up"] = int(count)
        self.poll()

    def ecc(self, count):
        self.readings["gpu_ecc_errors_total:uncorrected"] = int(count)
        self.poll()

    def refuse(self, code):
        self.state.refuse(0, int(code))

    def probe_cut_short(self):
        self.state.probe(0, skip="killed", cut_short_after=7)

    def probe_fails(self):
        self.state.probe(0, ProbeFailure("context", "timeout"))

    def overflow(self):
        for _ in range(MAX_PENDING + 1):
            self.recording.pending.add(Entry("state", 0, "ready"))
        self.save()

    def save(self):
        taken = self.recording.pending.take()
        batch = Batch("boot", taken.entries(), watches=list(taken.watches.values()), stays=list(taken.stays.values()))
        with database.writing(self.path) as db:
            writer.write(db, batch, 0, writer.HistoryLimits(1e9, 2**24))

    def ask(self, job, now_gap=None, read=None, **more):
        self.save()
        with database.reading(self.path) as db:
            query = Query(job, **more)
            return (
                read(db, query, now_gap, self.state.now)
                if read
                else reader.read(db, query, True, now_gap, self.state.now)
            )


@pytest.fixture
def story(tmp_path):
    return lambda words: Story(tmp_path / "history.db", words)


@pytest.mark.parametrize(
    ("words", "first", "second"),
    [
        ("poll run:1 wait:600 exit:1 poll", "nothing", "unknown"),
        ("prolog:1 epilog:1", "nothing", "unknown"),
        # Jobs back to back
        ("poll run:1 exit:1 epilog:1 prolog:2 xid:79", "nothing", "hardware"),
        ("prolog:1 run:1 exit:1 epilog:1 xid:79", "nothing", "unknown"),
        ("prolog:1 run:1 exit:1 poll wait:100 xid:79 epilog:1 prolog:2", "hardware", "hardware"),
        ("prolog:1 run:1 exit:1 poll prolog:2 xid:79", "nothing", "hardware"),
        ("shared_prolog:1 shared_prolog:2 xid:79", "hardware", "hardware"),
        ("poll run:1 exit:1 poll xid:79", "hardware", "unknown"),
        # A poll finds the fault only after the job that died of it has ended.
        ("ecc:0 prolog:1 run:1 exit:1 epilog:1 prolog:2 ecc:1", "hardware", "hardware"),
        ("ecc:0 prolog:1 run:1 exit:1 epilog:1 prolog:2 poll ecc:1", "nothing", "hardware"),
        ("prolog:1 run:1 exit:1 epilog:1 refuse:15", "hardware", "unknown"),
        ("prolog:1 run:1 exit:1 epilog:1 prolog:2 poll refuse:15", "nothing", "hardware"),
        # What was there before the job
        ("sxid poll run:1", "hardware", "unknown"),
        ("sxid unsure_prolog:1", "hardware", "unknown"),
        ("links:10 wait:100 run:1 xid:31:1", "unclear", "unknown"),
        ("links:10 wait:100 links:12 wait:100 run:1", "nothing", "unknown"),
        ("links:10 wait:100 elsewhere:1", "nothing", "unknown"),
        ("prolog:1 stopped:1:probe_failed epilog:1", "unclear", "unknown"),
        ("prolog:1 stopped:1:gpu_lost prolog:2", "hardware", "nothing"),
        # The Prolog does not know which GPU the job gets.
        ("unsure_prolog:1 xid:79", "unclear", "unknown"),
        ("unsure_prolog:1 xid:79 elsewhere:1", "nothing", "unknown"),
        ("poll run:2 unsure_prolog:1 xid:79", "nothing", "hardware"),
        ("poll run:2 unsure_prolog:1:1:shared xid:79", "unclear", "hardware"),
        ("unsure_prolog:1:2 xid:79 elsewhere:1", "unclear", "unknown"),
        ("unsure_prolog:1 elsewhere:1 poll xid:79", "nothing", "unknown"),
        ("unsure_prolog:1 links:10 links:12 epilog:1", "unclear", "unknown"),
        ("unsure_prolog:1 xid:109:555 epilog:1", "unclear", "unknown"),
        ("unsure_prolog:1 xid:31:555 epilog:1", "unclear", "unknown"),
        ("unsure_prolog:1 probe_cut_short epilog:1", "unclear", "unknown"),
        ("unsure_prolog:1 refuse:4 epilog:1", "unknown", "unknown"),
        ("xid:79 blind_prolog:1 epilog:1", "unclear", "unknown"),
        ("blind_prolog:1 epilog:1", "nothing", "unknown"),
        # Whose Xid it is
        ("poll run:1 xid:13:1", "own_code", "unknown"),
        ("poll run:1 event:13", "own_code", "unknown"),
        ("poll run:1 run:9 event:13", "unclear", "unknown"),
        ("poll run:1 run:9 event:13 xid:13:1", "own_code", "unknown"),
        ("poll run:1 run:9 event:13 xid:13:9", "nothing", "unknown"),
        ("poll run:1 run:2 event:13", "unclear", "unclear"),
        ("poll run:1 run:2 xid:13:2", "nothing", "own_code"),
        ("poll run:1 xid:13:9", "nothing", "unknown"),
        ("poll run:1 xid:13:555", "unclear", "unknown"),
        ("prolog:1 xid:13:555", "own_code", "unknown"),
        ("prolog:1 xid:13:9", "unclear", "unknown"),
        ("poll run:1 run:2 xid:109:2", "unclear", "unclear"),
        ("poll run:1 links:10 wait:100 xid:31:1", "unclear", "unknown"),
        # A start that hangs
        ("poll run:1:8 wait:60", "unclear", "unknown"),
        ("poll run:1:8 wait:60 run:1", "nothing", "unknown"),
        ("poll run:1:8 wait:60 exit:1 poll wait:10", "unclear", "unknown"),
        ("prolog:1 run:1:8 wait:60 exit:1 poll epilog:1", "unclear", "unknown"),
        ("prolog:1 probe_cut_short wait:60 epilog:1", "unclear", "unknown"),
        ("prolog:1 probe_cut_short run:1 epilog:1", "nothing", "unknown"),
        ("prolog:1 probe_fails epilog:1", "unclear", "unknown"),
        # Time that was not watched
        ("run:1 watch poll run:2", "unknown", "nothing"),
        ("poll run:1 blind watch poll run:2", "unknown", "nothing"),
        ("poll run:1 exit:1 poll blind", "nothing", "unknown"),
        ("poll run:1 blind watch xid:13:1", "own_code", "unknown"),
        ("prolog:1 refuse:4 epilog:1", "unknown", "unknown"),
        ("prolog:1 overflow poll epilog:1 prolog:2", "unknown", "nothing"),
    ],
)
def test_the_findings_of_two_jobs(story, words, first, second):
    told = story(words)
    assert (told.ask("1")["finding"], told.ask("2")["finding"]) == (first, second)


@pytest.mark.parametrize(
    ("words", "answer"),
    [
        ("poll", "Can't tell: job 1 was never seen on a GPU here."),
        ("prolog:1 blind", "Can't tell what happened to job 1: neither the kernel log nor NVML's events"),
        ("prolog:1 stopped:1:exclusive_held", "The Prolog did not let job 1 start, because of exclusive_held on GPU 0"),
        ("sxid poll run:1", "the node already had nvswitch_fault"),
        ("ecc:1 poll run:1 xid:79 xid:95", "The hardware failed while job 1 was using it: Xid 79"),
    ],
)
def test_the_answer_in_words(story, words, answer):
    assert answer in story(words).ask("1")["answer"]


def test_no_job_is_cleared_while_the_history_cannot_be_written(story):
    told = story("prolog:1")
    assert [told.ask(job, "unwritten")["unknown_reason"] for job in ("1", "2", "")] == ["unwritten"] * 3


def test_a_job_is_found_by_its_id_and_by_its_sluid(story):
    told = story("prolog:1:s8QSMBG7KGXZ00 run:1 event:13")
    assert [told.ask(name)["finding"] for name in ("1", "s8QSMBG7KGXZ00", "2")] == ["own_code", "own_code", "unknown"]


def test_an_earlier_run_with_the_same_id_is_left_out_by_its_time(story):
    told = story("prolog:1 xid:13:1 epilog:1 wait:700 prolog:1 epilog:1")
    asked = ({"until": START + 100}, {"since": START + 100})
    assert [told.ask("1", **times)["finding"] for times in asked] == ["own_code", "nothing"]


def test_a_job_that_is_requeued_at_once_meets_a_standing_fault_again(story):
    told = story("sxid prolog:1 run:1 exit:1 epilog:1 wait:130 prolog:1 epilog:1")
    assert told.ask("1", since=START + 100)["finding"] == "hardware"


def test_the_whole_stay_counts_although_the_askers_clock_differs(story):
    told = story("prolog:1 wait:300 xid:79 epilog:1")
    assert told.ask("1", since=START - 200, until=START + 100)["finding"] == "hardware"


@pytest.mark.parametrize(
    ("words", "is_noted"),
    [("poll run:9:70000 run:1:900", True), ("poll run:9:500 run:1:70000", False), ("prolog:1 run:9:70000", False)],
)
def test_memory_that_others_took_is_noted_but_is_no_fault(story, words, is_noted):
    answer = story(words).ask("1")
    assert (answer["finding"], [event["reason"] for event in answer["events"]]) == (
        "nothing",
        ["memory_full"] * is_noted,
    )


def test_entries_for_jobs_stay_out_of_a_cards_history(story):
    told = story("xid:79 prolog:1 stopped:1:gpu_lost")
    assert {event["kind"] for event in told.ask("")["events"]} == {"state", "xid", "fault"}
    assert {event["kind"] for event in told.ask("1")["events"]} == {"job", "prolog"}


@pytest.mark.parametrize(
    ("words", "since", "finding"),
    [("prolog:1 xid:79:1", 0, "unknown"), ("prolog:1 xid:79:1", 2, "unclear"), ("prolog:1 epilog:1", 2, "unknown")],
)
def test_a_hidden_history_answers_the_same_for_every_job(story, words, since, finding):
    told = story(words)
    own, other = (told.ask(job, read=anonymous.read, since=since and START + since) for job in ("1", "2"))
    assert (own["finding"], own) == (finding, other)
