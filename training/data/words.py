"""Conversations carry these values. Each belongs to training or to the held-out set, by its checksum."""

import random
import zlib
from collections.abc import Callable

HELD_OUT_ONE_IN = 8

COMMON = """
the of and to in is was for on that with as it by at from this be are or an not but have had they you we he she his her
their our all one two three four five six seven eight nine ten some many more most other new old big small long short
good bad quick slow lazy happy quiet bright dark cold warm early late high low over under near into after before through
time day night year week morning world house home door window road river sea lake hill mountain forest tree flower
garden field town city bridge ship train car book letter song story word line page table chair light fire water stone
sun moon star sky wind rain snow dog cat fox bird horse fish bear man woman child friend king people hand eye head apple
bread tea milk red green blue brown black white yellow runs jumps walks sees finds takes gives makes reads writes sings
sleeps went came said saw found left kept goes likes will can would never always often again here there then when while
hello test text very just only every so if no yes up down out my your me them who what how why where a
""".split()  # noqa: SIM905
NAMES = """
Ada Alice Bob Carol Dave Emma Frank Grace Henry Ivy Jack Kate Leo Maria Nina Oscar Paul Rosa Sam Tom Uma Victor Wendy
Xavier Yuki Zoe John Anna Alex Max Chen Omar Priya Sofia Lucas James Sarah Michael David Linda Rex Bella Milo Luna Quinn
""".split()  # noqa: SIM905
CITIES = [
    *"Paris London Tokyo Berlin Beijing Madrid Rome Oslo Cairo Lima Sydney Toronto Boston Chicago Seattle".split(),  # noqa: SIM905
    *"Shanghai Delhi Moscow Dublin Vienna Lisbon Seoul Nairobi Zurich Prague Athens Denver Warsaw Helsinki".split(),  # noqa: SIM905
    *("New York", "San Francisco", "Los Angeles", "Hong Kong", "Cape Town", "Buenos Aires"),
]
COLOURS = ["red", "green", "blue", "brown", "black", "white", "yellow", "orange", "purple", "pink", "grey", "teal"]

_ONSETS = [*"bcdfghjklmnpqrstvwxyzbcdlmnprst", "", "", "", "", "br", "ch", "cl", "gr", "pl", "sh", "st", "th", "tr"]
_VOWELS = [*"aeiouaeiouaeioy", "ai", "ea", "ee", "ia", "oo", "ou"]
_CODAS = [*"bdgklmnnprrsstx", "ck", "ll", "nd", "ng", "nt", "rt", "st", *[""] * 24]


def is_held_out(value: str) -> bool:
    return zlib.crc32(value.lower().encode()) % HELD_OUT_ONE_IN == 0


class Values:
    """This draws from one side of the split. The lists above are for training alone, since people will try those."""

    def __init__(self, rng: random.Random, *, held_out: bool) -> None:
        self._rng, self._held_out = rng, held_out

    def name(self) -> str:
        return self._listed(NAMES) or self._split(self._invented).capitalize()

    def city(self) -> str:
        words = 2 if self._rng.random() < 0.12 else 1
        return self._listed(CITIES) or self._split(lambda: " ".join(self._invented() for _ in range(words))).title()

    def secret(self) -> str:
        return self._listed(COMMON + COLOURS) or self._split(self._invented)

    def colour(self) -> str:
        return self._listed(COLOURS, share=0.7) or self._split(self._invented)

    def number(self) -> str:
        """Those below 100 are too few to keep any back."""
        if not self._held_out and self._rng.random() < 0.3:
            return str(self._rng.randrange(100))
        return self._split(lambda: str(self._rng.randrange(100, 10 ** self._rng.choice((3, 4, 4, 5)))))

    def operands(self) -> list[int]:
        def draw() -> str:
            return " ".join(str(self._rng.randrange(10 ** self._rng.choice((1, 2, 2, 3, 3, 4)))) for _ in range(2))

        return [int(number) for number in self._split(draw).split()]

    def text(self, words: int) -> str:
        return self._split(lambda: self._text(words))

    def word(self) -> str:
        """Returns filler, which is never a held-out value."""
        rng = self._rng
        match rng.choices(("common", "invented", "name", "number"), (78, 15, 5, 2))[0]:
            case "common":
                return rng.choice(COMMON)
            case "invented":
                return self._trained_word()
            case "name":
                return rng.choice(NAMES + CITIES)
        return str(rng.randrange(100))

    def _text(self, count: int) -> str:
        rng, words = self._rng, []
        capital = rng.random() < 0.7
        for place in range(count):
            word = self.word()
            mark = rng.choices(
                ("", ",", ".", "!", "?"), (88, 6, 5, 0.5, 0.5) if place < count - 1 else (4, 0, 5, 1, 1)
            )[0]
            words.append((word[0].upper() + word[1:] if capital else word) + mark)
            capital = mark not in ("", ",")
        return " ".join(words)

    def _listed(self, values: list[str], share: float = 0.25) -> str | None:
        return self._rng.choice(values) if not self._held_out and self._rng.random() < share else None

    def _invented(self) -> str:
        pick = self._rng.choice
        word = "".join(pick(_ONSETS) + pick(_VOWELS) + pick(_CODAS) for _ in range(pick((1, 2, 2, 2, 3))))
        return self._invented() if word in _LISTED or len(word) < 3 else word

    def _trained_word(self) -> str:
        while is_held_out(word := self._invented()):
            pass
        return word

    def _split(self, draw: Callable[[], str]) -> str:
        while is_held_out(value := draw()) != self._held_out:
            pass
        return value


_LISTED = {word.lower() for word in (*COMMON, *NAMES, *CITIES, *COLOURS)}
