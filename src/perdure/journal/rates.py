"""What a session has shown of its tokenizer."""

from msgspec import Struct

_LOWEST = 0.1
_NOISE = 0.1  # of one text's count, as a share of it
_DRIFT = 0.005  # how much the text rate's variance grows in a turn, since the kind of text changes


class Rates(Struct):
    """Tokens for each unit of weight, learnt by a Kalman filter.

    Text and framing have a rate each. With one rate, a run of tiny turns, which are mostly framing, would make the
    next large result look several times its size.
    """

    text: float = 1
    framing: float = 1
    text_variance: float = 0.25
    framing_variance: float = 1
    covariance: float = 0

    def tokens(self, text: float, framing: float) -> float:
        return text * self.text + framing * self.framing

    def learn(self, text: float, framing: float, tokens: float) -> None:
        """Messages with these weights were counted as `tokens`."""
        self.text_variance += _DRIFT * self.text**2
        by_text = self.text_variance * text + self.covariance * framing
        by_framing = self.covariance * text + self.framing_variance * framing
        spread = by_text * text + by_framing * framing + (_NOISE * text * self.text + 10) ** 2
        error = (tokens - self.tokens(text, framing)) / spread
        self.text = max(_LOWEST, self.text + by_text * error)
        self.framing = max(_LOWEST, self.framing + by_framing * error)
        self.text_variance = min(self.text_variance - by_text**2 / spread, 0.25 * self.text**2)
        self.framing_variance -= by_framing**2 / spread
        bound = (self.text_variance * self.framing_variance) ** 0.5
        self.covariance = max(-bound, min(bound, self.covariance - by_text * by_framing / spread))
