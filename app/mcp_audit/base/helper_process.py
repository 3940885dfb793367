"""The helper process of `offload`. It is a module of its own, so that it imports only what its jobs need."""

import pickle
import sys


def main() -> None:
    jobs, results = sys.stdin.buffer, sys.stdout.buffer
    while jobs.peek(1):  # type: ignore[union-attr]
        function, arguments = pickle.load(jobs)
        pickle.dump(function(*arguments), results, pickle.HIGHEST_PROTOCOL)
        results.flush()
        del arguments


if __name__ == "__main__":
    main()
