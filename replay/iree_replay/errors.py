"""Every error the package raises on purpose."""


class Error(Exception):
    """The base of all errors. The message says what was found and what to do about it."""


class UsageError(Error):
    """The job cannot start as asked: a bad argument, an unreadable file, a refused flag."""


class CompileError(UsageError):
    """The compiler is missing, or it rejected the program or its flags."""


class DeviceError(UsageError):
    """The device does not exist here, or cannot run the binary that it was offered."""


class ProgramError(Error):
    """The program failed, crashed or timed out on the device."""


class DamagedBundleError(Error):
    """Part of a bundle is cut off, fails its checksum or breaks the format's rules."""


class WriteError(Error):
    """A bundle could not be written to the end. What reached the file can be read."""


class DivergenceError(Error):
    """A `LiveComparison` stopped the run at the first dispatch that differs."""


def exit_code(error: Error) -> int:
    return (
        3 if isinstance(error, ProgramError) else 4 if isinstance(error, DamagedBundleError) else 2
    )
