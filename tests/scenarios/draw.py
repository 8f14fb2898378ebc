"""Random choices, worded for writing scenarios."""

import math
import random


class Draw(random.Random):
    def one(self, *choices):
        return self.choice(choices)

    def weighted(self, weights):
        return self.choices(list(weights), list(weights.values()))[0]

    def chance(self, probability):
        return self.random() < probability

    def log_uniform(self, low, high):
        return math.exp(self.uniform(math.log(low), math.log(high)))

    def divisor(self, number):
        return self.choice([each for each in range(1, number + 1) if number % each == 0])

    def some(self, probability, /, **choices):
        """Each key with this probability, and then with one of its values. The others keep their defaults."""
        return {key: self.choice(values) for key, values in choices.items() if self.chance(probability)}


def scaled(count, scale):
    return max(1, round(count * scale))
