"""`resume`: ends every pause."""

from gpu_health.children.launcher import Launcher
from gpu_health.commands import state_commands
from gpu_health.common.text import counted, printable
from gpu_health.config.arguments import Parser
from gpu_health.state import pauses, socket_client


def run(argv: list[str], launcher: Launcher) -> int:
    _, folder, _ = state_commands.parse(Parser("resume", epilog="Exit status: 0; 1 if it couldn't."), argv)
    with state_commands.plain_errors(folder):
        ended = pauses.end_all(folder) if folder.path.exists() else 0
        running = socket_client.ask(folder, {"do": "heed_pauses"}) is not None
    done = f"Ended {counted(ended, 'pause')}." if ended else "There was no pause."
    print(done if running else f"{done} No daemon uses {printable(folder.path, 4096)}.")
    return 0
