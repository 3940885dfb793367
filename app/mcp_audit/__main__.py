"""The `mcp-audit` command."""

import sys

from mcp_audit.errors import AuditError


def main() -> None:
    from mcp_audit.cli.main import cli

    arguments = sys.argv[1:]
    try:
        cli(["stdio", *arguments] if arguments[:1] == ["--"] else arguments, prog_name="mcp-audit")
    except AuditError as error:
        from mcp_audit.text import printable

        print(f"mcp-audit: {printable(str(error))}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
