"""Writes the dashboards: python docker/grafana/generate.py [--web URL] [--output FOLDER]"""

import argparse
import json
from pathlib import Path

from parts import Json, dashboard, graph, label, link, picker, ranking, stat

CALLS, DURATIONS = "mcp_audit_calls_total", "mcp_audit_call_duration_seconds_bucket"
FAILED = 'status!~"ok|cancelled|unsupported"'
SERVERS, INSTANCES = 'server=~"$server"', 'instance=~"$instance"'

# Terms of the web page's filters.
PERIOD = "since:${__from:date:iso} until:${__to:date:iso}"
CHOSEN_SERVERS = "server:${server:doublequote}"
ITS_SERVER, ITS_TOOL, ITS_STATUS = f'server:"{label("server")}"', label("term"), f"status:{label('status')}"


def rate(series: str, by: str = "") -> str:
    return f"sum by ({by}) (rate({series}[$__rate_interval]))"


def total(series: str, by: str = "") -> str:
    """A counter's rise over the period. increase() alone would miss the first calls of a series that began in it."""
    known = f"{series} - {series} offset $__range >= 0"
    begun = f"{series} and on (job, instance) mcp_audit_store_up offset $__range == 1"
    return f"round(sum by ({by}) (({known}) or ({begun}) or increase({series}[$__range])))"


def percentile(rank: int, scope: str, by: str = "", window: str = "$__rate_interval") -> str:
    return f"histogram_quantile({rank / 100}, sum by (le, {by}) (rate({DURATIONS}{{{scope}}}[{window}])))"


def with_term(query: str) -> str:
    """Adds the label `term`, a filter term for the series' tool.

    Servers choose their tools' names, and Grafana cannot escape one for a filter and then for a URL. So a name with a
    quote or backslash is matched by what comes before it. `other` stands for many tools.
    """
    for term, names in (('tool:"$1"*', r'(?s)([^"\\]*).*'), ('tool:"$1"', r'([^"\\]+)'), ("tool:*", "other")):
        query = f'label_replace({query}, "term", `{term}`, "tool", `{names}`)'
    return query


def headline(scope: str, by: str, terms: str) -> list[Json]:
    """The top row of a dashboard of calls. With `by`, the tool's name is a label that the links use."""
    finish = with_term if by else str
    calls, failures = total(f"{CALLS}{{{scope}}}", by), total(f"{CALLS}{{{scope}, {FAILED}}}", by)
    every, failed = link("Calls", f"{terms} {PERIOD}"), link("Failed calls", f"{terms} status:error {PERIOD}")
    slow = link("Slow calls", f"{terms} status:slow {PERIOD}")
    share = f"({failures} or 0 * {calls}) / ({calls} > 0)"
    return [
        stat("Calls", finish(calls), "short", every),
        stat(
            "Failed",
            finish(share),
            "percentunit",
            failed,
            red_from=0.2,
            about="Calls that match status:error.",
        ),
        *(stat(f"p{rank}", finish(percentile(rank, scope, by, "$__range")), "s", slow) for rank in (50, 95, 99)),
    ]


def overview(web: str) -> Json:
    tools, tool = f'{SERVERS}, tool!=""', "{{server}} / {{tool}}"
    calls, failures = f"{CALLS}{{{SERVERS}}}", f"{CALLS}{{{SERVERS}, {FAILED}}}"
    details = {
        "title": "This tool's dashboard",
        "url": f"/d/mcp-audit-tool?var-server={label('server')}&var-tool={label('tool')}"
        "&${__url_time_range}&${source:queryparam}&${web:queryparam}",
    }

    def to_calls(terms: str) -> Json:
        return link("These calls", f"{terms} {PERIOD}")

    def top(title: str, query: str, unit: str, terms: str = "") -> Json:
        return ranking(title, tool, with_term(query), unit, to_calls(f"{ITS_SERVER} {ITS_TOOL}{terms}"), details)

    def by_server(title: str, query: str, unit: str, to: Json, about: str = "") -> Json:
        return graph(title, {"{{server}}": query}, unit, to, about=about)

    pending = link("Pending calls", f"{ITS_SERVER} status:pending")
    return dashboard(
        "overview",
        "Overview",
        [picker("server", "mcp_audit_bytes_total", several=True)],
        web,
        [
            *headline(SERVERS, "", CHOSEN_SERVERS),
            stat(
                "Active sessions",
                f"sum(mcp_audit_sessions_active{{{SERVERS}}})",
                "short",
                link("Sessions", f"{CHOSEN_SERVERS} since:30m", "sessions"),
                about="Connected, or used in the last 30 minutes.",
            ),
        ],
        [
            by_server("Calls by server", rate(calls, "server"), "reqps", to_calls(ITS_SERVER)),
            graph(
                "Failures by status",
                {"{{server}}: {{status}}": rate(failures, "server, status")},
                "reqps",
                to_calls(f"{ITS_SERVER} {ITS_STATUS}"),
                stacked=True,
            ),
        ],
        [
            graph(
                "Duration",
                {f"p{rank}": percentile(rank, SERVERS) for rank in (50, 95, 99)},
                "s",
                to_calls(f"{CHOSEN_SERVERS} status:slow"),
            ),
            by_server("p95 by server", percentile(95, SERVERS, "server"), "s", to_calls(f"{ITS_SERVER} status:slow")),
        ],
        [
            top("Most called tools", total(f"{CALLS}{{{tools}}}", "server, tool"), "short"),
            top("Most failed tools", total(f"{CALLS}{{{tools}, {FAILED}}}", "server, tool"), "short", " status:error"),
            top("Slowest tools, by p95", percentile(95, tools, "server, tool", "$__range"), "s"),
        ],
        [
            by_server(
                "Sessions by server",
                f"sum by (server) (mcp_audit_sessions_active{{{SERVERS}}})",
                "short",
                link("Sessions", f"{ITS_SERVER} {PERIOD}", "sessions"),
            ),
            by_server("Calls in flight", f"sum by (server) (mcp_audit_calls_in_flight{{{SERVERS}}})", "short", pending),
            by_server(
                "Oldest pending call",
                f"max by (server) (mcp_audit_oldest_pending_seconds{{{SERVERS}}})",
                "s",
                pending,
                "Without subscriptions, and calls that wait for input or a task.",
            ),
            graph(
                "Findings in the last hour",
                {
                    "{{server}}: {{kind}}": "round(sum by (server, kind) "
                    f"(increase(mcp_audit_findings_total{{{SERVERS}}}[1h])))"
                },
                "short",
                link("Findings", ITS_SERVER, "findings"),
            ),
        ],
    )


