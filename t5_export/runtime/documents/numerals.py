"""Whether a translation has its source's numbers, and easier ones to stand in for those that it lost."""

import re
import unicodedata
from collections.abc import Callable

_GROUPING = r"[.,'’\s]"
_NUMBER = re.compile(
    r"""(?<![0-9])(?P<hour>[0-9]{1,2})(?:[.:](?P<minute>[0-5][0-9]))?[ ]?(?P<half>[ap])(?:\.m\b\.?|m\b)
    | (?P<clock>[0-9]{1,2})(?::|[ ]?h[ ]?)(?P<past>[0-5][0-9])(?![0-9])
    | (?P<minus>(?<![^\s(])(?<![0-9][ ])[-−])?
      (?P<whole>[0-9]{1,3}(?:[.,'’\s][0-9]{3}(?![0-9]))++|[0-9]++)(?P<rest>(?:[.,][0-9]++)*+)""",
    re.VERBOSE | re.IGNORECASE,
)
_BETWEEN = r"(?:[.,:/-]|\s?(?:h|heures?|Uhr)\s?)"
_ROMAN = ("", "I", "II", "III", "IV", "V", "VI", "VII", "VIII", "IX")
_FOUND = "\ue000"
_ADDED_TO_ONE = re.compile(f"[0-9]{_GROUPING}?{_FOUND}|{_FOUND}(?:[.,][0-9]|{_GROUPING}[0-9]{{3}}(?![0-9]))")
# A translation may write these in digits. Of another language, any word might be one.
_IN_WORDS = re.compile(
    r"""\b(?:zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|first|second|third|fifth|ninth
    |twelfth|\w+teen|(?:twen|thir|for|fif|six|seven|eigh|nine)t(?:y|ies|ieth)|hundred|thousand|[mb]illion|dozen
    |half|quarter|double|decade|century|fortnight|noon|midday|midnight|jan|febr|march|april|may|june|july|august
    |sept|oct|nov|dec)(?:u?ary|ober|ember|t?h|s|fold)?\b""",
    re.VERBOSE | re.IGNORECASE,
)
_PER_CENT = re.compile(r"\b(?:p\.|pour)\s?100\b")  # French.
_THOUSANDS = re.compile(r"(?<=[0-9]),(?=[0-9]{3}(?![0-9]))")


def are_kept(source: str, translation: str, language: str) -> bool:
    lost, rest = _compared(_in_ascii(source), _in_ascii(translation))
    added = len(_NUMBER.findall(_PER_CENT.sub("", rest)))
    is_made_up = added and language == "en" and added > len(_IN_WORDS.findall(source))
    return not (lost or is_made_up or _ADDED_TO_ONE.search(rest))


def with_stand_ins(source: str, translation: str, language: str) -> tuple[str, Callable[[str], str]]:
    """The source with a number of two digits for each that was lost, and what puts those back."""
    lost = sorted(_compared(source, _in_ascii(translation))[0], key=re.Match.start)
    free = (str(n) for n in range(47, 100) if str(n) not in source)
    # A name such as X1 stands in for something else already.
    numbers = dict(zip(free, (x for x in lost if not source[: x.start()][-1:].isupper()), strict=False))
    for stand_in, number in reversed(numbers.items()):
        source = source[: number.start()] + stand_in + source[number.end() :]

    def spelled(found: re.Match[str]) -> str:
        number = numbers.get(found[0], found)[0]
        # Many languages would read an English 820,000 as 820, and none misreads 820 000.
        return _THOUSANDS.sub("\xa0", number) if language == "en" else number

    return source, lambda text: re.sub("[0-9]+", spelled, text)


def _in_ascii(text: str) -> str:
    return re.sub(r"(?![0-9])\d", lambda found: str(unicodedata.digit(found[0])), text)


def _compared(source: str, translation: str) -> tuple[list[re.Match[str]], str]:
    """The source's numbers that the translation lacks, and the translation with a sign for each other."""
    lost = []
    for number in sorted(_NUMBER.finditer(source), key=lambda found: -len(found[0])):
        translation, count = re.subn(f"(?<![0-9])(?:{_forms(number)})(?![0-9])", _FOUND, translation, count=1)
        lost += [number] * (not count)
    return lost, translation


def _forms(number: re.Match[str]) -> str:
    """A pattern for every way to write it: 820,000 may be 820 000, and 7 pm may be 19:00."""
    if hour := number["hour"] or number["clock"]:
        minute, of_twelve = number["minute"] or number["past"] or "00", int(hour) % 12
        other = of_twelve + 12 * (number["half"] in "pP") if number["half"] else of_twelve or 12
        return f"0?(?:{int(hour)}|{other})(?:{_BETWEEN}{minute}){'?' * (minute == '00')}"
    whole = re.sub("[^0-9]", "", number["whole"])
    digits = f"{_GROUPING}?".join(whole[max(end - 3, 0) : end] for end in range(len(whole), 0, -3)[::-1])
    ending = number.string[number.end() : number.end() + 2]
    if ending in ("st", "nd", "rd", "th") and len(whole) <= 2 and 0 < int(whole) < 40:  # XIXe siècle.
        return f"{digits}|\\b{'X' * (int(whole) // 10)}{_ROMAN[int(whole) % 10]}(?![A-Z0-9])"
    if ending[:1] == "s" and re.fullmatch("19[2-9]0", whole):  # Les années 80.
        return f"(?:19)?{whole[2:]}"
    sign = "[-−–]" if number["minus"] else ""
    return f"{sign}0?" + _BETWEEN.join([digits, *re.findall("[0-9]+", number["rest"])])
