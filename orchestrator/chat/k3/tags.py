"""This module spells K3's tags for a grammar, with the code that spells them in prompts."""

from kimi_launch.orchestrator.chat.grammars.engine import Grammars
from kimi_launch.orchestrator.chat.grammars.lark import UnsupportedError, literal, token
from kimi_launch.orchestrator.chat.markup import Control, open_tag

_NEEDED = (Control.OPEN, Control.CLOSE, Control.SEP, Control.END_OF_MESSAGE)


class Tags:
    """`Tags` holds the grammar's terminals for K3's control tokens, and builds tags from them."""

    def __init__(self, grammars: Grammars) -> None:
        if missing := [control.value for control in _NEEDED if control.value not in grammars.special_ids]:
            raise UnsupportedError(f"this model has no token {missing[0]}")
        ids = [grammars.special_ids[control.value] for control in _NEEDED]
        self.tag_ids = ids[:3]
        self.close_id = ids[1]
        self.open, self.close, self.sep, self.end = map(token, ids)

    def opening(self, tag: str) -> str:
        return f"{self.open} {literal(tag)} {self.sep}"

    def closing(self, tag: str) -> str:
        return f"{self.close} {literal(tag)} {self.sep}"


def tag_text(tag: str, **attributes: str) -> str:
    """Returns what stands between an opening tag's two control tokens."""
    return "".join(piece for piece in open_tag(tag, **attributes) if isinstance(piece, str))
