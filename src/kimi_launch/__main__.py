"""This is the entry point of both `kimi-launch` and `python -m kimi_launch`. It imports nothing slow at its top."""

import errno
import os
import signal
import sys


def main() -> None:
    """Runs the command. Neither Ctrl-C nor a full disk ends it with a traceback."""
    usual_handler = signal.getsignal(signal.SIGINT)
    if usual_handler is signal.default_int_handler:
        signal.signal(signal.SIGINT, _exit_interrupted)  # There is nothing to clean up yet.
    from kimi_launch.orchestrator import cli
    from kimi_launch.orchestrator.utils.streams import protect_standard_streams

    protect_standard_streams()
    sys.unraisablehook = _note_unraisable
    try:
        signal.signal(signal.SIGINT, usual_handler)
        cli.main()
    except (Exception, KeyboardInterrupt) as error:
        if _comes_of_interrupt(error):
            _exit_interrupted()
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            sys.exit(f"kimi-launch: cannot write {error.filename or 'a file'}: {error.strerror}; make room for it")
        raise


def _comes_of_interrupt(error: BaseException | None) -> bool:
    """An import that is interrupted may raise an error of its own instead."""
    while error is not None and not isinstance(error, KeyboardInterrupt):
        error = error.__cause__ or error.__context__
    return error is not None


def _note_unraisable(unraisable: "sys.UnraisableHookArgs") -> None:
    """Python would print an interrupt that lands in a callback, such as those of an import, and then carry on."""
    if _comes_of_interrupt(unraisable.exc_value):
        _exit_interrupted()
    sys.__unraisablehook__(unraisable)


def _exit_interrupted(*_: object) -> None:
    try:
        os.write(2, b"kimi-launch: interrupted\n")
    finally:
        os._exit(128 + signal.SIGINT)


if __name__ == "__main__":
    main()
