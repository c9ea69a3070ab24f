"""The `probe` command, which tries to create a CUDA context on GPUs now. It uses the daemon if one is running."""

from __future__ import annotations

from gpu_health.children.launcher import Launcher
from gpu_health.client.control import probe_now
from gpu_health.config import loading
from gpu_health.config.arguments import Parser
from gpu_health.outputs import terminal
from gpu_health.sources.host import process_started
from gpu_health.status.narrowing import narrowed
from gpu_health.status.summary import conclude_probes


def run(argv: list[str], launcher: Launcher) -> int:
    parser = Parser(
        "probe",
        epilog="It never creates a CUDA context on a GPU that is in use, and it leaves no context behind.\n"
        "Exit status: 0 if every probe passed; 1 if anything is unavailable; 2 for bad flags;\n"
        "3 if a GPU could not be probed.",
    )
    parser.add_gpus("Only these GPUs.", instances=True)
    claims = parser.add_mutually_exclusive_group()
    claims.add_argument("--reserved", dest="claim", action="store_const", const="reserved", default="none",
                        help="Promise that no job can start on these GPUs. They are then probed even in exclusive "
                        "mode, just after a job, or while probes are paused. "
                        "A qualify on them is stopped first.")  # fmt: skip
    claims.add_argument("--before-job", dest="claim", action="store_const", const="before_job",
                        help="Use this before a job starts on GPUs that other jobs may share. It works like "
                        "--reserved, but GPUs in exclusive mode are not probed.")  # fmt: skip
    parser.add_timeout()
    parser.add_format()
    loading.add_flags(parser, shown=False)
    arguments = parser.parse_args(argv)
    deadline = process_started() + arguments.timeout
    settings = loading.load(arguments)
    status, outcomes, held_by, _ = probe_now(settings, launcher, arguments.gpus, arguments.claim, deadline)
    if arguments.gpus:
        status = narrowed(status, arguments.gpus)
    exit_status, headline = conclude_probes(status, outcomes, held_by)
    terminal.print_verdict(status, exit_status, headline, arguments.format == "json", outcomes=outcomes)
    return exit_status
