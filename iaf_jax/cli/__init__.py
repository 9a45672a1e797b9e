"""The command line: flags, and one function per command."""

from collections.abc import Sequence


def command_word(arguments: Sequence[str]) -> str | None:
    """Flags with no word before them are training's."""
    if not arguments or arguments[0] in ("-h", "--help"):
        return None
    return "train" if arguments[0].startswith("-") else arguments[0]
