"""The controller's own metrics: each one's labels and help. A test holds the docs and the alerts against this."""

METRICS = {
    "gpu_controller_build_info": ("version dry_run", "1."),
    "gpu_controller_api_up": ("", "1 while the nodes, pods and DaemonSets are all being watched."),
    "gpu_controller_api_writes_total": ("kind", "Writes sent to the API server: condition, taint, event or ledger."),
    "gpu_controller_failing_nodes": ("", "Nodes whose last update was refused or got no answer."),
    "gpu_controller_exporters": ("state", "Exporter pods that are answering or silent."),
    "gpu_controller_nodes": ("status", "Nodes by the status of their condition: True, False or Unknown."),
    "gpu_controller_gpu_nodes": ("", "Nodes on which a GPU has been seen. The limit is a share of these."),
    "gpu_controller_taint_limit": ("", "The most nodes that may be tainted. Absent while tainting is off."),
    "gpu_controller_tainted_nodes": ("", "Nodes that count towards the limit."),
    "gpu_controller_node_taint": (
        "node state",
        "1 for a node that is tainted, needs_admin, suspended, withheld (by the limit) or overruled.",
    ),
    "gpu_controller_intolerant_daemonsets": ("", "Repairing DaemonSets for whose new pods the taint must come off."),
}
