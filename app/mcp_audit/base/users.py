"""Who runs this process."""

import os
from contextlib import suppress


def local_user() -> str:
    """By user id where there is one: the environment can claim any name."""
    if os.name != "posix":
        import getpass

        return getpass.getuser()
    import pwd

    with suppress(KeyError):
        return pwd.getpwuid(os.getuid()).pw_name
    return f"uid {os.getuid()}"
