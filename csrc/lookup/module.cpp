// spectre._lookup: a batch's texts, matched in one call. spectre/_lookup.pyi describes it.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <optional>
#include <tuple>

#include "odds.h"
#include "suffix_index.h"

namespace py = pybind11;
using namespace spectre;

namespace {

// A text no further behind than this is only keeping up with its rounds, and needs none of the budget.
constexpr int kRoundTokens = 64;
// An index is built for its text, half as much again and this, so that most replies fit in the first.
constexpr int kSpareTokens = 1024;

// Follows one request's list of tokens, which only grows.
class Text {
 public:
  Text(py::list tokens, int64_t max_length) : tokens_(std::move(tokens)), max_length_(max_length) {}

  int indexed() const { return index_ ? index_->size() : 0; }
  const Match& match() const { return match_; }

  // Returns what it spent of the budget. It has no match until it has caught up.
  int catch_up(int budget, Odds& odds) {
    const int size = static_cast<int>(tokens_.size());
    if (size <= indexed()) return 0;
    score(size, odds);
    match_ = {};
    if (index_ && size > index_->capacity()) index_.reset();
    const int behind = size - indexed();
    const bool keeps_up = behind <= kRoundTokens;
    const int count = keeps_up ? behind : std::min(behind, budget);
    if (count <= 0) return 0;
    if (!index_) index_.emplace(size + size / 2 + kSpareTokens);
    for (int left = count; left > 0; --left) index_->append(token_at(index_->size()));
    if (count == behind) match_ = index_->find();
    return keeps_up ? 0 : count;
  }

  // Adds to `gains[d]` the tokens that d drafts should gain.
  void add_gains(const Odds& odds, std::vector<double>& gains) const {
    const int most = most_drafts();
    double chance = 1, gain = 0;
    for (int depth = 1; most && depth < static_cast<int>(gains.size()); ++depth) {
      if (depth <= most) gain += chance *= odds.chance(match_.length + depth - 1, match_.resumes);
      gains[depth] += gain;
    }
  }

  std::vector<int32_t> draft(int depth) const {
    std::vector<int32_t> tokens(std::min(depth, most_drafts()));
    for (size_t offset = 0; offset < tokens.size(); ++offset) tokens[offset] = index_->guess(match_, offset);
    return tokens;
  }

 private:
  int32_t token_at(int position) const {
    const long token = PyLong_AsLong(PyList_GET_ITEM(tokens_.ptr(), position));
    if (token == -1 && PyErr_Occurred()) throw py::error_already_set();
    return static_cast<int32_t>(token);
  }

  // The last token is the target's own, and needs no draft.
  int most_drafts() const {
    if (!match_.length) return 0;
    return static_cast<int>(std::clamp<int64_t>(max_length_ - indexed() - 1, 0, kRoundTokens));
  }

  // The new tokens show whether the last match was right, even if no verify tested it.
  void score(int size, Odds& odds) const {
    bool is_right = match_.length > 0;
    for (int offset = 0; is_right && indexed() + offset < size; ++offset) {
      is_right = index_->guess(match_, offset) == token_at(indexed() + offset);
      odds.observe(match_.length + offset, match_.resumes, is_right);
    }
  }

  py::list tokens_;
  int64_t max_length_;
  std::optional<SuffixIndex> index_;
  Match match_;
};

using Texts = std::vector<Text*>;  // null for a request that gets no drafts
using Offer = std::tuple<size_t, std::vector<int32_t>, std::vector<double>>;

std::vector<double> no_gains(int depth) {
  if (depth < 0 || depth > kRoundTokens) throw py::value_error("depth must be from 0 to 64");
  return std::vector<double>(depth + 1);
}

class Matcher {
 public:
  std::vector<double> scan(const Texts& texts, int depth, int budget) {
    std::vector<double> gains = no_gains(depth);
    for (Text* text : texts) {
      if (!text) continue;
      budget -= text->catch_up(budget, odds_);
      text->add_gains(odds_, gains);
    }
    return gains;
  }

  std::vector<Offer> draft(const Texts& texts, int depth, double least) const {
    std::vector<Offer> offers;
    for (size_t place = 0; place < texts.size(); ++place) {
      std::vector<double> gains = no_gains(depth);
      if (texts[place]) texts[place]->add_gains(odds_, gains);
      if (gains.back() <= std::max(least, 0.0)) continue;
      offers.emplace_back(place, texts[place]->draft(depth), std::move(gains));
    }
    return offers;
  }

 private:
  Odds odds_;
};

}  // namespace

PYBIND11_MODULE(_lookup, module) {
  py::class_<Text>(module, "Text")
      .def(py::init<py::list, int64_t>(), py::arg("tokens"), py::arg("max_length"))
      .def_property_readonly("indexed", &Text::indexed)
      .def_property_readonly("match", [](const Text& text) {
        return std::make_pair(text.match().next, text.match().length);
      });
  py::class_<Matcher>(module, "Matcher")
      .def(py::init<>())
      .def("scan", &Matcher::scan, py::arg("texts"), py::arg("depth"), py::arg("budget"))
      .def("draft", &Matcher::draft, py::arg("texts"), py::arg("depth"), py::arg("least"));
}