def one_tool(web: str) -> Json:
    server = "server=${server:doublequote}"
    scope, by, terms = f"{server}, tool=${{tool:doublequote}}", "server, tool", f"{ITS_SERVER} {ITS_TOOL}"
    calls, buckets = f"{CALLS}{{{scope}}}", f'{DURATIONS}{{{scope}, le="%s"}}'
    with_status = link("These calls", f"{terms} {ITS_STATUS} {PERIOD}")
    bounds = {"100ms": "0.1", "1s": "1.0", "10s": "10.0"}
    slower = {
        f"over {name}": with_term(f"1 - {rate(buckets % bound, by)} / {rate(buckets % '+Inf', by)}")
        for name, bound in bounds.items()
    }
    return dashboard(
        "tool",
        "One tool",
        [
            picker("server", f'{CALLS}{{tool!=""}}'),
            # Grafana's quoting leaves backslashes and line breaks as they are, so such names are not offered.
            picker("tool", f"{CALLS}{{{server}, tool=~`[^\\\\\\n]+`}}"),
        ],
        web,
        [
            *headline(scope, by, terms),
            stat("Calls a second", with_term(rate(calls, by)), "reqps", link("Latest calls", terms)),
        ],
        [
            graph(
                "Calls by status",
                {"{{status}}": with_term(rate(calls, f"{by}, status"))},
                "reqps",
                with_status,
                stacked=True,
            ),
            ranking("Outcomes", "{{status}}", with_term(total(calls, f"{by}, status")), "short", with_status),
        ],
        [
            graph(
                "Duration",
                {f"p{rank}": with_term(percentile(rank, scope, by)) for rank in (50, 95, 99)},
                "s",
                link("These calls", f"{terms} {PERIOD}"),
            ),
            graph(
                "Share of slow calls", slower, "percentunit", link("Over 100ms", f"{terms} duration:>100ms {PERIOD}")
            ),
        ],
    )


def recorder(web: str) -> Json:
    def own(name: str) -> str:
        return f"mcp_audit_{name}{{{INSTANCES}}}"

    def by_instance(title: str, name: str, unit: str, about: str = "") -> Json:
        return graph(title, {"{{instance}}": own(name)}, unit, about=about)

    lag = "The age of the oldest frame that is not in the database yet."
    events = link("The recorder's events", f"kind:event {PERIOD}", "frames")
    return dashboard(
        "recorder",
        "Recorder health",
        [picker("instance", 'up{job="mcp-audit"}', several=True)],
        web,
        [
            stat("Recorders down", f"sum(1 - up{{{INSTANCES}}})", "short", events, red_from=1),
            stat("Without database", f"sum(1 - {own('store_up')})", "short", red_from=1),
            stat("Index lag", f"max({own('index_lag_seconds')})", "s", red_from=60, about=lag),
            stat("Unrecorded frames", total(own("unrecorded_frames_total")), "short", events, red_from=1),
            stat("Least free disk", f"min({own('disk_free_bytes')})", "bytes"),
            stat("Database", f"max({own('store_bytes')})", "bytes", about="Replicas report the one that they share."),
        ],
        [
            graph(
                "Frames by kind",
                {"{{kind}}": rate(own("frames_total"), "kind")},
                "ops",
                link("These frames", f"kind:{label('kind')} {PERIOD}", "frames"),
                stacked=True,
            ),
            graph(
                "Payload bytes",
                {"{{server}} {{direction}}": rate(own("bytes_total"), "server, direction")},
                "Bps",
                link("These calls", f"{ITS_SERVER} {PERIOD}"),
            ),
        ],
        [
            by_instance("Index lag by recorder", "index_lag_seconds", "s", lag),
            graph(
                "Unrecorded frames by recorder",
                {"{{instance}}": rate(own("unrecorded_frames_total"), "instance")},
                "ops",
                events,
            ),
        ],
        [by_instance("Database size", "store_bytes", "bytes"), by_instance("Free disk", "disk_free_bytes", "bytes")],
    )


def as_text(board: Json) -> str:
    """One panel a line, so that a diff names the panels that changed."""
    head = json.dumps({key: value for key, value in board.items() if key != "panels"})
    panels = ",\n".join(map(json.dumps, board["panels"]))
    return f'{head[:-1]}, "panels": [\n{panels}\n]}}\n'


def main() -> None:
    parser = argparse.ArgumentParser(description="Write the Grafana dashboards.")
    parser.add_argument("--web", default="http://localhost:7001", help="the web page, as browsers reach it")
    parser.add_argument("--output", type=Path, default=Path(__file__).with_name("dashboards"), help="the folder")
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)
    for build in (overview, one_tool, recorder):
        board = build(arguments.web.rstrip("/"))
        path = arguments.output / f"{board['uid'].removeprefix('mcp-audit-')}.json"
        path.write_text(as_text(board), "utf-8", newline="\n")


if __name__ == "__main__":
    main()
