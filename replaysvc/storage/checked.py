"""Small files that hold one frame and its CRC-32C."""

from crc32c import crc32c

from replaysvc_client._frames import Buffer, Frame, decode_frame, encode_frame


def checked_parts(frame: Frame) -> list[Buffer]:
    parts, checksum = encode_frame(frame), 0
    for part in parts:
        checksum = crc32c(part, checksum)
    return [*parts, checksum.to_bytes(4, "little")]


def read_checked(data: bytes) -> Frame | None:
    """The frame, with writable arrays; None if the file is damaged."""
    content = memoryview(data)[:-4]
    if not content or crc32c(content).to_bytes(4, "little") != data[-4:]:
        return None
    return decode_frame(bytearray(content))
