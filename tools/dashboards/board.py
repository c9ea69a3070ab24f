"""What both dashboards have around their panels: variables, links and rows."""

from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

from grafana_foundation_sdk.builders import dashboard as build
from grafana_foundation_sdk.cog.builder import Builder
from grafana_foundation_sdk.models import dashboard as model

DATASOURCE = model.DataSourceRef(type_val="prometheus", uid="${datasource}")
FLEET_UID = "gpu-health-fleet"
NODE_UID = "gpu-health-node"

Panel = Builder[model.Panel]


class Row(NamedTuple):
    title: str
    panels: Sequence[Panel]
    collapsed: bool = False  # its queries don't run until someone opens it


def picker(name: str, label: str, series: str) -> build.QueryVariable:
    """Returns a variable with the values of the label `name` on those series."""
    return (
        build.QueryVariable(name)
        .label(label)
        .datasource(DATASOURCE)
        .query(f"label_values({series}, {name})")
        .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(model.VariableSort.NATURAL_ASC)
    )


def multi_picker(name: str, label: str, series: str) -> build.QueryVariable:
    """Returns a variable with several choices. "All" also matches series without the label, such as a lost GPU's."""
    everything = model.VariableOption(text=["All"], value=["$__all"])
    return picker(name, label, series).multi(True).include_all(True).all_value(".*").current(everything)


def runbook_base(where: str) -> build.QueryVariable:
    """Returns a variable with the runbooks' address: the site's own, else a chosen exporter's, else any exporter's."""
    exporter = f'label_replace(gpu_exporter_build_info{{{where}}}, "url", "http://$1", "instance", "(.*)")'
    variable = (
        build.QueryVariable("runbook_base")
        .datasource(DATASOURCE)
        .query(f"query_result(topk(1, gpu:runbook_base or on () {exporter} or on () gpu:runbook_server))")
        .regex('/[{ ,]url="([^"]*?)\\/*"/')
        .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .hide(model.VariableHide.HIDE_VARIABLE)
    )
    variable.build().skip_url_sync = True  # else a shared link would carry one node's address along
    return variable


def link(title: str, uid: str) -> build.DashboardLink:
    """Returns a link to the other dashboard, with the same data source, jobs and time range."""
    return build.DashboardLink(title).url(url(uid)).icon("dashboard").keep_time(True)


def url(uid: str) -> str:
    return f"/d/{uid}?${{datasource:queryparam}}&${{job:queryparam}}"


def frame(title: str, uid: str, description: str) -> build.Dashboard:
    return (
        build.Dashboard(title)
        .uid(uid)
        .description(description)
        .tags(["gpu-health-exporter", "nvidia"])
        .time("now-6h", "now")
        .refresh("1m")
        .tooltip(model.DashboardCursorSync.CROSSHAIR)
        .with_variable(build.DatasourceVariable("datasource").label("Data source").type("prometheus"))
        .with_variable(multi_picker("job", "Job", "gpu_exporter_build_info"))
    )


def assemble(dashboard: build.Dashboard, rows: Sequence[Row]) -> model.Dashboard:
    """Lays out the rows and numbers the panels, which the SDK does not do."""
    ids = count(1)
    for row in rows:
        header = build.Row(row.title).id(next(ids))
        for panel in row.panels:
            panel.build().id_val = next(ids)
        # Grafana keeps a collapsed row's panels inside it, and an open row's after it.
        inside, after = (row.panels, ()) if row.collapsed else ((), row.panels)
        for panel in inside:
            header.with_panel(panel)
        dashboard.with_row(header)
        for panel in after:
            dashboard.with_panel(panel)
    built = dashboard.build()
    for variable in built.templating.list_val or []:
        # The SDK gives these to every variable; the schema has them only for intervals.
        variable.auto = variable.auto_min = variable.auto_count = None
    return built
