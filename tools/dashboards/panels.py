"""Figures, charts and timelines, each in the one style that both dashboards use."""

from collections.abc import Mapping
from string import ascii_uppercase
from typing import NamedTuple, TypeVar

from grafana_foundation_sdk.builders import common, prometheus, stat, statetimeline, timeseries
from grafana_foundation_sdk.builders import dashboard as build
from grafana_foundation_sdk.cog.builder import Builder
from grafana_foundation_sdk.cog.variants import Dataquery
from grafana_foundation_sdk.models import common as style
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models import units

from tools.dashboards.board import DATASOURCE
from tools.dashboards.states import COLOURS, MEANINGS, Look, value_map

_Panel = TypeVar("_Panel", stat.Panel, statetimeline.Panel, timeseries.Panel)


class Line(NamedTuple):
    expression: str
    legend: str
    limit: bool = False  # a bound on the other lines, drawn dashed


def query(expression: str, ref_id: str = "A") -> prometheus.Dataquery:
    return prometheus.Dataquery().datasource(DATASOURCE).ref_id(ref_id).expr(expression)


def figure(
    title: str,
    description: str,
    expression: str,
    *,
    width: int,
    height: int = 4,
    colour: str = "text",
    legend: str = "",
) -> stat.Panel:
    """Returns a panel with one number, which is coloured once it is above 0."""
    steps = [model.Threshold(None, "text"), model.Threshold(1, colour)]
    return (
        _framed(stat.Panel(), title, description, width, height)
        .with_target(query(expression).instant().legend_format(legend or title))
        .unit(units.LocaleFormat)
        .thresholds(build.ThresholdsConfig().mode(model.ThresholdsMode.ABSOLUTE).steps(steps))
        .color_scheme(build.FieldColor().mode(model.FieldColorModeId.THRESHOLDS))
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .graph_mode(style.BigValueGraphMode.NONE)
    )


def state_counts(where: str, width: int) -> list[stat.Panel]:
    """Returns a number panel for each state, the worst first."""
    return [
        figure(
            state.capitalize(),
            meaning,
            f'sum(gpu_node_gpus{{{where}, state="{state}"}})',
            width=width,
            colour=COLOURS[state],
        ).no_value("-")
        for state, meaning in MEANINGS.items()
    ]


def chart(title: str, description: str, unit: str, *lines: Line, width: int = 12) -> timeseries.Panel:
    panel = (
        _framed(timeseries.Panel(), title, description, width, height=8)
        .targets(_targets(lines))
        .unit(unit)
        .axis_soft_min(0)
        .color_scheme(build.FieldColor().mode(model.FieldColorModeId.PALETTE_CLASSIC))
        .legend(_legend())
        .tooltip(common.VizTooltipOptions().mode(style.TooltipDisplayMode.MULTI).sort(style.SortOrder.DESCENDING))
    )
    if unit == units.PercentUnit:
        panel.axis_soft_max(1)
    dashed = model.DynamicConfigValue("custom.lineStyle", style.LineStyle(fill="dash", dash=[10, 10]))
    for ref_id, line in zip(ascii_uppercase, lines, strict=False):
        if line.limit:
            panel.override_by_query(ref_id, [dashed, fixed_colour("text")])
    return panel


def tally(title: str, description: str, *lines: Line, width: int = 12) -> timeseries.Panel:
    """Returns a stacked chart of whole numbers. Zeros are left out, because their line would hide the line below."""
    above_zero = [line._replace(expression=f"({line.expression}) > 0") for line in lines]
    return (
        chart(title, description, units.Short, *above_zero, width=width)
        .no_value("None")
        .decimals(0)
        .line_interpolation(style.LineInterpolation.STEP_AFTER)
        .fill_opacity(50)
        .stacking(common.StackingConfig().mode(style.StackingMode.NORMAL).group("A"))
    )


def timeline(
    title: str, description: str, looks: Mapping[int, Look], *lines: Line, width: int = 12
) -> statetimeline.Panel:
    return (
        _framed(statetimeline.Panel(), title, description, width, height=8)
        .targets(_targets(lines))
        .mappings([value_map(looks)])
        # Coloured by thresholds, the default, the panel would merge values and ignore the mappings.
        .color_scheme(build.FieldColor().mode(model.FieldColorModeId.FIXED).fixed_color("text"))
        .merge_values(True)
        .show_value(style.VisibilityMode.AUTO)
        .fill_opacity(80)
        .legend(_legend())
        .tooltip(common.VizTooltipOptions().mode(style.TooltipDisplayMode.SINGLE).sort(style.SortOrder.NONE))
    )


def fixed_colour(colour: str) -> model.DynamicConfigValue:
    return model.DynamicConfigValue("color", model.FieldColor(model.FieldColorModeId.FIXED, colour))


def _framed(panel: _Panel, title: str, description: str, width: int, height: int) -> _Panel:
    return panel.title(title).description(description).datasource(DATASOURCE).span(width).height(height)


def _targets(lines: tuple[Line, ...]) -> list[Builder[Dataquery]]:
    return [
        query(line.expression, ref_id).range().legend_format(line.legend)
        for ref_id, line in zip(ascii_uppercase, lines, strict=False)
    ]


def _legend() -> common.VizLegendOptions:
    return (
        common.VizLegendOptions()
        .show_legend(True)
        .display_mode(style.LegendDisplayMode.LIST)
        .placement(style.LegendPlacement.BOTTOM)
    )
