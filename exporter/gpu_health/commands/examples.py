"""What most people run. Each command's --help opens with its rows: the arguments, and what they are for."""

EXAMPLES: dict[str, dict[str, str]] = {
    "": {
        "": "serve metrics and a status page on port 9723",
        "--demo": "the same on eight simulated GPUs",
        "doctor": "find out why your CUDA job fails; needs no root",
        "check": "see which of this node's GPUs can be used",
    },
    "doctor": {
        "": "run it in the job, container and shell that fails",
        "--log slurm-4711.out": "also answer the error in that log",
        "--demo": "see what it does, with no GPU",
    },
    "check": {
        "": "look at this node",
        "--url 127.0.0.1:9723": "ask its daemon",
        "--nodes 'gpu[01-16]'": "a row for each node",
    },
    "history": {
        "--job 4711": "was it the hardware?",
        "--gpus 3 --since 7d": "one card's week",
    },
    "explain": {
        "gpu_lost": "a reason's runbook",
        "79": "an Xid",
    },
    "probe": {
        "": "try every idle GPU",
        "--reserved --gpus 3": "after a repair, on a drained node",
    },
    "qualify": {
        "--gpus 3": "a minute on one repaired GPU",
        "--for 8h": "a burn-in of every GPU",
        "--demo": "see what it does, with no GPU",
    },
    "pause": {
        "-- nvidia-smi -r -i 3": "for as long as the reset takes",
        "--for 10m": "until then, or until resume",
    },
    "clear": {
        "--gpus 3": "one GPU's faults",
        "": "the whole node's",
    },
    "bundle": {"--gpus 3 --output gpu3.tar.gz": "for the ticket"},
    "slurm": {"check-settings": "after changing slurm-hooks.conf"},
    "kubernetes": {
        "--taint --dry-run": "log what it would do",
        "--clean-up --namespace gpu-health": "after an uninstall",
    },
    "completion": {
        "bash": "for ~/.local/share/bash-completion/completions/gpu-health-exporter",
        "zsh": "for _gpu-health-exporter, in a folder on $fpath",
        "fish": "for ~/.config/fish/completions/gpu-health-exporter.fish",
    },
}
