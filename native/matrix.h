// A matrix as it lies in memory, in floats or in `MatMulNBits`' blocks, read a piece at a time.
#pragma once

#include "call.h"
#include "rounding.h"

class Matrix {
 public:
  Matrix() = default;
  Matrix(const float* values, Size height, Size width, Size stride);

  // From the inputs `first` and the two after it: floats, or codes with scales and zero points.
  // Quantized weights are `[N, K]`, and the attributes `bits`, `block_size`, `N` and `K` apply.
  static Error from_inputs(const Call& call, int first, Matrix& matrix);

  Size rows() const { return flipped_ ? width_ : height_; }
  Size columns() const { return flipped_ ? height_ : width_; }
  Matrix transposed() const;
  // Some columns. A quantized matrix must be transposed.
  Matrix band(Size start, Size count) const;

  bool has_float_rows() const { return data_ && !scales_ && !flipped_; }
  // Floats only.
  const float* values() const { return reinterpret_cast<const float*>(data_); }
  Size row_step() const { return flipped_ ? 1 : stride_ / 4; }
  Size column_step() const { return flipped_ ? stride_ / 4 : 1; }

  float at(Size row, Size column) const;
  // `kGroup` rows of `kLanes` columns, from multiples of those. Rows past the end are zero.
  void read(Size row, Size column, Floats* out) const;
  // The same piece as integers: the stored codes if they fit as they are, and else rounded.
  void read(Size row, Size column, WeightGroup& group) const;

 private:
  float zero_point(Size y, Size block) const;
  template <int Bits>
  void dequantize(Size y, Size x, Size count, Floats* out, Size step) const;
  void read_stored(Size y, Size x, Size count, Floats* out, Size step) const;

  // These describe the stored matrix, whose rows are `y` and whose columns are `x`.
  const uint8_t* data_ = nullptr;
  Size height_ = 0, width_ = 0, stride_ = 0;
  bool flipped_ = false;
  int bits_ = 32, block_shift_ = 0;
  Size blocks_ = 0, zeros_stride_ = 0;
  const float* scales_ = nullptr;
  const float* float_zeros_ = nullptr;
  const uint8_t* packed_zeros_ = nullptr;
};
