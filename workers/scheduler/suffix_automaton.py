"""A suffix automaton drafts from a request's own text: what followed the first occurrence of its latest tokens."""

from array import array

from kimi_launch.workers.messages import TokenIds

_NONE = -1


class SuffixAutomaton:
    """This is Blumer's automaton over a growing list of ids, with at most two states and amortised O(1) a token.

    A state is a set of substrings that end at the same places. Most have one edge, which lies in flat arrays.
    """

    def __init__(self, token_ids: TokenIds, max_matching_ngram_size: int | None = None) -> None:
        self._token_ids = token_ids  # the request's own list
        self._ngram_size = max_matching_ngram_size
        self._longest = array("i", [0])  # of a state's substrings
        self._link = array("i", [_NONE])  # the state of the longest suffix that ends in more places
        self._first_end = array("i", [0])
        self._edge_token, self._edge_target = array("i", [_NONE]), array("i", [_NONE])
        self._more_edges: dict[int, dict[int, int]] = {}
        self._whole = 0  # the state of all that has been read
        self._tail = 0  # the state of its last `max_matching_ngram_size`

    @property
    def unread(self) -> int:
        return len(self._token_ids) - self._longest[self._whole]

    def read(self, max_tokens: int) -> int:
        """Takes in up to that many of the unread tokens, and returns how many."""
        start = self._longest[self._whole]
        tokens = self._token_ids[start : start + max_tokens]
        for token in tokens:
            self._extend(token)
            if self._ngram_size:
                self._tail = self._follow(self._shortened(self._tail, self._ngram_size), token)
        return len(tokens)

    def propose(self, max_tokens: int) -> list[int]:
        """Returns what followed the first occurrence of the text's suffix, or nothing while any token is unread."""
        if self.unread or len(self._token_ids) < (self._ngram_size or 1):
            return []
        state = self._shortened(self._tail, self._ngram_size) if self._ngram_size else self._link[self._whole]
        end = self._first_end[state]
        return self._token_ids[end : end + max_tokens] if state else []

    def _shortened(self, state: int, length: int) -> int:
        """Returns the state of the suffix that has this length."""
        while state and self._longest[self._link[state]] >= length:
            state = self._link[state]
        return state

    def _extend(self, token: int) -> None:
        longest, link, state = self._longest, self._link, self._whole
        whole = self._whole = self._add_state(longest[state] + 1, 0, longest[state] + 1)
        while (target := self._follow(state, token)) == _NONE:
            self._connect(state, token, whole)
            if (state := link[state]) == _NONE:
                return
        if longest[target] == longest[state] + 1:
            link[whole] = target
            return
        # Only the shorter of the target's substrings end here too, so those get a state of their own.
        clone = self._add_state(longest[state] + 1, link[target], self._first_end[target])
        self._edge_token[clone], self._edge_target[clone] = self._edge_token[target], self._edge_target[target]
        if target in self._more_edges:
            self._more_edges[clone] = self._more_edges[target].copy()
        link[target] = link[whole] = clone
        while state != _NONE and self._follow(state, token) == target:
            self._connect(state, token, clone)
            state = link[state]

    def _add_state(self, longest: int, link: int, first_end: int) -> int:
        self._longest.append(longest)
        self._link.append(link)
        self._first_end.append(first_end)
        self._edge_token.append(_NONE)
        self._edge_target.append(_NONE)
        return len(self._link) - 1

    def _follow(self, state: int, token: int) -> int:
        if self._edge_token[state] == token:
            return self._edge_target[state]
        edges = self._more_edges.get(state)
        return edges.get(token, _NONE) if edges else _NONE

    def _connect(self, state: int, token: int, target: int) -> None:
        if self._edge_token[state] in (_NONE, token):
            self._edge_token[state], self._edge_target[state] = token, target
        else:
            self._more_edges.setdefault(state, {})[token] = target
