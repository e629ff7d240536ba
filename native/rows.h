// Which token stands at each place of a batch's rows, for operators that look along a row.
#pragma once

#include "call.h"

// A row computes the tokens that it owns, which are its last. It shares those before them.
struct Row {
  const int64_t* slots;  // Null if its tokens simply follow each other.
  Size first_token, first_query, length;
  Size before;  // The sum of the earlier rows' lengths.
  Size token(Size position) const {
    return slots ? slots[2 * position + 1] : first_token + position;
  }
};

// The caller gives `rows` room for a row for each token.
struct Rows {
  Row* rows = nullptr;
  Size row_count = 0, longest = 0, places = 0;

  Error read_maps(const Tensor& slots, const Tensor& owners, Size tokens);
  void lay_out(Size count, Size length);
  // For `x` of `[rows, length, n]`, or of `[1, tokens, n]` if the maps are given.
  Error read(const Tensor& x, const Tensor& slots, const Tensor& owners);
};
