#include "tiles.h"

#define UNROLLED _Pragma("GCC unroll 16")

namespace {

template <int Rows, int Vectors>
INLINE void write(const Floats (&tile)[Rows][Vectors], Size row, Size rows, const Result& c) {
  float* to = c.data + row * c.stride;
  UNROLLED for (Size r = 0; r < Rows; ++r) {
    if (row + r == rows) break;
    UNROLLED for (Size v = 0; v < Vectors; ++v) {
      float* at = to + r * c.stride + v * kLanes;
      store(at, c.adds ? load(at) + tile[r][v] : tile[r][v]);
    }
  }
}

template <int Vectors>
void float_columns(Lines a, Size rows, Lines b, Size vectors, Size depth, Result c) {
  // A last vector alone would leave the multipliers half idle.
  while (vectors >= Vectors && (Vectors < 3 || vectors != Vectors + 1)) {
    for (Size row = 0; row < rows; row += kFloatRows) {
      const float* lines[kFloatRows];
      for (Size r = 0; r < kFloatRows; ++r) lines[r] = a.data + min(row + r, rows - 1) * a.across;
      Floats tile[kFloatRows][Vectors] = {};
#pragma GCC unroll 2
      for (Size k = 0; k < depth; ++k) {
        Floats right[Vectors];
        UNROLLED for (Size v = 0; v < Vectors; ++v) {
          right[v] = load(b.data + v * b.across + k * b.along);
        }
        UNROLLED for (int r = 0; r < kFloatRows; ++r) {
          const Floats left = splat(lines[r][k * a.along]);
          UNROLLED for (int v = 0; v < Vectors; ++v) {
            tile[r][v] = multiply_add(left, right[v], tile[r][v]);
          }
        }
      }
      write(tile, row, rows, c);
    }
    vectors -= Vectors;
    if (vectors == 0) return;
    b.data += Vectors * b.across;
    c.data += Size{Vectors} * kLanes;
  }
  if constexpr (Vectors > 1) float_columns<Vectors - 1>(a, rows, b, vectors, depth, c);
}

// Nor does the compiler move a load across this. Hoisted loads would crowd the registers.
INLINE void keep_in_memory(void* data) { asm volatile("" : : "r"(data) : "memory"); }

// One lane of a vector in memory, in every lane.
template <class Vector>
INLINE Vector spread(const Vector& from, Size lane) {
  uint32_t bits = 0;
  memcpy(&bits, reinterpret_cast<const char*>(&from) + 4 * lane, 4);
  return (Vector)splat(bits);
}

// The float sums stay in memory, which leaves the registers to the integer ones.
template <int Vectors>
INLINE void add_group(const ActivationGroup& a, Size lane, const WeightGroup* b, Size b_step,
                      Floats (&tile)[kInt8Rows][Vectors]) {
  Words sums[kInt8Rows][Vectors];
  UNROLLED for (int word = 0; word < kGroupWords; ++word) {
    Words right[Vectors];
    UNROLLED for (int v = 0; v < Vectors; ++v) right[v] = b[v * b_step].codes[word];
    UNROLLED for (int r = 0; r < kInt8Rows; ++r) {
      const Words left = spread(a.codes[word], lane + r);
      UNROLLED for (int v = 0; v < Vectors; ++v) {
        sums[r][v] = dot(word ? sums[r][v] : spread(a.start, lane + r), right[v], left);
      }
    }
    keep_in_memory(tile);
  }
  UNROLLED for (int r = 0; r < kInt8Rows; ++r) {
    UNROLLED for (int v = 0; v < Vectors; ++v) {
      const Floats scale = spread(a.scale, lane + r) * b[v * b_step].scale;
      tile[r][v] = multiply_add(to_floats(total(sums[r][v])), scale, tile[r][v]);
    }
  }
}

template <int Vectors>
void int8_columns(const ActivationGroup* a, Size a_step, Size rows, const WeightGroup* b,
                  Size vectors, Size groups, Result c) {
  for (; vectors >= Vectors; vectors -= Vectors) {
    for (Size row = 0; row < rows; row += kInt8Rows) {
      const ActivationGroup* left = a + row / kLanes * a_step;
      Floats tile[kInt8Rows][Vectors] = {};
      for (Size group = 0; group < groups; ++group)
        add_group(left[group], row % kLanes, b + group, groups, tile);
      write(tile, row, rows, c);
    }
    b += Vectors * groups;
    c.data += Size{Vectors} * kLanes;
  }
  if constexpr (Vectors > 1) int8_columns<Vectors - 1>(a, a_step, rows, b, vectors, groups, c);
}

}  // namespace

void multiply_floats(Lines a, Size rows, Lines b, Size vectors, Size depth, Result c) {
  float_columns<kFloatVectors>(a, rows, b, vectors, depth, c);
}

void multiply_int8(const ActivationGroup* a, Size a_step, Size rows, const WeightGroup* b,
                   Size vectors, Size groups, Result c) {
  int8_columns<kInt8Vectors>(a, a_step, rows, b, vectors, groups, c);
}
