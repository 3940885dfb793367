"""The pieces of Grafana's dashboard JSON that generate.py puts together."""

import re
from typing import Any
from urllib.parse import quote

Json = dict[str, Any]

SOURCE = {"type": "prometheus", "uid": "${source}"}
_COLUMNS = 24
_HEIGHTS = {"stat": 4, "timeseries": 8, "bargauge": 9}
_LATEST = {"calcs": ["lastNotNull"], "fields": "", "values": False}


def link(title: str, query: str, view: str = "calls") -> Json:
    """A link to the web page. Grafana fills in the filter's `${...}`, and the rest is encoded here."""
    pieces = re.split(r"(\$\{.*?\})", query)
    encoded = "".join(piece if piece.startswith("${") else quote(piece, safe=":,/") for piece in pieces)
    return {"title": title, "url": f"${{web:raw}}/#/{view}?q={encoded}", "targetBlank": True}


def label(name: str) -> str:
    """In a link, a label of the series that was clicked."""
    return f"${{__field.labels.{name}:percentencode}}"


def stat(title: str, query: str, unit: str, *links: Json, red_from: float | None = None, about: str = "") -> Json:
    panel = _panel("stat", title, {"": query}, unit, links, about)
    steps: list[Json] = [{"color": "text", "value": None}]
    if red_from is not None:
        steps = [{"color": "green", "value": None}, {"color": "red", "value": red_from}]
    panel["fieldConfig"]["defaults"] |= {
        "color": {"mode": "thresholds"},
        "thresholds": {"mode": "absolute", "steps": steps},
    }
    return panel | {"options": {"reduceOptions": _LATEST, "colorMode": "value", "graphMode": "none"}}


def graph(title: str, queries: dict[str, str], unit: str, *links: Json, stacked: bool = False, about: str = "") -> Json:
    """`queries` go by their legends."""
    panel = _panel("timeseries", title, queries, unit, links, about)
    panel["fieldConfig"]["defaults"] |= {
        "color": {"mode": "palette-classic"},
        "custom": {"fillOpacity": 40 if stacked else 5, "stacking": {"mode": "normal" if stacked else "none"}},
    }
    legend = {"showLegend": True, "displayMode": "list", "placement": "bottom", "calcs": []}
    return panel | {"options": {"legend": legend, "tooltip": {"mode": "multi", "sort": "desc"}}}


def ranking(title: str, legend: str, query: str, unit: str, *links: Json, about: str = "") -> Json:
    panel = _panel("bargauge", title, {legend: f"sort_desc(topk(10, {query} > 0))"}, unit, links, about)
    panel["fieldConfig"]["defaults"] |= {
        "color": {"mode": "fixed", "fixedColor": "blue"},
        "displayName": re.sub(r"\{\{(\w+)\}\}", r"${__field.labels.\1}", legend),  # Or a lone bar has no name.
    }
    options = {"reduceOptions": _LATEST, "orientation": "horizontal", "displayMode": "basic", "valueMode": "text"}
    return panel | {"options": options}


def _panel(kind: str, title: str, queries: dict[str, str], unit: str, links: tuple[Json, ...], about: str) -> Json:
    over_time = kind == "timeseries"
    targets = [
        {"refId": name, "expr": query, "legendFormat": legend, "range": over_time, "instant": not over_time}
        for name, (legend, query) in zip("ABCDEFGH", queries.items(), strict=False)
    ]
    return {
        "title": title,
        "type": kind,
        "description": about,
        "datasource": SOURCE,
        "targets": targets,
        "fieldConfig": {"defaults": {"unit": unit, "min": 0, "links": list(links)}, "overrides": []},
    }


def picker(name: str, series: str, *, several: bool = False) -> Json:
    """A variable that offers the values of the label `name`."""
    variable = {"name": name, "label": name.title(), "type": "query", "datasource": SOURCE, "refresh": 2, "sort": 1}
    variable |= {"query": f"label_values({series}, {name})", "multi": several, "includeAll": several}
    return variable | ({"current": {"text": "All", "value": "$__all"}} if several else {})


def dashboard(name: str, title: str, pickers: list[Json], web: str, *rows: list[Json]) -> Json:
    source = {"name": "source", "label": "Data source", "type": "datasource", "query": "prometheus"}
    page = {"name": "web", "label": "Web page", "type": "textbox", "query": web, "current": {"text": web, "value": web}}
    return {
        "uid": f"mcp-audit-{name}",
        "title": f"mcp-audit: {title}",
        "tags": ["mcp-audit"],
        "schemaVersion": 41,
        "graphTooltip": 1,
        "refresh": "10s",
        "time": {"from": "now-30m", "to": "now"},
        "links": [{"title": "Dashboards", "type": "dashboards", "tags": ["mcp-audit"], "keepTime": True}],
        "templating": {"list": [source, *pickers, page]},
        "panels": _laid_out(rows),
    }


def _laid_out(rows: tuple[list[Json], ...]) -> list[Json]:
    """The panels of a row share its width."""
    panels: list[Json] = []
    top = 0
    for row in rows:
        width, height = _COLUMNS // len(row), max(_HEIGHTS[panel["type"]] for panel in row)
        for index, panel in enumerate(row):
            place = {"x": index * width, "y": top, "w": width, "h": height}
            panels.append({"id": len(panels) + 1, **panel, "gridPos": place})
        top += height
    return panels
