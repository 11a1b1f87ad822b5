"""`transformer decode`."""

from collections.abc import Sequence
from dataclasses import dataclass

from transformer.cli.flags import ModelFlags, decode_options, parse
from transformer.decoding.batch import Files, decode_file
from transformer.decoding.options import DecodeOptions


@dataclass(frozen=True, kw_only=True)
class DecodeFlags(DecodeOptions, Files, ModelFlags):
    """Translate each line of the input. A default of None is the model's own, or else the one in brackets."""


def run(arguments: Sequence[str]) -> None:
    flags = parse(DecodeFlags, "decode", arguments)
    decode_file(flags, flags.encoding, decode_options(flags), flags.load)
