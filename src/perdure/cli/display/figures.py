"""Numbers, as people read them."""

import time


def tokens(count: int) -> str:
    if count < 1_000:
        return str(count)
    scaled, unit = (count / 1e3, "k") if count < 999_500 else (count / 1e6, "M")
    return f"{scaled:.{1 if scaled < 100 else 0}f}".removesuffix(".0") + unit


def dollars(cost: float) -> str:
    return f"${cost:.4f}" if 0 < cost < 0.1 else f"${cost:,.2f}"


def duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 60 else "{:.0f} min {:.0f} s".format(*divmod(round(seconds), 60))


def ago(moment_ms: int) -> str:
    seconds = time.time() - moment_ms / 1000
    if seconds >= 7 * 86_400:
        return time.strftime("%Y-%m-%d", time.localtime(moment_ms / 1000))
    units = (("d", 86_400), ("h", 3_600), ("min", 60))
    return next((f"{seconds // size:.0f} {unit} ago" for unit, size in units if seconds >= size), "just now")
