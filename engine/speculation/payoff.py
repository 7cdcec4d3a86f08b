"""Whether a draft is likely to save more time than it takes, from this replica's own timings and acceptance."""

from collections.abc import Iterable

FIRST_RATE = 0.6  # how often a draft is taken to be right before any is seen
LEARNING = 1 / 16  # of a sequence's rate
SLOW_LEARNING = 1 / 32  # of what all sequences share
TRIAL_LEARNING = 1 / 4  # a trial is all that is known of the present
BINS = 8  # of the draft's confidence
FREE_ROWS = 16  # until steps of several sizes have been timed: the rows that take as long as reading the weights
FIRST_VARIANCE = 0.25  # of the rows in a step, at which the timings count as much as FREE_ROWS does
FIRST_REST, LONGEST_REST = 8, 128  # steps without drafts before a trial


class Timing:
    """A line through the latest passes' rows and seconds."""

    def __init__(self) -> None:
        self.count = 0
        self._rows = self._seconds = self._variance = self._covariance = 0.0

    @property
    def per_row(self) -> float:
        assumed = self._seconds / (self._rows + FREE_ROWS)
        slope = (self._covariance + FIRST_VARIANCE * assumed) / (self._variance + FIRST_VARIANCE)
        return min(max(slope, 0.0), self._seconds / max(self._rows, 1))

    def seconds(self, rows: int) -> float:
        return self._seconds + self.per_row * (rows - self._rows)

    def add(self, rows: int, seconds: float) -> None:
        if self.count:  # a stall says little of the next pass
            seconds = min(seconds, 2 * max(self._seconds, self.seconds(rows)))
        self.count += 1
        weight = max(1 / self.count, SLOW_LEARNING)
        more_rows, more_seconds = rows - self._rows, seconds - self._seconds
        self._rows += weight * more_rows
        self._seconds += weight * more_seconds
        self._variance = (1 - weight) * (self._variance + weight * more_rows * more_rows)
        self._covariance = (1 - weight) * (self._covariance + weight * more_rows * more_seconds)


class Payoff:
    def __init__(self) -> None:
        self.step, self.draft = Timing(), Timing()
        self.rate = FIRST_RATE  # with which a new sequence starts
        self._by_confidence = {sampled: [(n + 1) / (BINS + 1) for n in range(BINS)] for sampled in (False, True)}
        # The seconds that the latest steps' tokens would have taken without drafts, and those that they took.
        self._plain = self._spent = 0.0
        self._rested, self._rest = 0, FIRST_REST

    def chance(self, confidence: float, sampled: bool) -> float:
        """That a draft is right, if those before it are."""
        return self._by_confidence[sampled][_bin(confidence)]

    def gain(self, chance: float, sharing: int) -> float:
        """The seconds that checking such a draft is expected to save, in a step of this many sequences."""
        speedup = max(1.0, self._plain / self._spent) if self._spent else 1.0
        return chance * self.step.seconds(sharing) / sharing / speedup - self.step.per_row

    def repays(self, gains: Iterable[float], rows: int) -> bool:
        """Whether they are worth a pass of the draft over this many rows."""
        return sum(gains) > self.draft.seconds(rows)

    def is_time_for_trial(self, drafts: bool) -> bool:
        """Call it for each step that could have drafts. Trials grow rarer for as long as none pays."""
        if drafts:
            self._rested, self._rest = 0, FIRST_REST
            return False
        self._rested += 1
        if self._rested < self._rest:
            return False
        self._rested, self._rest = 0, min(2 * self._rest, LONGEST_REST)
        self.draft.count = min(self.draft.count, 1)  # its timings are old
        return True

    def learn(self, confidence: float, sampled: bool, right: bool, is_trial: bool) -> None:
        rates, place = self._by_confidence[sampled], _bin(confidence)
        rates[place] += SLOW_LEARNING * (right - rates[place])
        self.rate += (TRIAL_LEARNING if is_trial else SLOW_LEARNING) * (right - self.rate)

    def stepped(self, sequences: int, rows: int, tokens: int, seconds: float, drafting_seconds: float) -> None:
        """For a step without prefill."""
        self.step.add(rows, seconds)
        self._plain += SLOW_LEARNING * (self.step.seconds(sequences) * tokens / sequences - self._plain)
        self._spent += SLOW_LEARNING * (seconds + drafting_seconds - self._spent)


def _bin(confidence: float) -> int:
    return min(int(confidence * BINS), BINS - 1)
