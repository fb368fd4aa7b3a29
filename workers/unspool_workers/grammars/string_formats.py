"""A regular expression for each string `format` that has a clear meaning.

Any other format is ignored, since JSON Schema treats an unknown format as an annotation.
"""

from itertools import product

_DATE = r"[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"  # noqa: E501
_TIME = r"([01][0-9]|2[0-3])(:[0-5][0-9]){2}(\.[0-9]{1,9})?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_LEAP_DAY = r"[0-9]{2}(0[48]|[2468][048]|[13579][26])-02-29"
_BYTE = r"(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"{_BYTE}(\.{_BYTE}){{3}}"
_IPV6 = r"[0-9a-f]{1,4}(:[0-9a-f]{1,4}){7}|([0-9a-f]{1,4}(:[0-9a-f]{1,4}){0,3})?::([0-9a-f]{1,4}(:[0-9a-f]{1,4}){0,2})?"  # noqa: E501
_IPV4_PREFIX = r"/(3[0-2]|[12]?[0-9])"
_IPV6_PREFIX = r"/(12[0-8]|1[01][0-9]|[1-9]?[0-9])"
_HOST = r"[A-Za-z0-9]+(-[A-Za-z0-9]+)*(\.[A-Za-z0-9]+(-[A-Za-z0-9]+)*)*"
_EMAIL = r"[\w+-]+(\.[\w+-]+)*@[A-Za-z0-9-]+(\.[A-Za-z0-9-]+)+"
_URI_CHARACTER = r"([\w/?#@!$&()*+,;=:.~-]|%[0-9A-Fa-f]{2})"
_URI = rf"[a-z][a-z0-9+.-]*:{_URI_CHARACTER}+"
_VERSIONED_UUID = r"[0-9a-f]{8}-[0-9a-f]{4}-V[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}"
_BASE64 = r"([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?"
_CLOCK_PERIOD = r"T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_DAY_PERIOD = r"([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)"


def _ipv4_networks() -> str:
    """A pattern for IPv4 networks, in which every address bit after the prefix is zero."""
    choices = [r"0\.0\.0\.0/0"]
    for whole, bits in product(range(4), range(1, 9)):
        last = _BYTE if bits == 8 else f"({'|'.join(map(str, range(0, 256, 256 >> bits)))})"
        choices.append(rf"({_BYTE}\.){{{whole}}}{last}(\.0){{{3 - whole}}}/{8 * whole + bits}")
    return "|".join(choices)


def _ipv6_networks() -> str:
    """A pattern for IPv6 networks, limited to those whose prefix covers every written group."""
    choices = ["::/0", f"({_IPV6})/128"]
    for groups in range(1, 8):
        prefixes = "|".join(map(str, range(16 * groups, 128)))
        choices.append(f"([0-9a-f]{{1,4}}:){{{groups}}}:/({prefixes})")
    return "|".join(choices)


# llguidance has patterns of its own for these, which it uses in JSON.
STANDARD_FORMATS = {
    "date": f"{_DATE}|{_LEAP_DAY}",
    "time": _TIME,
    "date-time": f"({_DATE}|{_LEAP_DAY})T{_TIME}",
    "duration": f"P([0-9]+W|{_DAY_PERIOD}({_CLOCK_PERIOD})?|{_CLOCK_PERIOD})",
    "uuid": r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}",
    "email": _EMAIL,
    "hostname": _HOST,
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uri": _URI,
}

FORMATS = {
    **STANDARD_FORMATS,
    **{f"uuid{n}": _VERSIONED_UUID.replace("V", str(n)) for n in range(1, 9)},
    "guid": STANDARD_FORMATS["uuid"],
    "url": _URI,
    "uri-reference": f"{_URI_CHARACTER}*",
    "name-email": rf"{_EMAIL}|\w+( \w+)* <{_EMAIL}>",
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    "ipv4interface": f"{_IPV4}({_IPV4_PREFIX})?",
    "ipv6interface": f"({_IPV6})({_IPV6_PREFIX})?",
    "ipv4network": _ipv4_networks(),
    "ipv6network": _ipv6_networks(),
    "json-pointer": r"(/([^~/]|~[01])*)*",
    "base64": _BASE64,
    "byte": _BASE64,
    "base64url": _BASE64.replace("+/", "_-"),
}
