#include "rows.h"

Error Rows::read_maps(const Tensor& slots, const Tensor& owners, Size tokens) {
  REQUIRE(slots.is<int64_t>() && slots.rank == 3 && slots.width() == 2,
          "the slots must be int64, of shape [rows, length, 2]");
  REQUIRE(owners.holds<int64_t>(2 * tokens),
          "the owners must be int64, with a pair for each token");
  const int64_t* owner = owners.as<int64_t>();
  for (Size t = 0; t < tokens;) {
    const Size index = owner[2 * t], first = owner[2 * t + 1];
    REQUIRE(index >= 0 && index < slots.shape[0] && first >= 0 && first < slots.shape[1] &&
                (t == 0 || index > owner[2 * t - 2]),
            "the owners must be places in the rows, in order");
    Row& row = rows[row_count++];
    row = {slots.as<int64_t>() + 2 * index * slots.shape[1], t, first, first, places};
    for (; t < tokens && owner[2 * t] == index; ++t, ++row.length)
      REQUIRE(owner[2 * t + 1] == row.length && row.length < slots.shape[1] &&
                  row.token(row.length) == t,
              "a row's own tokens must follow each other, as the slots have them");
    for (Size position = 0; position < first; ++position)
      REQUIRE(row.token(position) >= 0 && row.token(position) < tokens, "a slot names no token");
    longest = max(longest, row.length);
    places += row.length;
  }
  return nullptr;
}

void Rows::lay_out(Size count, Size length) {
  longest = length;
  for (; length && row_count < count; places += length)
    rows[row_count++] = {nullptr, places, 0, length, places};
}

Error Rows::read(const Tensor& x, const Tensor& slots, const Tensor& owners) {
  REQUIRE(rows, kNoMemory);
  if (slots.given || owners.given) return read_maps(slots, owners, x.rows());
  lay_out(x.shape[0], x.shape[1]);
  return nullptr;
}
