"""`transformer decode`."""

from collections.abc import Sequence
from dataclasses import dataclass

from transformer.cli.flags import ModelFlags, parse_decoding
from transformer.decoding.files import Files, decode_file
from transformer.decoding.options import DecodeOptions


@dataclass(frozen=True, kw_only=True)
class DecodeFlags(DecodeOptions, Files, ModelFlags):
    """Translate each line of the input. A model's own settings take the place of the defaults below."""


def run(arguments: Sequence[str]) -> None:
    flags, options = parse_decoding(DecodeFlags, "decode", arguments)
    decode_file(flags, flags.encoding, options, flags.precision, flags.ready)
