#include "matrix.h"

Matrix::Matrix(const float* values, Size height, Size width, Size stride)
    : data_(reinterpret_cast<const uint8_t*>(values)),
      height_(height),
      width_(width),
      stride_(4 * stride) {}

Error Matrix::from_inputs(const Call& call, int first, Matrix& matrix) {
  const Tensor stored = call.input(first), scales = call.input(first + 1);
  const Tensor zeros = call.input(first + 2);
  if (!scales.given) {
    REQUIRE(stored.is<float>() && stored.rank == 2, "the matrix must be float32, with two axes");
    REQUIRE(!zeros.given, "zero points need scales");
    matrix = Matrix(stored.as<float>(), stored.shape[0], stored.shape[1], stored.shape[1]);
    return nullptr;
  }
  const Size bits = call.integer("bits"), block = call.integer("block_size");
  const Size height = call.integer("N"), width = call.integer("K");
  REQUIRE(bits == 2 || bits == 4 || bits == 8, "bits must be 2, 4 or 8");
  REQUIRE(block >= 16 && block <= kLongestAxis && (block & (block - 1)) == 0,
          "block_size must be a power of two, and at least 16");
  REQUIRE(height > 0 && height <= kLongestAxis && width > 0 && width <= kLongestAxis,
          "N and K must be positive sizes");
  matrix.height_ = height;
  matrix.width_ = width;
  matrix.bits_ = static_cast<int>(bits);
  matrix.block_shift_ = __builtin_ctzll(block);
  matrix.blocks_ = ceil_div(width, block);
  matrix.stride_ = matrix.blocks_ * block * bits / 8;
  matrix.zeros_stride_ = ceil_div(matrix.blocks_ * bits, 8);
  REQUIRE(stored.holds<uint8_t>(height * matrix.stride_),
          "the codes must be uint8, and as many as N, K, bits and block_size call for");
  REQUIRE(scales.holds<float>(height * matrix.blocks_),
          "the scales must be float32, with one for each block");
  REQUIRE(!zeros.given || zeros.holds<float>(height * matrix.blocks_) ||
              zeros.holds<uint8_t>(height * matrix.zeros_stride_),
          "the zero points must be float32 or packed uint8, with one for each block");
  matrix.data_ = stored.as<uint8_t>();
  matrix.scales_ = scales.as<float>();
  matrix.float_zeros_ = zeros.as<float>();
  matrix.packed_zeros_ = zeros.as<uint8_t>();
  return nullptr;
}

Matrix Matrix::transposed() const {
  Matrix other = *this;
  other.flipped_ = !flipped_;
  return other;
}

Matrix Matrix::band(Size start, Size count) const {
  Matrix part = *this;
  (flipped_ ? part.height_ : part.width_) = count;
  part.data_ += start * (flipped_ ? stride_ : 4);
  if (scales_) part.scales_ += start * blocks_;
  if (float_zeros_) part.float_zeros_ += start * blocks_;
  if (packed_zeros_) part.packed_zeros_ += start * zeros_stride_;
  return part;
}

INLINE float Matrix::zero_point(Size y, Size block) const {
  if (float_zeros_) return float_zeros_[y * blocks_ + block];
  if (!packed_zeros_) return static_cast<float>(1 << (bits_ - 1));
  const Size bit = block * bits_;
  const int byte = packed_zeros_[y * zeros_stride_ + (bit >> 3)];
  return static_cast<float>((byte >> (bit & 7)) & ((1 << bits_) - 1));
}

float Matrix::at(Size row, Size column) const {
  if (!scales_) return values()[row * row_step() + column * column_step()];
  const Size y = flipped_ ? column : row, x = flipped_ ? row : column;
  const Size bit = x * bits_, block = x >> block_shift_;
  const int code = (data_[y * stride_ + (bit >> 3)] >> (bit & 7)) & ((1 << bits_) - 1);
  return (static_cast<float>(code) - zero_point(y, block)) * scales_[y * blocks_ + block];
}

namespace {

template <int Bits>
INLINE Ints unpacked(const uint8_t* from) {
  if constexpr (Bits == 8) {
    Ints codes;
    for (int lane = 0; lane < kLanes; ++lane) codes[lane] = from[lane];
    return codes;
  } else {
    uint32_t words[2] = {};
    memcpy(words, from, kLanes * Bits / 8);
    const Ints bit = lane_numbers() * Bits;
    const Words own = bit < 32 ? splat(words[0]) : splat(words[1]);
    return (Ints)((own >> (Words)(bit & 31)) & ((1 << Bits) - 1));
  }
}

}  // namespace

