"""The `mcp-audit` command."""

import atexit
import gc
import io
import os
import sys

from mcp_audit.base import files, streams
from mcp_audit.base.errors import AuditError
from mcp_audit.base.tuning import skip_httpx_command_line

_CLOSED_PIPE = 141
"""What a shell reports for a program that SIGPIPE has ended."""


def main_as_process() -> None:
    """`main` for a process that ends with it. Python's teardown of each module and object is skipped."""
    status: object = None

    @atexit.register  # Before any other handler, so it runs after them, and after the threads have ended.
    def exit_now() -> None:
        if isinstance(status, int):
            os._exit(_final_status(status))

    streams.install()
    files.remove_temporary_folders_on_signal()
    try:
        main()
    except SystemExit as end:
        status = end.code
        raise


def _final_status(status: int) -> int:
    """Lost output is never a success. A closed pipe does not hide a failed check."""
    if not (failure := streams.flush()):
        return status
    if isinstance(failure, BrokenPipeError):
        return status or _CLOSED_PIPE
    _print_error(f"Could not write to standard output: {failure.strerror}. The output is not whole.")
    return 2


def main() -> None:
    _print_any_text()
    try:
        _run(sys.argv[1:])
    except AuditError as error:
        _print_error(str(error))
        sys.exit(getattr(error, "exit_code", 2))
    except Exception as error:  # Left to Python, it would exit 1, which stands for a finding.
        if not ExceptionGroup("", [error]).split(streams.OutputError)[1]:
            sys.exit(0)  # `_final_status` reports the lost output.
        import traceback

        traceback.print_exc()
        sys.exit(2)
    finally:
        gc.freeze()  # Or the exit would walk all that was imported, for garbage that is about to go anyway.


def _print_error(message: str) -> None:
    from mcp_audit.base.text import printable

    print(f"mcp-audit: {printable(message)}", file=sys.stderr, flush=True)


def _print_any_text() -> None:
    """Pipes and files get UTF-8 whatever the code page. A terminal gets escapes for what it cannot show."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=None if stream.isatty() else "utf-8", errors="backslashreplace")


def _run(arguments: list[str]) -> None:
    gc.set_threshold(250_000)  # Collecting among the imports would take a fifth of a command's time.
    skip_httpx_command_line()
    if arguments[:1] == ["--"]:
        if command := arguments[1:]:
            from mcp_audit.interfaces.cli.shim import start

            sys.exit(start(command))
        arguments = ["stdio"]
    from mcp_audit.interfaces.cli.main import cli

    cli(arguments, prog_name="mcp-audit", windows_expand_args=False)


if __name__ == "__main__":
    main_as_process()
