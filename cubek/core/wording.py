"""Numbers, counts and long texts, as people read them."""


def number(value: object) -> str:
    """Grouped in thousands, with three significant digits or more. Text is left as it is."""
    if isinstance(value, int):
        return f"{value:,}"
    if isinstance(value, float):
        return f"{value:,.0f}" if 100 <= abs(value) < 1e15 else f"{value:#.3g}".rstrip(".")
    return "\N{EN DASH}" if value is None else str(value)


def ratio(value: float | None) -> str:
    return number(None) if value is None else f"{value:,.2f}\N{MULTIPLICATION SIGN}"


def duration(time_us: float) -> str:
    for unit, size in (("s", 1e6), ("ms", 1e3)):
        if time_us >= size:
            return f"{time_us / size:,.1f} {unit}"
    return f"{time_us:.1f} us"


def percent(share: float) -> str:
    return f"{share:.0%}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def with_its_like(name: str, others: int) -> str:
    return f"{name} and {others} like it" if others else name


def share(shown: int, problems: int) -> str:
    whole = counted(problems, "problem")
    return whole if shown == problems else f"a sample of {shown:,} of {whole}"


def clipped(value: object, most: int = 200) -> str:
    text = str(value)
    return text if len(text) <= most else text[: most - 1] + "\N{HORIZONTAL ELLIPSIS}"
