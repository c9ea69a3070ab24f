"""Tables of one instant query, and the columns that several of them share."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, cast

from grafana_foundation_sdk.builders import common
from grafana_foundation_sdk.builders.table import Panel
from grafana_foundation_sdk.models import common as style
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models import units
from grafana_foundation_sdk.models.prometheus import PromQueryFormat
from grafana_foundation_sdk.models.table import Options

from gpu_health.model import xids
from tools.dashboards import alerts
from tools.dashboards.board import DATASOURCE, NODE_UID, url
from tools.dashboards.panels import query
from tools.dashboards.states import COLOURS, EFFECTS, GREY, SEVERITIES, Look, ranks, value_map
from tools.rules.alert_texts import WHAT_TO_DO

VALUE = "Value"  # Grafana's name for the column of sample values


class Column(NamedTuple):
    label: str
    title: str
    width: int | None = None
    unit: str | None = None
    looks: Mapping[str, Look] | Mapping[int, Look] | None = None
    link: tuple[str, str] | None = None  # title and URL
    wrap: bool = False
    decimals: int | None = None


def table(
    title: str,
    description: str,
    expression: str,
    *columns: Column,
    empty: str,
    width: int = 12,
    height: int = 8,
    order: Sequence[Column] = (),
) -> Panel:
    """Returns a table that shows only these columns.

    Rows are sorted by the columns in `order`, or else by value. Values are sorted downwards, and labels upwards.
    """
    labels = [column.label for column in columns]
    layout = {
        "includeByName": dict.fromkeys(labels, True),
        "indexByName": {label: index for index, label in enumerate(labels)},
        "renameByName": {column.label: column.title for column in columns},
    }
    sorting = [
        common.TableSortByFieldState().display_name(column.title).desc(column.label == VALUE)
        for column in order or [columns[labels.index(VALUE)]]
    ]
    panel = (
        Panel()
        .title(title)
        .description(description)
        .datasource(DATASOURCE)
        .span(width)
        .height(height)
        .with_target(query(expression).instant().format(PromQueryFormat.TABLE))
        .with_transformation(model.DataTransformerConfig("organize", options=layout))
        .sort_by(list(sorting))
        .no_value(empty)
        .cell_options(style.TableAutoCellOptions())
        .min_width(70)
        .filterable(True)
    )
    # Grafana sizes a row by its raw values, so a text that is looked up needs room for its second line.
    if any(column.wrap and column.looks for column in columns):
        panel.cell_height(style.TableCellHeight.LG)
    for column in columns:
        panel.override_by_name(column.title, _properties(column))
    cast(Options, panel.build().options).footer = None  # the SDK's default, which Grafana 12's schema lacks
    return panel


def _properties(column: Column) -> list[model.DynamicConfigValue]:
    coloured = column.looks and any(look.colour for look in column.looks.values())
    properties = {
        "noValue": "-",  # else an empty cell would repeat the empty table's text
        "unit": column.unit or (None if column.label == VALUE else units.String),
        "decimals": column.decimals,
        "mappings": column.looks and [value_map(column.looks)],
        "links": column.link and [{"title": column.link[0], "url": column.link[1]}],
        "custom.align": column.looks and "left",  # its values may be numbers, which go right
        "custom.width": column.width,
        "custom.cellOptions": coloured and style.TableColorTextCellOptions(),
        "custom.wrapText": column.wrap,
    }
    return [model.DynamicConfigValue(name, value) for name, value in properties.items() if value]


_NODE_URL = url(NODE_UID) + "&var-instance=${__value.raw:percentencode}&${__url_time_range}"
_SEVERITY_COLOURS = {
    "critical": COLOURS["unavailable"],
    "warning": COLOURS["degraded"],
    "application": COLOURS["busy"],
    "info": GREY,
}

# It wraps, because cloud nodes' names differ only near their ends.
NODE = Column("instance", "Node", link=("Open the node's dashboard", _NODE_URL), wrap=True)
GPU = Column("gpu", "GPU", 70)
ADDRESS = Column("pci_bus_id", "PCI address", 125)
EFFECT = Column(VALUE, "Effect", 105, looks=ranks([*EFFECTS, "symptom"]))
REASON = Column(
    "reason", "Reason", 175, link=("Open the runbook", "${runbook_base:raw}/docs/runbooks/${__value.raw}.md")
)
ACTION = Column("action", "Action", 100)
REMEDY = Column(
    "remedy",
    "What to do",
    looks={name: Look(fix) for name, fix in (alerts.FIXES | WHAT_TO_DO).items()},
    wrap=True,
)
ALERT = Column("alertname", "Alert", 220)
URGENCY = Column(VALUE, "Severity", 110, looks=SEVERITIES)
XID = Column("xid", "Xid", 70)
SEVERITY = Column(
    "xid_severity",
    "Severity",
    110,
    looks={name: Look(name, colour) for name, colour in _SEVERITY_COLOURS.items()},
)
MEANING = Column("meaning", "Meaning", looks={str(xid): Look(xids.summary(xid)) for xid in xids.XIDS}, wrap=True)
WHEN = Column(VALUE, "Last seen", 170, units.DatetimeISO)
