#include "suffix_index.h"

#include <algorithm>

#include "odds.h"

namespace spectre {

SuffixIndex::SuffixIndex(int capacity) : capacity_(capacity) {
  while ((2 << hash_bits_) < capacity) ++hash_bits_;
  tokens_.reserve(capacity);
  for (Chains& chains : chains_) {
    chains.latest.resize(size_t{1} << hash_bits_);
    chains.earlier.reserve(capacity + 1);
    chains.earlier.push_back(0);
  }
}

void SuffixIndex::append(int32_t token) {
  if (copy_next_ && !since_copy_ && tokens_[copy_next_] == token) {
    ++copy_next_;
  } else if (copy_next_ && ++since_copy_ > kEditReach) {
    copy_next_ = 0;
  }
  tokens_.push_back(token);
  for (size_t level = 0; level < chains_.size(); ++level) {
    Chains& chains = chains_[level];
    chains.earlier.push_back(0);
    if (size() < kKeyLengths[level]) continue;
    int32_t& latest = chains.latest[hash_of_end(kKeyLengths[level])];
    chains.earlier.back() = latest;
    latest = size();
  }
}

Match SuffixIndex::find() {
  Match best = find_near_copy();
  if (best.length < kLongestMatch) {
    const Match other = find_in_chains();
    if (other.length > best.length) best = other;
  }
  if (best.length >= kCopyLength) {
    copy_next_ = best.next;
    since_copy_ = 0;
  }
  return best;
}

size_t SuffixIndex::hash_of_end(int key_length) const {
  uint64_t hash = 0;
  for (int at = size() - key_length; at < size(); ++at) {
    hash = (hash + static_cast<uint32_t>(tokens_[at]) + 1) * 0x9E3779B97F4A7C15u;
  }
  return hash >> (64 - hash_bits_);
}

int SuffixIndex::length_before(int next) const {
  const int most = std::min(next, kLongestMatch);
  int length = 0;
  while (length < most && tokens_[next - 1 - length] == tokens_[size() - 1 - length]) ++length;
  return length;
}

Match SuffixIndex::find_near_copy() const {
  Match best;
  const int end = copy_next_ ? std::min(copy_next_ + kEditReach + 1, size()) : 0;
  for (int next = copy_next_; next < end && best.length < kLongestMatch; ++next) {
    const int length = length_before(next);
    if (length > best.length) best = {next, length, true};
  }
  return best;
}

Match SuffixIndex::find_in_chains() const {
  Match best;
  for (size_t level = 0; level < chains_.size(); ++level) {
    const std::vector<int32_t>& earlier = chains_[level].earlier;
    int next = earlier.back();
    for (int step = 0; next && step < kChainSteps; ++step, next = earlier[next]) {
      const int length = length_before(next);
      if (length > best.length) best = {next, length, false};
      if (length == kLongestMatch) break;
    }
    if (best.length >= kKeyLengths[level]) break;
  }
  return best;
}

}  // namespace spectre
