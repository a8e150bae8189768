"""Starts the `iree-replay` command."""

import sys

# The module of the job that each of these commands gives its child.
_JOBS = {"record": "record_job", "run": "replay_job"}


def main() -> None:
    try:
        # Imports are much of a short run, so the child does its own while this process does.
        if len(sys.argv) > 2 and sys.argv[1] in _JOBS:
            from iree_replay.workflows.child import start_early

            start_early(_JOBS[sys.argv[1]])
        from iree_replay.cli import main as command

        command.main()
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
