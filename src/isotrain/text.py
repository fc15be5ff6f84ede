"""How a text file was encoded."""


def encoding_of(sample: bytes, windows: bool = True) -> str:
    """What a byte order mark names, else UTF-8, else for files from `windows` its code page."""
    if sample.isascii():  # Spares most commands an import of a tenth of a second.
        return "utf-8"
    import chardet

    last = "cp1252" if windows else "utf-8"
    known = ["utf-8", "utf-8-sig", "utf-16", "utf-32", last]
    found = chardet.detect(
        sample, max_bytes=len(sample), include_encodings=known, no_match_encoding=last
    )
    return (found["encoding"] or "utf-8").lower()
