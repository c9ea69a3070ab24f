"""Says what one line of a job's log means, apart from the known errors: progress, a warning, or the job's end.

Every function takes a line in lower case. No answer depends on the values of the line's digits.
"""

from __future__ import annotations

import re
from typing import Literal, NamedTuple

from gpu_health.doctor.log_marks import STEP, Ending, Handling

LONGEST_LINE = 1024  # Only this many bytes of a line are looked at. No line of the kernel log is longer.
# "chained" says that the next exception came from the one before it. "retry" says that the program goes on.
Sign = Ending | Literal["traceback", "chained", "exception", "outside_exception", "second_hand", "retry"]


class _SignRule(NamedTuple):
    sign: Sign
    words: tuple[bytes, ...]  # The line has one of these. They are much quicker to find than the pattern.
    pattern: bytes = b""


_EXCEPTION = (
    rb"(?:^|[ \]:|])(?:[a-z_][\w.]*(?:error|exception|interrupt|(?:error|exception)s\.\w+)|exception|stopiteration)"
    rb"(?::|\s*$)"
)
# A launcher or a rank raises these exceptions because another process failed, or after too many errors of one kind.
_SECOND_HAND = (
    rb"childfailed|process(?:raised|exited)|calledprocess|signalexception|dist(?:backend|network|store)|brokenpipe"
    rb"|eoferror|connection ?(?:reset|closed|refused)|by peer|actor(?:died|error)|enginedead|engine core|nccl|gloo"
    rb"|caught \w+ in |killed by signal: (?:term|abort)|executable batch size|\boom\b"
    rb"|giving up|gave up|after [0-9]+ (?:attempts|retries|tries)"
    rb"|keyboardinterrupt|sigterm|rendezvous|trainingfailed|exited unexpectedly"
)
# These words in an exception show that the program may have met a failure that was not its own.
_FROM_OUTSIDE = (
    rb"stale file handle|input/output error|transport endpoint|no space left|quota exceeded|read-only file system"
    rb"|time[d ]*out|deadline.exceeded|unreachable|no route to host|connection|network|socket|\bucx\b|http"
    rb"|cuda(?: driver| runtime)?[ _]error|cu(?:blas|dnn|fft|solver|sparse)_"
)
_GOES_ON = (
    rb"\b(?:retrying|will retry|retry #?[0-9]|trying (?:again|with|batch|a smaller|[0-9])|skipping|falling back"
    rb"|(?:reduc|halv|decreas|lower)ing (?:the )?(?:micro.?)?batch|attempting to recover|recovered|continuing"
    rb"|ignoring|using batch.size|batch.size[ =:]+[0-9]+:? (?:succeeded|fits|works|ok)\b)"
)
_EXCEPTION_WORDS = (b"error", b"exception", b"interrupt", b"stopiteration")
# The first rule that fits a line gives its sign.
_SIGN_RULES = (
    _SignRule("time_limit", (b"due to time limit", b"job killed: walltime", b"term_runlimit")),
    _SignRule("node_failure", (b"due to node failure",)),
    _SignRule("cancelled", (b" cancelled at ",), rb"\*\*\* job |due to"),
    _SignRule("host_memory", (b"oom-kill", b"oom_kill", b"term_memlimit")),
    _SignRule("crash", (b"segmentation fault", b"bus error", b" killed  ")),
    _SignRule("traceback", (b"traceback (most recent",)),
    _SignRule("chained", (b"the above exception",)),
    _SignRule("second_hand", _EXCEPTION_WORDS, rb"^(?=.*(?:%b)).*(?:%b)" % (_SECOND_HAND, _EXCEPTION)),
    _SignRule("retry", (b"try", b"batch", b"skipping", b"falling back", b"recover", b"continuing"),
              rb"^(?!.*(?:nccl|wandb|socket|connect|http)).*" + _GOES_ON),
    _SignRule("outside_exception", _EXCEPTION_WORDS, rb"^(?=.*(?:%b)).*(?:%b)" % (_FROM_OUTSIDE, _EXCEPTION)),
    _SignRule("exception", _EXCEPTION_WORDS, _EXCEPTION),
    _SignRule("normal", (b"complete", b"finished", b"done"),
              rb"\b(?:(?:training|run|job|simulation) (?:is |has |was )?(?:complete|finished|done)"
              rb"|(?:completed|finished) (?:successfully|training)|done training)|^\W*(?:all )?(?:done|finished)\W*$"),
)  # fmt: skip
SIGN_WORDS = tuple(dict.fromkeys(word for rule in _SIGN_RULES for word in rule.words))

_WARNING = rb"\bwarn(?:ing)?\b|[a-z]warning: |(?:^|\[|: )w(?:[0-9]{4})? "
# The last part fits a line of source code in a traceback, which only tests for the error.
_CAUGHT = rb"\bcaught:? (?:an? )?(?:oom|cuda|exception|error|out of)|\battempt [0-9]|in str\("
_RAISED = rb"[a-z](?:error|exception): |what\(\):"
# The first pattern that fits an error's line says how the error was handled. NCCL calls its fatal errors warnings, and
# PyTorch prints a "CUDA warning" where it may not raise an exception, so those words do not show a harmless error.
_HANDLINGS: tuple[tuple[Handling, re.Pattern[bytes]], ...] = (
    ("printed", re.compile(rb"nccl warn|cuda warning")),
    ("start_warning", re.compile(rb"warning: cuda initialization")),
    ("fatal", re.compile(rb"\[rank[0-9]+\]: ?[\w.]+(?:error|exception): ")),
    ("handled", re.compile(rb"%b|%b|%b" % (_WARNING, _CAUGHT, _GOES_ON))),
    ("raised", re.compile(_RAISED)),
)

# The first pattern that fits a line gives its progress. A failing job prints thousands of lines that are no progress.
_PROGRESS: tuple[tuple[int, re.Pattern[bytes]], ...] = (
    (0, re.compile(rb'file "|frame #|nccl|wandb|kernel: |^\[ *[0-9]+\.[0-9]{6}\]|^\[\w{3} \w{3} [ 0-9:]{16}\]')),
    (STEP, re.compile(rb"(?:step|epoch|iter|iteration|loss|batch)s?['\"]?[ :=\[#]+[0-9]|it/s|s/it|(?:ens|les)/s")),
    (0, re.compile(
        rb"error|exception|traceback|fail|assert|warn|abort|kill|signal|terminat|exit|srun|slurm|rank ?[0-9]*\]?:"
        rb"|cuda|torch|0x[0-9a-f]|\.so\b|^(?:\S+:)?\s\s+[a-z^~]|^\s*(?:[|+\xe2]|\W*$)|^\w+=")),
)  # fmt: skip


def sign_of(line: bytes) -> Sign | None:
    """Returns what the line says about a failure or about the job's end, if anything."""
    line = line[:LONGEST_LINE]
    fitting = (rule for rule in _SIGN_RULES if any(word in line for word in rule.words))
    return next((rule.sign for rule in fitting if re.search(rule.pattern, line)), None)


def handling_of(line: bytes) -> Handling:
    """Returns what the program did with the error on this line."""
    return next((handling for handling, pattern in _HANDLINGS if pattern.search(line, 0, LONGEST_LINE)), "printed")


def progress_of(line: bytes) -> int:
    """Returns how much normal progress a line without an error shows."""
    return next((progress for progress, pattern in _PROGRESS if pattern.search(line, 0, LONGEST_LINE)), 1)
