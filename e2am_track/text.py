"""Figures and users' text as people read them. Unknown is shown as a dash."""

import re

UNKNOWN = "–"
_SECRET_NAME = (
    r"(?:secret|passw(?:or)?d|pwd|credential|authorization|webhook|(?:api|access|private|wandb)[\W_]?key"
    r"|(?:(?:hub|hf|auth|api|access|github|slack)[\W_]?|(?<![\w-]))token(?![a-z_]))"
)
_PREFIXES = ((1e21, "Z"), (1e18, "E"), (1e15, "P"), (1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k"), (1.0, ""))
_SMALL_PREFIXES = ((1e-3, "m"), (1e-6, "µ"), (1e-9, "n"))


def number(value: float | None) -> str:
    """Three significant digits, and every digit of a whole part."""
    if value is None:
        return UNKNOWN
    return f"{value:,.0f}" if abs(value) >= 999.5 else f"{value:.3g}"


def si(value: float | None, unit: str) -> str:
    """`si(1234, "J")` is `1.23 kJ`."""
    if value is None:
        return UNKNOWN
    rounded = abs(float(f"{value:.3g}"))
    scale, prefix = next((pair for pair in _PREFIXES + _SMALL_PREFIXES if rounded >= pair[0]), (1.0, ""))
    return f"{number(value / scale)} {prefix}{unit}".rstrip()


def energy(energy_j: float | None) -> str:
    return si(None if energy_j is None else energy_j / 3600, "Wh")


def carbon(co2_g: float | None) -> str:
    return f"{number(co2_g / 1e6)} t" if co2_g is not None and co2_g >= 1e6 else si(co2_g, "g")


def percent(share: float | None) -> str:
    return UNKNOWN if share is None else f"{number(100 * share)}%"


def duration(duration_s: float | None) -> str:
    if duration_s is None or duration_s < 60:
        return si(duration_s, "s")
    minutes, seconds = divmod(round(duration_s), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    return f"{days} d {hours} h" if days else f"{hours} h {minutes} min" if hours else f"{minutes} min {seconds} s"


def basis(measured_share: float | None, shared: bool) -> str:
    """How an energy figure was obtained."""
    share = measured_share or 0
    obtained = "estimated" if not share else "measured" if share > 0.995 else f"{percent(share)} measured"
    return obtained + ", includes shared devices" * shared


def printable(text: object) -> str:
    """One line that cannot move a terminal's cursor, change its colours or reorder what follows."""
    return "".join(character if character.isprintable() else " " for character in str(text))


def sheet_cell(value: object) -> object:
    """A spreadsheet would run text that begins like a formula."""
    if not isinstance(value, str):
        return value
    line = value if value.isprintable() else printable(value)
    return f"'{line}" if line.lstrip().startswith(("=", "+", "-", "@")) else line


def without_secrets(text: str) -> str:
    """Blanks passwords and tokens in addresses, and the secret part of a webhook's."""
    text = re.sub(r"(?<=://)[^/\s]*@", "", text)
    text = re.sub(r"(?i)([?&;][\w-]*(?:token|key|secret|password|pwd|signature|sig)=)[^&;\s]+", r"\1***", text)
    return re.sub(r"(/api/(?:v\d+/)?webhooks/|/services/(?=T\w+/)|hooks\.slack\.com/\w+/)[\w/.-]+", r"\1***", text)


def parameter(name: str, value: object) -> str:
    """A hyperparameter's value as it is stored: short, and blank where a name says that it is a secret."""
    if re.search(_SECRET_NAME, name, re.IGNORECASE):
        return "***"
    # A nested config arrives as one value.
    inner = rf"""({_SECRET_NAME}\w*['"]?\s*[:=]\s*)('[^']*'?|"[^"]*"?|[^\s,)}}]+)"""
    return re.sub(inner, r"\1***", without_secrets(str(value)[:2000]), flags=re.IGNORECASE)[:250]


def file_name(text: str) -> str:
    """One harmless path component that still resembles the text."""
    name = re.sub(r"[^\w.-]+", "-", text).encode()[:80].decode(errors="ignore")
    return re.sub(r"\.{2,}", ".", name).strip(".-") or "run"