template <int Bits>
void Matrix::dequantize(Size y, Size x, Size count, Floats* out, Size step) const {
  // A vector never crosses the end of a block, and the last block is stored whole.
  const Size block = x >> block_shift_, stride = stride_, blocks = blocks_;
  const uint8_t* codes = data_ + y * stride + x * Bits / 8;
  const float* scales = scales_ + y * blocks + block;
  const auto weights = [&](Size i, float zero) {
    return (to_floats(unpacked<Bits>(codes + i * stride)) - zero) * scales[i * blocks];
  };
  if (float_zeros_ || packed_zeros_) {
    for (Size i = 0; i < count; ++i) out[i * step] = weights(i, zero_point(y + i, block));
  } else {
    for (Size i = 0; i < count; ++i) out[i * step] = weights(i, 1 << (Bits - 1));
  }
}

// A vector from each of `count` stored rows. It is zero where it lies outside the matrix.
void Matrix::read_stored(Size y, Size x, Size count, Floats* out, Size step) const {
  const Size left = width_ - x, inside = left > 0 ? min(count, height_ - y) : 0;
  for (Size i = inside; i < count; ++i) out[i * step] = Floats{};
  if (inside == 0) return;
  if (!scales_) {
    const Size stride = stride_ / 4;
    const float* from = values() + y * stride + x;
    for (Size i = 0; i < inside; ++i) out[i * step] = load(from + i * stride, left);
    return;
  }
  if (bits_ == 4) {
    dequantize<4>(y, x, inside, out, step);
  } else if (bits_ == 8) {
    dequantize<8>(y, x, inside, out, step);
  } else {
    dequantize<2>(y, x, inside, out, step);
  }
  if (left < kLanes)
    for (Size i = 0; i < inside; ++i) out[i * step] = first_lanes(out[i * step], left);
}

void Matrix::read(Size row, Size column, Floats* out) const {
  if (!flipped_) return read_stored(row, column, kGroup, out, 1);
  constexpr Size kVectors = kGroup / kLanes;
  Floats piece[kLanes * kVectors];
  const uint8_t* from = reinterpret_cast<const uint8_t*>(piece);
  Size stride = sizeof(float) * kGroup;
  if (!scales_ && column + kLanes <= height_ && row + kGroup <= width_) {
    from = data_ + column * stride_ + 4 * row;
    stride = stride_;
  } else {
    for (Size i = 0; i < kVectors; ++i)
      read_stored(column, row + i * kLanes, kLanes, piece + i, kVectors);
  }
  for (Size k = 0; k < kGroup; k += 4) load_transposed(from + 4 * k, stride, out + k);
}

void Matrix::read(Size row, Size column, WeightGroup& group) const {
  if (!flipped_ || bits_ != 4 || float_zeros_ || (1 << block_shift_) < kGroup) {
    Floats piece[kGroup];
    read(row, column, piece);
    return round_weights(piece, group);
  }
  constexpr Size kBytes = kGroup / 2;
  const Size inside = min<Size>(kLanes, height_ - column), block = row >> block_shift_;
  const uint8_t* codes = data_ + column * stride_ + row / 2;
  Words words[4];
  if (inside == kLanes) {
    load_transposed(codes, stride_, words);
  } else {
    uint8_t part[kLanes][kBytes] = {};
    for (Size i = 0; i < inside; ++i) memcpy(part[i], codes + i * stride_, kBytes);
    load_transposed(part, kBytes, words);
  }
  Floats scale{}, zero = splat(8.0F);
  for (int lane = 0; lane < kLanes; ++lane) {
    const Size y = column + min<Size>(lane, inside - 1);
    scale[lane] = scales_[y * blocks_ + block];
    if (packed_zeros_) zero[lane] = zero_point(y, block);
  }
  const Words offset = (kWeightOffset - (Words) __builtin_convertvector(zero, Ints)) * kEachByte;
  for (int word = 0; word < kGroupWords; ++word)
    group.codes[word] = ((words[word / 2] >> (word % 2 * 4)) & (15 * kEachByte)) + offset;
  group.scale = scale + scale * 0;  // Infinity becomes NaN, as in `round_group`.
}
