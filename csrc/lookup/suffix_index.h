// Finds where the end of a text occurred before, by hash chains as in LZ77.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace spectre {

// The `length` tokens before `next` equal the text's last ones, so the token at `next` is a guess.
struct Match {
  int next = 0;
  int length = 0;
  bool resumes = false;  // It lies just past the place where the text left a copy.
};

// Appending a token and finding a match both take bounded time, whatever the text.
class SuffixIndex {
 public:
  // It takes more than `capacity` tokens too, but then finds fewer matches.
  explicit SuffixIndex(int capacity);

  int size() const { return static_cast<int>(tokens_.size()); }
  int capacity() const { return capacity_; }
  void append(int32_t token);

  // The longest match. Among equals, the copy under way comes first, and then the latest.
  Match find();

  // A match that reaches the text's end has found a loop, and goes round it again.
  int32_t guess(const Match& match, int offset) const {
    return tokens_[match.next + offset % (size() - match.next)];
  }

 private:
  // Chains of short keys are crowded, so a long match is found through a longer key. Longest first.
  static constexpr std::array<int, 4> kKeyLengths{8, 4, 2, 1};
  static constexpr int kChainSteps = 16;
  // The most tokens that an edit may add or drop.
  static constexpr int kEditReach = 16;

  // Positions are those just past a key, so 0 ends a chain.
  struct Chains {
    std::vector<int32_t> latest;   // by hash
    std::vector<int32_t> earlier;  // by position
  };

  size_t hash_of_end(int key_length) const;
  int length_before(int next) const;
  Match find_near_copy() const;
  Match find_in_chains() const;

  int capacity_;
  int hash_bits_ = 10;
  std::vector<int32_t> tokens_;
  std::array<Chains, kKeyLengths.size()> chains_;
  int copy_next_ = 0;  // where the latest copy would go on, or 0
  int since_copy_ = 0;  // tokens since the text left it
};

}  // namespace spectre
