"""The `resume` command, which ends every pause."""

from gpu_health.children.launcher import Launcher
from gpu_health.client import control
from gpu_health.common.text import counted, printable
from gpu_health.config import loading
from gpu_health.config.arguments import Parser
from gpu_health.state import pauses


def run(argv: list[str], launcher: Launcher) -> int:
    parser = Parser("resume", epilog="Exit status: 0 on success; 1 if the pauses could not be ended.")
    loading.add_flags(parser, shown=False)
    folder = control.daemon_folder(loading.load(parser.parse_args(argv)))
    with control.plain_errors(folder):
        ended = pauses.end_all(folder)
    running = control.ask(folder, {"do": "heed_pauses"}) is not None
    done = f"Ended {counted(ended, 'pause')}." if ended else "There was no pause."
    print(done if running else f"{done} No daemon uses {printable(folder.path, 4096)}.")
    return 0
