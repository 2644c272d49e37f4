"""Sizes above which a file is refused before it can exhaust memory. docs/limits.md lists the main ones."""

IMAGE_PIXELS = 2**27
TEXT_BYTES = 2**29
TABLE_BYTES = 2**27
TABLE_TENSORS = 1_000_000
PROTOBUF_BYTES = 2**31
LINE_CHARACTERS = 2**16
UNPACKED_BYTES = 2**34
EMPTY_ROWS = 2**16
