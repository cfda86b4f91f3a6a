// How often the token that follows a match is the request's next one. It holds no text.
#pragma once

#include <array>

namespace spectre {

// A longer match counts as this long: it is no likelier to go on, and comparing more would cost time.
constexpr int kLongestMatch = 32;
// A match this long is taken for a copy, which is likely to resume nearby after an edit.
constexpr int kCopyLength = 8;

class Odds {
 public:
  double chance(int length, bool resumes) const { return kinds_[kind_of(length, resumes)].chance; }

  void observe(int length, bool resumes, bool was_right) {
    Kind& kind = kinds_[kind_of(length, resumes)];
    if (kind.weight < kMemory) kind.weight += 1;
    kind.chance += (was_right - kind.chance) / kind.weight;
  }

 private:
  // Both in guesses. Learning needs no verify, so the priors need not be hopeful.
  static constexpr double kPriorWeight = 8, kMemory = 128;

  struct Kind {
    double chance;
    double weight = kPriorWeight;
  };

  static int kind_of(int length, bool resumes) {
    if (resumes && length < kCopyLength) return length == 1 ? 8 : 9;
    if (length < 4) return length - 1;
    return 3 + (length >= 6) + (length >= kCopyLength) + (length >= 16) + (length >= kLongestMatch);
  }

  // Lengths from 1, 2, 3, 4, 6, 8, 16 and 32; then a copy that resumes, with one token and with more.
  std::array<Kind, 10> kinds_{{{0.05}, {0.15}, {0.3}, {0.45}, {0.6}, {0.75}, {0.85}, {0.93}, {0.5}, {0.75}}};
};

}  // namespace spectre
