"""A grammar that needs no tokenizer."""


class Rising:
    """A grammar in which each token is one of the eight after the last."""

    def __init__(self, constraint):
        self.token_ids = [0]

    def free_tokens(self):
        return 0

    def allowed(self):
        return (0xFF << self.token_ids[-1] + 1).to_bytes(128, "little")

    def accept(self, token_id):
        assert 0 < token_id - self.token_ids[-1] <= 8
        self.token_ids.append(token_id)
        return True

    def take_back(self, tokens):
        del self.token_ids[len(self.token_ids) - tokens :]
