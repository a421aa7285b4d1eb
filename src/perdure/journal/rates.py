"""What a session has shown of its tokenizer."""

from msgspec import Struct

from perdure.journal.weight import Weight

_NOISE = 0.07  # of a count, as a share of it
_DRIFT = 0.004  # how much less sure the text rate gets in a turn, since the kind of text changes
_LOWEST_TEXT_RATE = 0.1
_Row = tuple[float, float, float]


class Rates(Struct):
    """Tokens for each unit of a `Weight`, learnt by a Kalman filter.

    With one rate for everything, a run of tiny turns, which are mostly framing, would make the next large result
    look several times its size.
    """

    text: float = 1
    framing: float = 1
    padding: float = 0
    covariance: tuple[_Row, _Row, _Row] = ((0.25, 0, 0), (0, 1, 0), (0, 0, 0.1))

    def tokens(self, weight: Weight) -> float:
        return weight.text * self.text + weight.framing * self.framing + weight.padding * self.padding + weight.media

    def learn(self, weight: Weight, tokens: float) -> None:
        """Messages of this weight were counted as `tokens`. This runs every turn, so it is written out."""
        (tt, tf, tp), (_, ff, fp), (_, _, pp) = self.covariance
        tt = min(tt + _DRIFT * self.text**2, max(tt, 0.25))
        t = tt * weight.text + tf * weight.framing + tp * weight.padding
        f = tf * weight.text + ff * weight.framing + fp * weight.padding
        p = tp * weight.text + fp * weight.framing + pp * weight.padding
        spread = t * weight.text + f * weight.framing + p * weight.padding + (_NOISE * tokens + 10) ** 2
        error = (tokens - self.tokens(weight)) / spread
        self.text = max(_LOWEST_TEXT_RATE, self.text + t * error)
        self.framing = max(0.1, self.framing + f * error)
        self.padding = max(-0.15 * self.text, self.padding + p * error)  # never below what the text allows for it
        tt, ff, pp = tt - t * t / spread, ff - f * f / spread, pp - p * p / spread
        tf, tp, fp = tf - t * f / spread, tp - t * p / spread, fp - f * p / spread
        self.covariance = (tt, tf, tp), (tf, ff, fp), (tp, fp, pp)
